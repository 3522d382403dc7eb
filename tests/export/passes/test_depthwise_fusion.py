from functools import partial

import numpy as np
import pytest

from ssmrt.export.passes.depthwise_fusion import fuse_depthwise
from tests.export.passes.graphs import parse, random, rewritten

everywhere = partial(fuse_depthwise, everywhere=True)


@pytest.mark.parametrize(
    ("space", "weight", "attributes"),
    [
        ("9", (4, 1, 5), "pads=[4,0]"),
        ("9,8", (8, 1, 3, 2), "pads=[0,1,2,0], strides=[2,1], dilations=[1,2]"),
    ],
)
def test_bias_and_batch_norm_are_folded_in(space, weight, attributes):
    free = ",".join("?" for _ in weight)
    model = parse(
        f"""g(float[s0,4,{space}] x) => (float[{free}] y) {{
            c = Conv<group=4, {attributes}>(x, weight, shift)
            y = BatchNormalization<epsilon=0.1>(c, gain, shift, gain, variance)
        }}""",
        weight=random(*weight),
        gain=random(weight[0]),
        shift=random(weight[0])[::-1],
        variance=np.abs(random(weight[0])),
    )
    assert rewritten(model, everywhere) == {"DepthwiseConv": 1}


@pytest.mark.parametrize(("weight", "group"), [((4, 2, 3), 2), ((4, 4, 3), 1)])
def test_a_convolution_that_mixes_channels_stays(weight, group):
    text = f"g(float[s0,4,9] x) => (float[s0,4,7] y) {{ y = Conv<group={group}>(x, weight) }}"
    assert rewritten(parse(text, weight=random(*weight)), everywhere) == {"Conv": 1}
