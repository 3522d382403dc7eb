"""From a PyTorch module to an ONNX graph in which each of our ops is one bare node."""

import logging
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from ssmrt.custom_ops.onnx import OPSET
from ssmrt.export.errors import ExportError
from ssmrt.export.module.call import Call, as_fields, result_leaves
from ssmrt.export.module.dimensions import Axis, Dimension, DynamicShapes, free_axes, resized
from ssmrt.export.passes.constant_folding import fold_constants
from ssmrt.export.passes.weight_tying import tie_weights
from ssmrt.export.tracing.assumptions import Assumptions, recording
from ssmrt.export.tracing.failures import explain
from ssmrt.export.tracing.patches.recurrent_layers import recurrent_layers_as_loops
from ssmrt.export.tracing.source_lines import at, keep_line
from ssmrt.export.tracing.translations import Translations, translations

Pass = Callable[[ir.Model], None]

_INT_OF_ITSELF = re.compile(r"TruncToInt\(FloatTrueDiv\(ToFloat\((\w+)\), 1\.0\)\)")
_NOT_OUTPUTS = (type(None), int, float, str, torch.SymInt, torch.SymFloat, torch.SymBool)


class FixedSizeError(ExportError):
    """The model fixes a size that was to stay free."""


@dataclass(frozen=True)
class Traced:
    model: ir.Model
    axes: tuple[Axis, ...]
    """The axes that stayed free."""
    assumptions: Assumptions


def trace(
    module: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
    dynamic_shapes: DynamicShapes | None = None,
) -> ir.Model:
    """Trace `module`, with the arguments of torch.onnx.export.

    The result shares its weights with `module`, and has a type and a shape for every output of
    our nodes. It needs `attach_bodies` before it is saved.
    """
    call = Call(tuple(args), kwargs or {})
    axes = free_axes(module, call, input_names, dynamic_shapes)
    return trace_call(module, call, axes, input_names, output_names).model


def trace_call(
    module: nn.Module,
    call: Call,
    axes: Sequence[Axis],
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
    *,
    passes: Sequence[Pass] = (),
    custom_translations: Translations | None = None,
    opset: int = OPSET,
) -> Traced:
    """`trace`, with `passes` run while sizes are still formulas of PyTorch's symbols."""
    # PyTorch takes an axis of size 1 to be one that broadcasts.
    roomy = {axis.dimension: 2 for axis in axes if axis.size({}) < 2 and axis.dimension.required}
    table = translations() | (custom_translations or {})
    results: list[object] = []

    def keep_tensors(_module: nn.Module, _args: object, result: object) -> list[object]:
        results.append(as_fields(result))
        return [leaf for leaf in result_leaves(result) if not isinstance(leaf, _NOT_OUTPUTS)]

    with (
        quiet(),
        recording(module, axes, _convert.__code__) as assumptions,
        module.register_forward_hook(keep_tensors),
    ):
        model = _convert(module, resized(call, axes, roomy).copy(), axes, table, opset)
        pinned = _pinned(model, axes, assumptions, roomy)
        for axis in (axis for axis in axes if axis.dimension in pinned):
            shape = list(model.graph.inputs[axis.input].shape or ())
            shape[axis.index] = axis.size({})
            model.graph.inputs[axis.input].shape = ir.Shape(shape)
        input_names = _completed(input_names, [v.name or "" for v in model.graph.inputs], "input")
        tie_weights(model)
        fold_constants(model)
        _drop_debug_text(model)
        defaults = _output_names(results[-1], len(model.graph.outputs), taken=input_names)
        output_names = _completed(output_names, defaults, "output")
        for rewrite in (*passes, fold_constants) if passes else ():
            rewrite(model)
    free = _name_sizes(model, [axis for axis in axes if axis.dimension not in pinned])
    _name_ends(model.graph, input_names, output_names)
    return Traced(model, tuple(free), assumptions)


