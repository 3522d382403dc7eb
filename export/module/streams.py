"""Finding a model's axis of time, and the lengths of the pieces that it can take."""

from collections.abc import Iterator, Sequence

import sympy
from torch import nn

from ssmrt.export.analysis.causality import Causality, NotCausalError, StatelessError, causality
from ssmrt.export.errors import ExportError, FixedSizeError
from ssmrt.export.module.capturing import capture_module
from ssmrt.export.module.eager import accepts
from ssmrt.export.module.plan import Plan
from ssmrt.export.sizes.derivation import as_rule, guards_on
from ssmrt.export.sizes.dimensions import Axis, Dimension, resized
from ssmrt.export.sizes.rules import Rule, SizeRules, sizes_around
from ssmrt.export.tracing.guards import Origin
from ssmrt.export.tracing.source_lines import at
from ssmrt.export.tracing.trace import Captured

# PyTorch is not run on a longer input just to see whether it refuses that.
_LONGEST_TRIED = 1 << 16


def capture_stream(module: nn.Module, plan: Plan) -> tuple[Captured, Causality]:
    """Time is the free dimension named "time", or else the one along which the model is causal.

    If only the batch is free, pieces have a fixed length, and each other axis is tried in turn.
    """
    failures: list[ExportError] = []
    for axes in _axes_to_free(module, plan):
        try:
            captured = capture_module(module, plan, axes)
        except FixedSizeError as error:
            if axes is plan.axes:
                raise
            failures.append(error)
            continue
        found = []
        for time in _candidates(captured.axes):
            try:
                found.append(causality(captured.program, time))
            except NotCausalError as error:
                failures.append(error)
        if len(found) > 1:
            names = " and ".join(each.time.name for each in found)
            raise ExportError(f"the model could stream along {names}; name one of them 'time'")
        if found:
            return captured, found[0]
    unclear = ExportError(
        "the model takes no input of another length, so it has no axis of time to stream along; "
        "export it without stream=True"
    )
    raise min(failures, key=lambda error: isinstance(error, StatelessError), default=unclear)


def stream_rules(
    module: nn.Module, plan: Plan, captured: Captured, causality: Causality, rules: SizeRules
) -> SizeRules:
    """`rules`, with what a piece must be for any run of pieces to equal the whole."""
    time, frame = causality.time, causality.frame
    if time.example % frame:
        raise ExportError(
            f"the model strides along {time.name}, so a piece must be a multiple of "
            f"{frame * causality.axes[0].scale} long; give such an example"
        )
    pieces = [time.example]
    if not time.only_for_tracing:
        is_whole = sympy.Eq(time.symbol % frame, 0)
        if is_whole.free_symbols:
            rules = rules.enforcing([Rule(is_whole, "a stream's pieces must not split a stride")])
        pieces = [size for size in sizes_around(time.example) if rules.allows({time: size})]

    # Each piece takes the example's branches. The whole, which is longer, must take them too.
    unruled = SizeRules(captured.axes)
    totals = sorted({time.example * 2**power + piece for power in range(24) for piece in pieces})
    for guard in guards_on(captured.guards, captured.axes):
        if guard.origin is Origin.MODEL and time.symbol in guard.formula.free_symbols:
            rule = as_rule(guard)
            total = next((n for n in totals if unruled.broken([rule], {time: n})), None)
            if total and (
                total > _LONGEST_TRIED
                or accepts(module, resized(plan.call, captured.axes, {time: total}))
            ):
                raise NotCausalError(
                    f"the model takes another branch for a whole of {time.name} = {total} than for "
                    f"its pieces{at(guard.line)}; drop that branch, or export without stream=True"
                )
    return rules


def _axes_to_free(module: nn.Module, plan: Plan) -> Iterator[Sequence[Axis]]:
    if any(_candidates(plan.axes)):
        yield plan.axes
        return
    shapes = [tensor.shape for tensor in plan.call.tensors]
    for index, size in list(enumerate(shapes[0] if shapes else ()))[1:]:
        time = Dimension("time", size, only_for_tracing=True)
        added = [
            Axis(i, index, time) for i, s in enumerate(shapes) if s[index : index + 1] == (size,)
        ]
        if accepts(module, resized(plan.call, added, {time: 3 * size})):
            yield [*plan.axes, *added]


def _candidates(axes: Sequence[Axis]) -> list[list[Axis]]:
    """The axes of each dimension that may be time."""
    unfit = {axis.dimension for axis in axes if axis.offset or not axis.index}
    dimensions = [d for d in dict.fromkeys(axis.dimension for axis in axes) if d not in unfit]
    named = [dimension for dimension in dimensions if dimension.name == "time"]
    return [[axis for axis in axes if axis.dimension == d] for d in named or dimensions]
