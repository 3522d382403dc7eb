from ssmrt.export.passes.flip_removal import remove_flips
from tests.export.passes.graphs import (
    FLIP,
    SCAN,
    SCAN_TYPES,
    SCAN_WEIGHTS,
    only,
    parse,
    random,
    rewritten,
)


def test_a_flipped_branch_becomes_a_mirrored_convolution_and_a_reverse_scan():
    model = parse(
        f"""g(float[s0,s1,4] u) => (float[s0,s1,4] out)
        <float[s0,s1,4] back, float[s0,s1,4] x, {SCAN_TYPES}> {{
            back = Slice(u, minus, first, time, minus)
            x = ai.ssmrt.DepthwiseConv<pads=[2,0], channels_last=1>(back, filter)
            dt = MatMul(x, to_dt)
            b = MatMul(x, to_b)
            B = Unsqueeze(b, group)
            {SCAN.format(1)}
            out = Slice(y, minus, first, time, minus)
        }}""",
        time=[1],
        group=[2],
        filter=random(4, 3),
        to_dt=random(4, 4),
        to_b=random(4, 3),
        **FLIP,
        **SCAN_WEIGHTS,
    )
    assert "Slice" not in rewritten(model, remove_flips)
    assert only(model, "SelectiveScan").attributes.get_int("reverse") == 1
    assert list(only(model, "DepthwiseConv").attributes.get_ints("pads")) == [0, 2]


def test_flips_stay_around_an_op_that_has_no_backward_form():
    model = parse(
        """g(float[2,7,4] x) => (float[2,7,4] y) {
            back = Slice(x, minus, first, time, minus)
            sums = CumSum(back, axis)
            y = Slice(sums, minus, first, time, minus)
        }""",
        time=[1],
        axis=1,
        **FLIP,
    )
    assert rewritten(model, remove_flips) == {"Slice": 2, "CumSum": 1}
