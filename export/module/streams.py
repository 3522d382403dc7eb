"""Finding a model's axis of time, and the form of stream that it needs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import sympy
from torch import nn

from ssmrt.export.analysis.causality import Causality, NotCausalError, StatelessError, causality
from ssmrt.export.errors import ExportError, FixedSizeError
from ssmrt.export.module.branches import capture_branches
from ssmrt.export.module.capturing import capture_module
from ssmrt.export.module.eager import accepts
from ssmrt.export.module.plan import Plan
from ssmrt.export.sizes.derivation import as_rule, guards_on
from ssmrt.export.sizes.dimensions import Axis, Dimension, resized
from ssmrt.export.sizes.rules import DECLARED, Rule, SizeRules, sizes_around
from ssmrt.export.tracing.guards import Origin
from ssmrt.export.tracing.source_lines import at
from ssmrt.export.tracing.trace import Captured

# PyTorch is not run on a longer input just to see whether it refuses that.
_LONGEST_TRIED = 1 << 16
# A multiple of every stride that a model is likely to test its length for.
_MANY_FRAMES = 720720 << 12


def capture_stream(module: nn.Module, plan: Plan) -> tuple[Captured, Causality]:
    """Time is the free dimension named "time", or else the one along which the model is causal.

    If only the batch is free, pieces have a fixed length, and each other axis is tried in turn.
    A centred convolution streams along any axis, so one without look-ahead is preferred.
    """
    failures: list[ExportError] = []
    late: list[tuple[Captured, Causality]] = []
    for axes in _axes_to_free(module, plan):
        try:
            captured = capture_branches(module, replace(plan, axes=axes))
            if captured.alternatives:  # a stream cannot know which one its whole will take
                captured = capture_module(module, plan, axes)
        except FixedSizeError as error:
            if axes is plan.axes:
                raise
            failures.append(error)
            continue
        found = []
        for time in _candidates(captured.axes):
            try:
                found.append((captured, causality(captured.program, time)))
            except NotCausalError as error:
                failures.append(error)
        if prompt := [each for each in found if not each[1].look_ahead]:
            return _only(prompt)
        late += found
    if late:
        return _only(late)
    unclear = ExportError(
        "the model takes no input of another length, so it has no axis of time to stream along; "
        "export it without stream=True"
    )
    raise min(failures, key=lambda error: isinstance(error, StatelessError), default=unclear)


def stream_form(
    module: nn.Module, plan: Plan, captured: Captured, causality: Causality, rules: SizeRules
) -> tuple[Causality, SizeRules]:
    """Decide whether the stream must buffer, which it need not if it keeps pace with any piece."""
    time, frame = causality.time, causality.frame
    _refuse_other_branches(module, plan, captured, causality)
    splits_frames = bool(time.example % frame) if time.only_for_tracing else frame > 1
    if splits_frames and causality.needs_whole_frames:
        if time.only_for_tracing or time.example % frame:
            raise ExportError(
                f"the model resizes along {time.name} by a factor that is whole only for multiples "
                f"of {frame * causality.axes[0].scale}; give an example of such a length"
            )
        is_whole = sympy.Eq(time.symbol % frame, 0)
        rules = rules.enforcing([Rule(is_whole, "the model resizes along it")])
    shortest = 1 if time.only_for_tracing else causality.shortest
    if rules.allows({time: shortest - 1}) and shortest > 1:
        rules = rules.enforcing([Rule(time.symbol >= shortest, "the model slices it")])
    buffered = replace(causality, is_buffered=True)
    is_needed = (
        splits_frames or not causality.keeps_pace or split_rules(buffered, rules)[1].enforced
    )
    return buffered if is_needed else causality, rules


def split_rules(causality: Causality | None, rules: SizeRules) -> tuple[SizeRules, SizeRules]:
    """The rules for each piece, and those for the whole signal.

    What tracing assumed of the length, it assumed of the whole. Only a buffered stream learns the
    whole's length; any other must ask the same of each piece.
    """

    def is_about_whole(rule: Rule) -> bool:
        if causality is None or not causality.is_buffered or rule.reason == DECLARED:
            return False
        time = causality.time
        return time.name in rule.names and not rules.broken([rule], {time: _long(causality)})

    whole = tuple(filter(is_about_whole, rules.enforced))
    pieces = tuple(rule for rule in rules.enforced if rule not in whole)
    return replace(rules, enforced=pieces), replace(rules, enforced=whole)


def _refuse_other_branches(
    module: nn.Module, plan: Plan, captured: Captured, causality: Causality
) -> None:
    """The graph has the example's branches. A long signal must take them too."""
    time, unruled = causality.time, SizeRules(captured.axes)
    if time.only_for_tracing:
        totals = [time.example * (2**power + 1) for power in range(24)]
    else:
        totals = [total for total in sizes_around(time.example) if total > time.example]
    for guard in guards_on(captured.guards, captured.axes):
        if guard.origin is Origin.MODEL and time.symbol in guard.formula.free_symbols:
            rule = as_rule(guard)
            if not time.only_for_tracing and not unruled.broken([rule], {time: _long(causality)}):
                continue
            total = next((n for n in totals if unruled.broken([rule], {time: n})), None)
            if total and (
                total > _LONGEST_TRIED
                or accepts(module, resized(plan.call, captured.axes, {time: total}))
            ):
                raise NotCausalError(
                    f"the model takes another branch for a whole of {time.name} = {total} than for "
                    f"its pieces{at(guard.line)}; drop that branch, or export without stream=True"
                )


def _long(causality: Causality) -> int:
    """The length of a very long signal that ends as the example does."""
    return causality.time.example + causality.frame * _MANY_FRAMES


def _only(found: Sequence[tuple[Captured, Causality]]) -> tuple[Captured, Causality]:
    if len(found) > 1:
        names = " and ".join(
            f"axis {each.axes[0].index}" if each.time.only_for_tracing else each.time.name
            for _, each in found
        )
        raise ExportError(f"the model could stream along {names}; name one of them 'time'")
    return found[0]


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
    """The axes of each dimension that may be time. A first axis is the batch, unless named."""
    unfit = {a.dimension for a in axes if a.offset or not (a.index or a.dimension.name == "time")}
    dimensions = [d for d in dict.fromkeys(axis.dimension for axis in axes) if d not in unfit]
    named = [dimension for dimension in dimensions if dimension.name == "time"]
    return [[axis for axis in axes if axis.dimension == d] for d in named or dimensions]
