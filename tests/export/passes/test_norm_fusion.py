import numpy as np
import pytest

from ssmrt.export.passes.norm_fusion import fuse_norms
from tests.export.passes.graphs import parse, random, rewritten


def norm(axis, scaling):
    return parse(
        f"""g(float[s0,s1,4] x) => (float[s0,s1,4] y) {{
            square = Pow(x, two)
            mean = ReduceMean(square, axes)
            padded = Add(mean, eps)
            root = Sqrt(padded)
            {scaling}
            y = Mul(weight, unit)
        }}""",
        two=np.float32(2),
        eps=np.float32(0.3),
        axes=[axis],
        weight=random(4),
    )


@pytest.mark.parametrize(
    "scaling", ["unit = Div(x, root)", "r = Reciprocal(root) unit = Mul(x, r)"]
)
def test_a_norm_over_the_last_axis_becomes_one_node(scaling):
    assert rewritten(norm(-1, scaling), fuse_norms) == {"RMSNorm": 1}


@pytest.mark.parametrize(("axis", "top"), [(1, "x"), (2, "square")])
def test_a_lookalike_stays(axis, top):
    assert "RMSNorm" not in rewritten(norm(axis, f"unit = Div({top}, root)"), fuse_norms)
