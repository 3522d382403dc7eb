import pytest
import torch
from torch import nn
from torch.export import Dim

from ssmrt.export import ExportError
from ssmrt.export.module.call import Call
from ssmrt.export.sizes.dimensions import free_axes, resized
from ssmrt.export.sizes.rules import SizeRules
from ssmrt.export.verification.cases import sized_cases
from tests.export.agreement import Lambda


class Net(nn.Module):
    def forward(self, image, extras, scale=1.0, **more):
        raise NotImplementedError


CALL = Call((torch.ones(2, 32), [torch.ones(2), torch.ones(5)]), {"mask": torch.ones(2, 3)})
NAMES = ["pixels", "first", "second", "keep"]


def described(shapes=None, axes=None):
    return [(a.input, a.index, a.name) for a in free_axes(Net(), CALL, NAMES, shapes, axes)]


@pytest.mark.parametrize(
    "shapes",
    [
        {"image": {0: "b"}, "extras": [{0: "b"}, None], "mask": {-1: "n"}},
        ({0: Dim("b"), 1: Dim.STATIC}, [["b"], None], [None, Dim("n")]),
        {"pixels": {0: "b"}, "first": {0: "b"}, "keep": {1: "n"}, "scale": None},
    ],
)
def test_every_spelling_of_dynamic_shapes_means_the_same(shapes):
    assert described(shapes) == [(0, 0, "b"), (1, 0, "b"), (3, 1, "n")]


def test_dynamic_axes_go_by_input_names():
    found = described(axes={"pixels": {1: "width"}, "second": [0]})
    assert found == [(0, 1, "width"), (2, 0, "second_0")]


def test_a_tensor_that_is_passed_twice_is_two_inputs():
    x = torch.ones(2, 5)
    shapes = [{1: "queries"}, [{1: "keys"}, None]]
    found = free_axes(Net(), Call((x, [x, x])), (), shapes)
    assert [(axis.input, axis.name) for axis in found] == [(0, "queries"), (1, "keys")]


def test_sizes_that_can_only_move_together_are_checked_together():
    module = Lambda(lambda _, x, mask: torch.stack([x, mask]))
    call = Call((torch.ones(6), torch.ones(6)))
    axes = free_axes(module, call, (), [{0: "length"}, {0: "mask_length"}])
    cases = sized_cases(module, call, SizeRules(tuple(axes)), lambda _: True)
    assert "length=7, mask_length=7" in [case.label for case in cases]


def test_one_name_for_unequal_sizes_becomes_two_names():
    assert described({"extras": [{0: "n"}, {0: "n"}]}) == [(1, 0, "n"), (2, 0, "n_1")]


def test_a_derived_size_follows_its_root():
    (axis,) = free_axes(Net(), CALL, (), {"image": {1: 16 * Dim("tiles", max=9)}})
    assert (axis.name, axis.dimension.example, axis.dimension.maximum) == ("16*tiles", 2, 9)
    assert resized(CALL, [axis], {axis.dimension: 3}).args[0].shape == (2, 48)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"picture": {0: "b"}}, "'picture' is given dynamic sizes but is not an input"),
        ({"image": {2: "b"}}, r"axis 2 of an input of shape \(2, 32\)"),
        ({"image": "b"}, "write {axis: name}"),
        ({"image": {0: 1.5}}, "use a name or a Dim"),
        ({"image": {1: 5 * Dim("n")}}, "size 32 is not a possible value of 5"),
        ({"image": {1: Dim("n", max=8)}}, "size 32 is not a possible value of n"),
        (({0: "b"},), "has 1 entries"),
    ],
)
def test_a_specification_that_does_not_fit_is_refused(shapes, message):
    with pytest.raises(ExportError, match=message):
        described(shapes)
