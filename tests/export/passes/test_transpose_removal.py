import pytest

from ssmrt.export.passes.transpose_removal import remove_transposes
from tests.export.passes.graphs import only, parse, random, rewritten


def test_channels_first_arithmetic_between_channels_last_ends_moves_nothing():
    model = parse(
        """g(float[s0,s1,8] x) => (float[s0,s1,3] y, float[s0,s1,4] z) {
            t = Transpose<perm=[0,2,1]>(x)
            a, b = Split<axis=1, num_outputs=2>(t)
            scaled = Mul(a, gain)
            projected = MatMul(weight, scaled)
            y = Transpose<perm=[0,2,1]>(projected)
            z = Transpose<perm=[0,2,1]>(b)
        }""",
        gain=random(4, 1),
        weight=random(3, 4),
    )
    assert rewritten(model, remove_transposes) == {"Split": 1, "Mul": 1, "MatMul": 1}


def test_a_depthwise_convolution_takes_the_layout_of_its_neighbours():
    model = parse(
        """g(float[s0,5,6,4] x) => (float[s0,5,6,4] y) <float[s0,4,5,6] c> {
            t = Transpose<perm=[0,3,1,2]>(x)
            c = ai.ssmrt.DepthwiseConv<pads=[1,1,1,1]>(t, weight)
            sum = Add(c, t)
            y = Transpose<perm=[0,2,3,1]>(sum)
        }""",
        weight=random(4, 3, 3),
    )
    assert rewritten(model, remove_transposes) == {"DepthwiseConv": 1, "Add": 1}
    assert only(model, "DepthwiseConv").attributes.get_int("channels_last") == 1


def test_1x1_convolutions_between_transposes_become_linear_layers():
    model = parse(
        """g(float[s0,5,6,4] x) => (float[s0,5,6,3] y) {
            t = Transpose<perm=[0,3,1,2]>(x)
            wide = Conv(t, up, bias)
            narrow = Conv(wide, down)
            y = Transpose<perm=[0,2,3,1]>(narrow)
        }""",
        up=random(8, 4, 1, 1),
        bias=random(8),
        down=random(3, 8, 1, 1),
    )
    assert rewritten(model, remove_transposes) == {"MatMul": 2, "Add": 1}


@pytest.mark.parametrize("batch", [1, 2])
def test_the_projection_of_mamba_ssm_loses_its_rearranges(batch):
    model = parse(
        f"""g(float[{batch},7,8] x) => (float[{batch},7,3] y) {{
            t = Transpose<perm=[2,0,1]>(x)
            flat = Reshape(t, merged)
            projected = MatMul(weight, flat)
            apart = Reshape(projected, split)
            first = Transpose<perm=[1,0,2]>(apart)
            y = Transpose<perm=[0,2,1]>(first)
        }}""",
        merged=[8, -1],
        split=[3, batch, 7],
        weight=random(3, 8),
    )
    assert "Transpose" not in rewritten(model, remove_transposes)


def test_a_transpose_that_is_needed_is_not_multiplied():
    model = parse(
        """g(float[s0,s1,8] x) => (float[s0,4,s1] a, float[s0,4,s1] b) {
            t = Transpose<perm=[0,2,1]>(x)
            a, b = Split<axis=1, num_outputs=2>(t)
        }"""
    )
    assert rewritten(model, remove_transposes) == {"Transpose": 1, "Split": 1}