def _convert(
    module: nn.Module, call: Call, axes: Sequence[Axis], table: Translations, opset: int
) -> ir.Model:
    # Every size is AUTO, so that PyTorch records what the model assumes instead of objecting.
    shapes = torch.export.ShapesCollection()
    for position, tensor in enumerate(call.tensors):
        shapes[tensor] = {a.index: torch.export.Dim.AUTO for a in axes if a.input == position}
    kwargs = dict(call.kwargs)
    try:
        with torch.no_grad(), recurrent_layers_as_loops(module):
            program = torch.onnx.export(
                module,
                call.args if kwargs else (*call.args, {}),  # a last dict would be taken for kwargs
                kwargs=kwargs,
                dynamic_shapes=shapes.dynamic_shapes(module, call.args, kwargs) if axes else None,
                custom_translation_table=table,
                opset_version=opset,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise explain(error) from error
    assert program is not None
    return program.model


def _size(model: ir.Model, axis: Axis) -> int | ir.SymbolicDim:
    shape = model.graph.inputs[axis.input].shape
    assert shape is not None
    return shape[axis.index]


def _pinned(
    model: ir.Model, axes: Sequence[Axis], assumptions: Assumptions, sizes: Mapping[Dimension, int]
) -> set[Dimension]:
    """The dimensions that the model fixed. That is an error unless they were left to it."""
    pinned = set()
    for axis in axes:
        cause = assumptions.pinning(axis.dimension, sizes)
        if cause or isinstance(_size(model, axis), int):
            pinned.add(axis.dimension)
            if axis.dimension.required:
                raise FixedSizeError(
                    f"{axis.name} cannot stay dynamic: the model fixes it at {axis.size(sizes)}"
                    f"{at(cause.line if cause else None)}; keep sizes out of range(), math and "
                    "comparisons there, or leave that axis out of dynamic_shapes"
                )
    return pinned


def _name_sizes(model: ir.Model, axes: Sequence[Axis]) -> list[Axis]:
    """Replace PyTorch's symbols by the user's names. Unnamed axes found to be equal become one."""
    names: dict[str, Axis] = {}
    same: dict[Dimension, Dimension] = {}
    for axis in sorted(axes, key=lambda axis: not axis.dimension.named):
        first = names.setdefault(str(_size(model, axis)), axis)
        if not axis.dimension.named and first.name == first.dimension.name:
            same[axis.dimension] = first.dimension

    def within_formula(match: re.Match[str]) -> str:
        name = names[match[0]].name if match[0] in names else match[0]
        return name if name.isidentifier() else f"({name})"

    def rename(size: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int) or size.value is None:
            return size if isinstance(size, int) else None
        formula = size.value
        while (simpler := _INT_OF_ITSELF.sub(r"\1", formula)) != formula:
            formula = simpler
        if formula in names:
            return names[formula].name
        is_rounded = "Float" in formula or "ToInt" in formula
        return None if is_rounded else re.sub(r"\bs\d+\b", within_formula, formula)

    for graph in model.graphs():
        for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
            if value.shape is not None:
                value.shape = ir.Shape([rename(size) for size in value.shape])
    return [replace(axis, dimension=same.get(axis.dimension, axis.dimension)) for axis in axes]


def _completed(names: Sequence[str], defaults: Sequence[str], kind: str) -> list[str]:
    if isinstance(names, str) or len(names) > len(defaults):
        raise ExportError(
            f"{kind}_names is {names!r} and the model has {len(defaults)} tensor {kind}s; "
            "give a list with at most one name for each"
        )
    return [*names, *defaults[len(names) :]]


def _output_names(result: object, count: int, taken: Sequence[str]) -> list[str]:
    """The keys of a dict of tensors, or else "output", numbered if there are several."""
    names = ["output"] if count == 1 else [f"output_{index}" for index in range(count)]
    if isinstance(result, Mapping):
        keys = [str(key) for key, value in result.items() if isinstance(value, torch.Tensor)]
        names = keys if len(keys) == count else names
    return [f"{name}_out" if name in taken else name for name in names]


def _name_ends(graph: ir.Graph, input_names: Sequence[str], output_names: Sequence[str]) -> None:
    wanted = [*input_names, *output_names]
    if len(set(wanted)) < len(wanted):
        raise ExportError(f"inputs and outputs repeat a name in {wanted}; make them distinct")
    taken = ir.convenience.create_value_mapping(graph)
    for name in set(wanted) & set(taken):
        taken[name].name = f"{name}.traced"
    for names, values in ((input_names, graph.inputs), (output_names, graph.outputs)):
        for name, value in zip(names, values, strict=False):
            value.name = name


def _drop_debug_text(model: ir.Model) -> None:
    """Stack traces outweigh a small model's weights, and give away the exporter's paths."""
    for graph in model.graphs():
        graph.metadata_props.clear()
        for node in graph:
            keep_line(node)
            node.metadata_props.clear()
            for value in (*node.inputs, *node.outputs):
                if value is not None:
                    value.metadata_props.clear()


@contextmanager
def quiet() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
