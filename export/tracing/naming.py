"""Giving a traced graph the user's names, for its sizes and for its inputs and outputs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir
import torch

from ssmrt.export.errors import ExportError
from ssmrt.export.passes.sizes import difference
from ssmrt.export.sizes.dimensions import Axis

_INT_OF_ITSELF = re.compile(r"TruncToInt\(FloatTrueDiv\(ToFloat\((\w+)\), 1\.0\)\)")
_SYMBOL = re.compile(r"\bs\d+\b")


def size_of(model: ir.Model, axis: Axis) -> int | ir.SymbolicDim:
    shape = model.graph.inputs[axis.input].shape
    assert shape is not None
    return shape[axis.index]


def merge_equal_axes(model: ir.Model, axes: Sequence[Axis]) -> list[Axis]:
    """An unnamed axis that tracing found equal to another one takes that one's dimension."""
    owners = _owners(model, axes)

    def merged(axis: Axis) -> Axis:
        owner, dimension = owners[str(size_of(model, axis))], axis.dimension
        is_loose = not dimension.named and not dimension.is_bounded
        return replace(axis, dimension=owner.dimension) if is_loose and owner.is_plain else axis

    return list(map(merged, axes))


def name_sizes(model: ir.Model, axes: Sequence[Axis]) -> None:
    """Replace PyTorch's symbols by the axes' names, or by sizes that the file fixes."""
    owners = _owners(model, axes)
    numbers = {
        s: str(axis.size({})) for s, axis in owners.items() if axis.dimension.only_for_tracing
    }

    def within_formula(match: re.Match[str]) -> str:
        name = owners[match[0]].name if match[0] in owners else match[0]
        return name if name.isidentifier() else f"({name})"

    def rename(size: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int) or size.value is None:
            return size if isinstance(size, int) else None
        formula = _SYMBOL.sub(lambda match: numbers.get(match[0], match[0]), size.value)
        if formula != size.value and not _SYMBOL.search(formula):
            return difference(ir.SymbolicDim(formula), 0)
        while (simpler := _INT_OF_ITSELF.sub(r"\1", formula)) != formula:
            formula = simpler
        if formula in owners:
            return owners[formula].name
        is_rounded = "Float" in formula or "ToInt" in formula
        return None if is_rounded else _SYMBOL.sub(within_formula, formula)

    for graph in model.graphs():
        for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
            if value.shape is not None:
                value.shape = ir.Shape([rename(size) for size in value.shape])


def _owners(model: ir.Model, axes: Sequence[Axis]) -> dict[str, Axis]:
    """The axis that gives each of PyTorch's sizes its name."""
    named_first = sorted(axes, key=lambda axis: not axis.dimension.named)
    return {str(size_of(model, axis)): axis for axis in reversed(named_first)}


def completed(names: Sequence[str], defaults: Sequence[str], kind: str) -> list[str]:
    if isinstance(names, str) or len(names) > len(defaults):
        raise ExportError(
            f"{kind}_names is {names!r} and the model has {len(defaults)} tensor {kind}s; "
            "give a list with at most one name for each"
        )
    return [*names, *defaults[len(names) :]]


def default_output_names(result: object, count: int, taken: Sequence[str]) -> list[str]:
    """The keys of a dict of tensors, or else "output", numbered if there are several."""
    names = ["output"] if count == 1 else [f"output_{index}" for index in range(count)]
    if isinstance(result, Mapping):
        keys = [str(key) for key, value in result.items() if isinstance(value, torch.Tensor)]
        names = keys if len(keys) == count else names
    return [f"{name}_out" if name in taken else name for name in names]


def name_ends(graph: ir.Graph, input_names: Sequence[str], output_names: Sequence[str]) -> None:
    wanted = [*input_names, *output_names]
    if len(set(wanted)) < len(wanted):
        raise ExportError(f"inputs and outputs repeat a name in {wanted}; make them distinct")
    taken = ir.convenience.create_value_mapping(graph)
    for name in set(wanted) & set(taken):
        taken[name].name = f"{name}.traced"
    for names, values in ((input_names, graph.inputs), (output_names, graph.outputs)):
        for name, value in zip(names, values, strict=False):
            value.name = name
