"""From a module to the graph that is saved: trace, analyse, rewrite, attach the bodies."""

from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir
from torch import nn
from torch.export import ExportedProgram

from ssmrt.custom_ops.onnx import attach_bodies
from ssmrt.export.analysis.causality import Causality
from ssmrt.export.analysis.rows import has_independent_rows
from ssmrt.export.errors import ExportError
from ssmrt.export.module.branches import capture_branches
from ssmrt.export.module.plan import Plan
from ssmrt.export.module.streams import capture_stream, split_rules, stream_form
from ssmrt.export.passes.activation_fusion import fuse_activations
from ssmrt.export.passes.causal_convs import generalise_causal_convs, specialise_causal_convs
from ssmrt.export.passes.concat_forwarding import forward_concats
from ssmrt.export.passes.constant_folding import fold_constants
from ssmrt.export.passes.depthwise_fusion import fuse_depthwise
from ssmrt.export.passes.direction_merging import merge_directions
from ssmrt.export.passes.flip_removal import remove_flips
from ssmrt.export.passes.inlining import inline_bodies
from ssmrt.export.passes.norm_fusion import fuse_norms
from ssmrt.export.passes.recurrent_guard import guard_recurrent_layers
from ssmrt.export.passes.recurrent_outputs import simplify_recurrent_outputs
from ssmrt.export.passes.scan_fusion import fuse_into_scans
from ssmrt.export.passes.size_guard import guard_sizes
from ssmrt.export.passes.slice_removal import remove_slices
from ssmrt.export.passes.token_delays import convolve_delays
from ssmrt.export.passes.token_orders.unstacking import unstack_directions
from ssmrt.export.passes.transpose_removal import remove_transposes
from ssmrt.export.sizes.derivation import derive_rules
from ssmrt.export.sizes.rules import SizeRules
from ssmrt.export.streaming.buffering import expose_state, guard_whole
from ssmrt.export.streaming.context import Context
from ssmrt.export.streaming.rewriting import run_on_frames
from ssmrt.export.tracing.guards import Guards, Origin
from ssmrt.export.tracing.source_lines import at
from ssmrt.export.tracing.trace import Captured, Pass, finish
from ssmrt.runtime.format.conditions import Condition
from ssmrt.runtime.format.metadata import write_metadata
from ssmrt.runtime.format.module_metadata import ModuleMetadata, write_module_metadata


@dataclass(frozen=True)
class Built:
    model: ir.Model
    program: ExportedProgram
    """What PyTorch traced, before any translation."""
    guards: Guards
    rules: SizeRules
    metadata: ModuleMetadata
    causality: Causality | None
    """Only for a stream."""
    notes: tuple[str, ...]
    whole_conditions: tuple[Condition, ...] = ()
    """What a buffered stream needs of the whole signal. Those in `metadata` are for each piece."""


def choose_passes(optimize: bool, depthwise: str) -> list[Pass]:
    if depthwise not in ("auto", "always", "never"):
        raise ExportError(f"depthwise is {depthwise!r}; use 'auto', 'always' or 'never'")
    if not optimize:
        return [fold_constants]
    passes: list[Pass] = [simplify_recurrent_outputs, fold_constants, remove_slices]
    fusion = partial(fuse_depthwise, everywhere=depthwise == "always")
    fusions: list[Pass] = [] if depthwise == "never" else [fusion]
    passes += [*fusions, forward_concats, fuse_norms, generalise_causal_convs, convolve_delays]
    # The convolution before a scan of an image may now have a transpose after it to fuse.
    passes += [unstack_directions, *fusions, remove_transposes, remove_flips]
    # Activations and gates that a transpose kept apart from their op are beside it now.
    passes += [fuse_activations, fuse_into_scans, merge_directions, fuse_into_scans]
    return [*passes, specialise_causal_convs, fold_constants]


def build(module: nn.Module, plan: Plan) -> Built:
    """The graph enforces its rules, though not yet the provisional ones."""
    causality, passes = None, plan.passes
    if plan.stream:
        captured, causality = capture_stream(module, plan)
    else:
        captured = capture_branches(module, plan)
    # A stream of fixed pieces was traced with its length free.
    axes = [axis for axis in captured.axes if not axis.dimension.only_for_tracing]
    rules = derive_rules(captured.guards, axes)
    if causality:
        causality, rules = stream_form(module, plan, captured, causality, rules)
        context = Context(captured.model.graph, captured.program, causality)
        to_frames, to_state = (partial(f, context=context) for f in (run_on_frames, expose_state))
        passes = [to_frames, *passes, to_state]
    else:
        passes = [*passes, guard_recurrent_layers]
    if broken := rules.broken(rules.enforced, {}):
        raise ExportError(
            f"the model takes another path for the example's size of 1 than for larger sizes "
            f"({broken[0].reason}); give an example in which no free size is 1"
        )

    model = finish(captured, plan.input_names, plan.output_names, passes)
    attach_bodies(model)
    if plan.inline:
        inline_bodies(model)
    model.metadata_props.update(write_metadata())
    notes = _why_fixed(captured)
    if causality:
        # Rows at different positions cannot share a run, and those that count them never meet.
        independent = has_independent_rows(captured.program, context.remembered)
        independent &= not causality.reads_positions
        outputs = zip(model.graph.outputs, causality.output_axes, strict=False)
        metadata = ModuleMetadata(
            independent_rows=independent,
            latency=causality.latency,
            output_axes={value.name or "": axis for value, axis in outputs},
        )
        axis = causality.axes[0]
        notes += (f"it streams along axis {axis.index} of {model.graph.inputs[axis.input].name!r}",)
    else:
        metadata = ModuleMetadata(independent_rows=has_independent_rows(captured.program))
    return enforce(
        Built(model, captured.program, captured.guards, rules, metadata, causality, notes), rules
    )


def enforce(built: Built, rules: SizeRules) -> Built:
    """Write `rules` into the graph and its metadata. They include those that it already has."""
    names = [value.name or "" for value in built.model.graph.inputs]
    conditions, whole = (each.conditions(names) for each in split_rules(built.causality, rules))
    whole = tuple(condition for condition in whole if condition not in conditions)
    if built.causality and (added := [new for new in whole if new not in built.whole_conditions]):
        guard_whole(built.model, built.causality.axes, added)
    guard_sizes(built.model, [new for new in conditions if new not in built.metadata.conditions])
    metadata = replace(built.metadata, conditions=conditions)
    built.model.metadata_props.update(write_module_metadata(metadata))
    return replace(built, rules=rules, metadata=metadata, whole_conditions=whole)


def _why_fixed(captured: Captured) -> tuple[str, ...]:
    """A size that the weights fix, such as a width, needs no explaining."""
    return tuple(
        f"{axis.name} is fixed at {axis.size({})} by the model{at(guard.line)}"
        for axis, guard in captured.pinned.items()
        if guard and guard.origin is Origin.MODEL
    )
