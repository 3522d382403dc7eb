"""From a PyTorch module to an ONNX graph in which each of our ops is one bare node."""

import io
import logging
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
import sympy
import torch
from torch import nn
from torch.export import ExportedProgram

from ssmrt.custom_ops.onnx import OPSET
from ssmrt.export.errors import FixedSizeError
from ssmrt.export.module.call import Call, as_fields, result_leaves
from ssmrt.export.passes.branch_joining import join_branches
from ssmrt.export.passes.constant_folding import fold_constants
from ssmrt.export.passes.weight_tying import tie_weights
from ssmrt.export.sizes.derivation import pinning_guard
from ssmrt.export.sizes.dimensions import Axis, DynamicShapes, Sizes, free_axes, resized
from ssmrt.export.sizes.rules import Rule, SizeRules
from ssmrt.export.tracing.failures import explain
from ssmrt.export.tracing.guards import Guard, Guards, Origin, recording
from ssmrt.export.tracing.naming import (
    completed,
    default_output_names,
    merge_equal_axes,
    name_ends,
    name_sizes,
    size_of,
)
from ssmrt.export.tracing.patches.recurrent_layers import recurrent_layers_as_loops
from ssmrt.export.tracing.patches.sampling import NOISE_TRANSLATIONS
from ssmrt.export.tracing.source_lines import at, keep_line
from ssmrt.export.tracing.translations import Translations, translations

Pass = Callable[[ir.Model], None]

_AS_TRACED = "ssmrt.as_traced"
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
    alternatives: tuple[tuple[Rule, "Captured"], ...] = ()
    """Other ways through the model's branches, each with the sizes at which it is taken."""

    def copy(self) -> "Captured":
        """One whose graphs stay as they are now. The weights are shared."""
        others = tuple((rule, other.copy()) for rule, other in self.alternatives)
        return replace(self, model=self.model.clone(), alternatives=others)

    def taken_at(self, sizes: Sizes) -> "Captured":
        rules = SizeRules(self.axes)
        return next((c for rule, c in self.alternatives if not rules.broken([rule], sizes)), self)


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

    with (
        _tracing(module, axes, capture, _refuse_fixed_size) as guards,
        module.register_forward_hook(keep_tensors),
    ):
        converted = torch.onnx.export(
            module,
            call.args if call.kwargs else (*call.args, {}),  # a last dict would be taken for kwargs
            kwargs=dict(call.kwargs),
            dynamic_shapes=_automatic_shapes(module, call, axes),
            custom_translation_table=translations()
            | NOISE_TRANSLATIONS
            | (custom_translations or {}),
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
    input_names = completed(input_names, [v.name or "" for v in model.graph.inputs], "input")
    defaults = default_output_names(captured.result, len(model.graph.outputs), taken=input_names)
    output_names = completed(output_names, defaults, "output")
    model.meta[_AS_TRACED] = captured.copy()
    _rewrite(captured, passes)
    if captured.alternatives:
        names, others = [value.name or "" for value in model.graph.inputs], []
        for rule, other in captured.alternatives:
            _rewrite(other, passes)
            others.append(
                (SizeRules(captured.axes, (rule,)).conditions(names)[-1].test, other.model)
            )
        join_branches(model, others)
    name_ends(model.graph, input_names, output_names)
    return model


def as_traced(model: ir.Model) -> Captured:
    """What `finish` made `model` from."""
    captured: Captured = model.meta[_AS_TRACED]
    return captured


def _rewrite(captured: Captured, passes: Sequence[Pass]) -> None:
    model = captured.model
    _fix_inputs(model, captured.pinned)
    tie_weights(model)
    with quiet():
        for rewrite in passes:
            for node in model.graph.all_nodes():
                keep_line(node)
            rewrite(model)
    _drop_debug_text(model)
    name_sizes(model, captured.axes)


@contextmanager
def _tracing(
    module: nn.Module,
    axes: Sequence[Axis],
    entry: Callable[..., object],
    see: Callable[[Guard, Guards], None] = lambda *_: None,
) -> Iterator[Guards]:
    with (
        quiet(),
        redirect_stderr(io.StringIO()),  # PyTorch prints a partial graph when a trace fails
        torch.no_grad(),
        recurrent_layers_as_loops(module),
        recording(module, axes, entry.__code__, see) as guards,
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
                raise _fixed_size_error(axis, axis.size(traced), cause)
    return {axis: causes[axis.dimension] for axis in axes if axis.dimension in causes}


def _refuse_fixed_size(guard: Guard, guards: Guards) -> None:
    """At once: a Python loop over a length would go on to be unrolled, which can take minutes."""
    if guard.origin is Origin.MODEL and isinstance(guard.formula, sympy.Eq):
        symbol, size = guard.formula.canonical.args
        if (axis := guards.symbols.get(symbol)) and axis.dimension.required and size.is_Integer:
            raise _fixed_size_error(axis, int(size), guard)


def _fixed_size_error(axis: Axis, size: int, cause: Guard | None) -> FixedSizeError:
    return FixedSizeError(
        f"{axis.name} cannot stay dynamic: the model fixes it at {size}"
        f"{at(cause.line if cause else None)}; keep sizes out of range(), math and "
        "comparisons there, or leave that axis out of dynamic_shapes"
    )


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
