"""From a PyTorch module to an ONNX graph in which each of our ops is one bare node."""

import io
import logging
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import nn
from torch.export import ExportedProgram

from ssmrt.custom_ops.onnx import OPSET
from ssmrt.export.errors import FixedSizeError
from ssmrt.export.module.call import Call, as_fields, result_leaves
from ssmrt.export.passes.constant_folding import fold_constants
from ssmrt.export.passes.weight_tying import tie_weights
from ssmrt.export.sizes.derivation import pinning_guard
from ssmrt.export.sizes.dimensions import Axis, DynamicShapes, Sizes, free_axes, resized
from ssmrt.export.tracing.failures import explain
from ssmrt.export.tracing.guards import Guard, Guards, recording
from ssmrt.export.tracing.naming import (
    completed,
    default_output_names,
    merge_equal_axes,
    name_ends,
    name_sizes,
    size_of,
)
from ssmrt.export.tracing.patches.recurrent_layers import recurrent_layers_as_loops
from ssmrt.export.tracing.source_lines import at, keep_line
from ssmrt.export.tracing.translations import Translations, translations

Pass = Callable[[ir.Model], None]

_NOT_OUTPUTS = (type(None), int, float, str, torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Captured:
    """A model as PyTorch traced and translated it, with sizes as formulas of PyTorch's symbols."""

    program: ExportedProgram
    model: ir.Model
    guards: Guards
    axes: tuple[Axis, ...]
    """The axes that stayed free."""
    pinned: Mapping[Axis, Guard | None]
    """Those that the model fixed, with the cause if it is known."""
    result: object
    """What the module returned, which may name the outputs."""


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
    captured = capture(module, call, free_axes(module, call, input_names, dynamic_shapes))
    return finish(captured, input_names, output_names, [fold_constants])


def capture(
    module: nn.Module,
    call: Call,
    axes: Sequence[Axis],
    custom_translations: Translations | None = None,
    opset: int = OPSET,
) -> Captured:
    # PyTorch takes an axis of size 1 to be one that broadcasts.
    roomy = {axis.dimension: 2 for axis in axes if axis.size({}) < 2 and axis.dimension.required}
    call, results = resized(call, axes, roomy).copy(), list[object]()

    def keep_tensors(_module: nn.Module, _args: object, result: object) -> list[object]:
        results.append(as_fields(result))
        return [leaf for leaf in result_leaves(result) if not isinstance(leaf, _NOT_OUTPUTS)]

    with _tracing(module, axes, capture) as guards, module.register_forward_hook(keep_tensors):
        converted = torch.onnx.export(
            module,
            call.args if call.kwargs else (*call.args, {}),  # a last dict would be taken for kwargs
            kwargs=dict(call.kwargs),
            dynamic_shapes=_automatic_shapes(module, call, axes),
            custom_translation_table=translations() | (custom_translations or {}),
            opset_version=opset,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    assert converted is not None and converted.exported_program is not None
    program, model = converted.exported_program, converted.model
    guards.add_squeezes(program.graph)
    pinned = _pinned(model, axes, guards, roomy)
    free = merge_equal_axes(model, [axis for axis in axes if axis not in pinned])
    return Captured(program, model, guards, tuple(free), pinned, results[-1])


def capture_guards(module: nn.Module, call: Call, axes: Sequence[Axis]) -> Guards:
    """Trace only to learn which branches the model takes on `call`."""
    call = call.copy()
    with (
        _tracing(module, axes, capture_guards) as guards,
        module.register_forward_hook(lambda *_: ()),
        torch.fx.experimental._config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
    ):
        shapes = _automatic_shapes(module, call, axes)
        torch.export.export(module, call.args, dict(call.kwargs), dynamic_shapes=shapes)
    return guards


def finish(
    captured: Captured,
    input_names: Sequence[str],
    output_names: Sequence[str],
    passes: Sequence[Pass],
) -> ir.Model:
    """Run `passes` on the captured graph, and then give it the user's names."""
    model = captured.model
    _fix_inputs(model, captured.pinned)
    input_names = completed(input_names, [v.name or "" for v in model.graph.inputs], "input")
    defaults = default_output_names(captured.result, len(model.graph.outputs), taken=input_names)
    output_names = completed(output_names, defaults, "output")
    tie_weights(model)
    with quiet():
        for rewrite in passes:
            for node in model.graph.all_nodes():
                keep_line(node)
            rewrite(model)
    _drop_debug_text(model)
    name_sizes(model, captured.axes)
    name_ends(model.graph, input_names, output_names)
    return model


@contextmanager
def _tracing(
    module: nn.Module, axes: Sequence[Axis], entry: Callable[..., object]
) -> Iterator[Guards]:
    with (
        quiet(),
        redirect_stderr(io.StringIO()),  # PyTorch prints a partial graph when a trace fails
        torch.no_grad(),
        recurrent_layers_as_loops(module),
        recording(module, axes, entry.__code__) as guards,
    ):
        try:
            yield guards
        except Exception as error:  # the model's own code may raise anything
            raise explain(error) from error


def _automatic_shapes(module: nn.Module, call: Call, axes: Sequence[Axis]) -> Any:
    """Every size is AUTO, so that PyTorch records what the model assumes instead of objecting."""
    shapes = torch.export.ShapesCollection()
    for position, tensor in enumerate(call.tensors):
        shapes[tensor] = {a.index: torch.export.Dim.AUTO for a in axes if a.input == position}
    return shapes.dynamic_shapes(module, call.args, dict(call.kwargs)) if axes else None


def _pinned(
    model: ir.Model, axes: Sequence[Axis], guards: Guards, traced: Sizes
) -> dict[Axis, Guard | None]:
    """The axes that the model fixed. That is an error unless they were left to it."""
    causes = {}
    for axis in axes:
        cause = pinning_guard(guards, axis, traced)
        if cause or isinstance(size_of(model, axis), int):
            causes[axis.dimension] = cause
            if axis.dimension.required:
                raise FixedSizeError(
                    f"{axis.name} cannot stay dynamic: the model fixes it at {axis.size(traced)}"
                    f"{at(cause.line if cause else None)}; keep sizes out of range(), math and "
                    "comparisons there, or leave that axis out of dynamic_shapes"
                )
    return {axis: causes[axis.dimension] for axis in axes if axis.dimension in causes}


def _fix_inputs(model: ir.Model, axes: Collection[Axis]) -> None:
    for axis in axes:
        shape = list(model.graph.inputs[axis.input].shape or ())
        shape[axis.index] = axis.size({})
        model.graph.inputs[axis.input].shape = ir.Shape(shape)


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
