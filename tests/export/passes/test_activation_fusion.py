import numpy as np
import pytest

from ssmrt.export.passes.activation_fusion import fuse_activations
from tests.export.passes.graphs import only, parse, random, rewritten


@pytest.mark.parametrize(
    ("lines", "fused"),
    [
        ("y = Relu(c)", "relu"),
        ("y = Clip(c, zero, six)", "relu6"),
        ("y = HardSwish(c)", "hardswish"),
        ("y = Gelu(c)", "gelu"),
        ("s = Sigmoid(c) y = Mul(c, s)", "silu"),
        ('y = Gelu<approximate="tanh">(c)', "none"),
        ("y = Clip(c, zero)", "none"),
        ("r = Relu(c) y = Add(r, c)", "none"),
        ("s = Sigmoid(c) m = Mul(c, s) y = Add(m, s)", "none"),
    ],
)
def test_only_an_activation_that_alone_reads_the_convolution_is_fused(lines, fused):
    model = parse(
        f"""g(float[s0,4,9] x) => (float[s0,4,7] y) <float[s0,4,7] c> {{
            c = ai.ssmrt.DepthwiseConv(x, weight)
            {lines}
        }}""",
        weight=4 * random(4, 3),
        zero=np.float32(0),
        six=np.float32(6),
    )
    assert (rewritten(model, fuse_activations).total() == 1) == (fused != "none")
    assert only(model, "DepthwiseConv").attributes.get_string("activation", "none") == fused
