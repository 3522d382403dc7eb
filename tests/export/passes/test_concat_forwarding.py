import pytest

from ssmrt.export.passes.concat_forwarding import forward_concats
from tests.export.passes.graphs import parse, rewritten


@pytest.mark.parametrize(
    ("start", "end", "left"),
    [(2, 5, {}), (0, 5, {"Concat": 1}), (-3, 99, {"Slice": 1, "Concat": 1}), (3, 4, {"Slice": 1})],
)
def test_a_slice_reads_only_the_parts_that_it_covers(start, end, left):
    model = parse(
        """g(float[s0,2] a, float[s0,3] b) => (float[s0,?] y) {
            two = Concat<axis=1>(a, b)
            three = Concat<axis=-1>(two, a)
            part = Slice(three, start, end, axis)
            y = Neg(part)
        }""",
        start=[start],
        end=[end],
        axis=[-1],
    )
    assert rewritten(model, forward_concats) == {"Neg": 1, **left}


def test_concats_along_one_axis_become_one():
    model = parse(
        """g(float[s0,2] a, float[s0,3] b) => (float[?,7] y) {
            two = Concat<axis=1>(a, b)
            three = Concat<axis=1>(two, a)
            y = Concat<axis=0>(three, three)
        }"""
    )
    assert rewritten(model, forward_concats) == {"Concat": 2}
