import onnx_ir as ir
import pytest

from ssmrt.export.passes.sizes import difference, ratio, reshape_groups, same_shape


def dims(*sizes):
    return ir.Shape(sizes).dims


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("s0 + 3", "s0", 3),
        ("Min(s0, s0 + 3)", "s0", 0),
        ("s1*(s0 + 1)", "s0*s1 + s1", 0),
        ("((s0 + 2)//2)", "(s0//2)", 1),
        ("CeilToInt(IntTrueDiv(s0, 2))", "CeilToInt(IntTrueDiv(s0, 2))", 0),
        (64, "Min(64, s0)", None),
        ("s0", "Max(64, s0)", None),
        ("2*((s0//2)) + 1", "s0", None),
        ("Mod(s0, 2)", 1, None),
        ("Max(1, u0)", "u0", None),
        (None, None, None),
    ],
)
def test_a_difference_is_known_only_if_it_holds_at_every_size(first, second, expected):
    assert difference(*dims(first, second)) == expected


def test_a_ratio_is_known_only_if_it_holds_at_every_size():
    assert ratio(*dims("6*s0", "2*s0")) == 3
    assert ratio(*dims("s0*Min(4, s1)", "s0")) is None


def test_unknown_sizes_do_not_make_shapes_the_same():
    unknown, named = (ir.Value(shape=ir.Shape([size, 4])) for size in (None, "s0"))
    assert same_shape(named, named)
    assert not same_shape(unknown, ir.Value(shape=unknown.shape))


def test_a_reshape_keeps_an_axis_only_if_it_does_at_every_size():
    assert reshape_groups(dims("s0", "s1", 4), dims("s0*s1", 4)) == [([0, 1], [0]), ([2], [1])]
    assert reshape_groups(dims("Min(4, s0)", 4), dims(4, "Min(4, s0)")) is None
