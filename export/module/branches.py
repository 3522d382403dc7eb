"""Tracing the other sides of a model's branches on its sizes, so that they become no conditions.

- A threshold goes if both sides record the same ops, as when it only picks one of two kernels.
- A branch on a remainder usually pads or crops by that remainder. If both sides do the same
  arithmetic, and the trace at an awkward size is right at the others, it replaces the example's.
- Otherwise each way through such branches is traced, and the file picks one when it runs.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import sympy
from torch import nn

from ssmrt.export.analysis.rows import has_independent_rows
from ssmrt.export.errors import ExportError, InternalError
from ssmrt.export.module.capturing import capture_module, module_guards
from ssmrt.export.module.eager import outputs_of
from ssmrt.export.module.plan import Plan
from ssmrt.export.module.snapshot import Snapshot
from ssmrt.export.sizes import periodic
from ssmrt.export.sizes.derivation import as_rule, guards_on, is_about_one
from ssmrt.export.sizes.dimensions import Axis, Sizes, resized
from ssmrt.export.sizes.rules import Rule, SizeRules
from ssmrt.export.tracing.guards import Guard, Guards, Origin
from ssmrt.export.tracing.trace import Captured
from ssmrt.export.verification.cases import Case, fresh_case
from ssmrt.export.verification.comparison import can_be_checked, largest_distance, tolerance_for

# Each of these costs a trace or a run of the model. Past them, a branch stays a condition.
_MOST_THRESHOLDS = 2
_MOST_PATHS = 9
_MOST_NODES = 3000
_MOST_REJECTIONS = 6
_LARGEST_THRESHOLD = 4096


@dataclass(frozen=True)
class _Path:
    """One way through the model. Its guards are in terms of the dimensions."""

    captured: Captured
    sizes: Sizes
    turns: Sequence[Guard]
    """The periodic branches that it takes."""
    guards: Sequence[Guard]
    """The others."""

    @cached_property
    def region(self) -> list[Rule]:
        return list(map(as_rule, self.turns))

    def only_here(self, guard: Guard) -> Guard:
        return _unless(map(periodic.negation, (turn.formula for turn in self.turns)), guard)


def capture_branches(module: nn.Module, plan: Plan) -> Captured:
    first = capture_module(module, plan, plan.axes)
    guards = guards_on(first.guards, first.axes)
    if all(guard.origin is not Origin.MODEL for guard in guards):
        return first
    start = _path(first, first.axes, {}, _past_thresholds(module, plan, first, guards))
    if not start.turns:
        return _with_guards(first, start.guards)
    return _Search(module, plan, start).captured()


def _path(captured: Captured, axes: Sequence[Axis], sizes: Sizes, guards: list[Guard]) -> _Path:
    rules = SizeRules(tuple(axes))
    turns = {g.formula: g for g in guards if periodic.is_periodic(g, rules)}
    return _Path(captured, sizes, [*turns.values()], [g for g in guards if g.formula not in turns])


def _past_thresholds(
    module: nn.Module, plan: Plan, first: Captured, guards: list[Guard]
) -> list[Guard]:
    """`guards`, without the thresholds that change nothing. The check still crosses those."""
    known = {guard.formula for guard in guards}
    roomy = {a.dimension: 2 for a in first.axes if a.size({}) < 2 and a.dimension.required}
    for threshold, beyond in list(_thresholds(first.axes, guards))[:_MOST_THRESHOLDS]:
        try:
            other = module_guards(
                module, resized(plan.call, first.axes, {**roomy, **beyond}), plan.axes
            )
        except ExportError:
            continue
        if other.recorded == first.guards.recorded:
            further = [g for g in guards_on(other, first.axes) if g.formula not in known]
            guards = [_provisional(g) if g.formula == threshold.formula else g for g in guards]
            guards += [_unless([threshold.formula], guard) for guard in further]
    return [guard for guard in guards if guard.formula.free_symbols]


def _thresholds(axes: Sequence[Axis], guards: Sequence[Guard]) -> Iterator[tuple[Guard, Sizes]]:
    rules = SizeRules(tuple(axes))
    for guard in {g.formula: g for g in guards if g.origin is Origin.MODEL}.values():
        is_inequality = getattr(guard.formula, "rel_op", "==") not in ("==", "!=")
        edges = list(rules.edges(as_rule(guard))) if is_inequality else []
        if len(edges) == 1 and not periodic.is_periodic(guard, rules):
            ((dimension, size),) = edges[0][1].items()
            if max(dimension.minimum, 2) <= size <= min(dimension.maximum, _LARGEST_THRESHOLD):
                yield guard, {dimension: size}


class _Search:
    """For a path that serves every size, or else for enough paths to cover them."""

    def __init__(self, module: nn.Module, plan: Plan, start: _Path) -> None:
        self._module, self._plan, self._paths = module, plan, [start]
        self._axes = start.captured.axes
        others = (g for g in start.guards if g.origin is Origin.MODEL and not is_about_one(g))
        self._rules = SizeRules(self._axes).enforcing(map(as_rule, others))
        self._has_rows = has_independent_rows(start.captured.program)
        nodes = len(start.captured.program.graph.nodes)
        self._most = min(_MOST_PATHS, max(_MOST_NODES // nodes, 2))
        self._cases: list[tuple[Sizes, Case | None]] = []
        """The sizes that were tried. There is no case where PyTorch rejected them."""

    def captured(self) -> Captured:
        start = self._paths[0]
        # A server batches independent rows, so their results must not hang on the batch's parity.
        batch = {axis.dimension.name for axis in self._axes if not axis.index}
        if self._has_rows and any(rule.names & batch for rule in start.region):
            return _joined([start])
        while not self._serves_all(self._paths[-1]):
            if (sizes := self._uncovered()) is None:
                return _joined(self._paths)
            if len(self._paths) == self._most:
                return _joined([start])
            if (path := self._traced_at(sizes)) is None:
                return _joined(self._paths)
            self._paths.append(path)
        return self._alone(self._paths[-1])

    def _case(self, sizes: Sizes) -> Case | None:
        if not any(sizes == known for known, _ in self._cases):
            with Snapshot(self._module):
                case = fresh_case(self._module, self._plan.call, self._axes, sizes)
            self._cases.append((sizes, case))
        return next(case for known, case in self._cases if known == sizes)

    def _uncovered(self) -> Sizes | None:
        """Sizes that PyTorch accepts and no path covers yet. Those with the most remainders are the
        likeliest to serve all, and those nearest the example the likeliest to be accepted."""
        rules, latest = self._rules, self._paths[-1].region
        branches = [rule for path in self._paths for rule in path.region]
        failed = [sizes for sizes, case in self._cases if case is None]
        dead = {periodic.sides(rules, branches, sizes) for sizes in failed}
        open_sizes = [
            sizes
            for sizes in periodic.sizes_on_each_side(rules, branches)
            if all(rules.broken(path.region, sizes) for path in self._paths)
            and periodic.sides(rules, branches, sizes) not in dead
        ]
        open_sizes.sort(key=lambda sizes: sum(abs(n - d.example) for d, n in sizes.items()))
        awkward = sorted(open_sizes, key=lambda sizes: -periodic.remainders(rules, latest, sizes))
        trials = [*awkward[:1], *open_sizes][: max(_MOST_REJECTIONS - len(failed), 0)]
        return next(filter(self._case, trials), None)

    def _traced_at(self, sizes: Sizes) -> _Path | None:
        call = resized(self._plan.call, self._axes, sizes)

        def moved(axis: Axis) -> Axis:
            example = (call.tensors[axis.input].shape[axis.index] - axis.offset) // axis.scale
            return replace(axis, dimension=replace(axis.dimension, example=example))

        try:
            plan = replace(self._plan, call=call, axes=list(map(moved, self._plan.axes)))
            captured = capture_module(self._module, plan, plan.axes)
            path = _path(captured, self._axes, sizes, guards_on(captured.guards, self._axes))
        except InternalError:
            raise
        except ExportError:
            return None
        is_alike = _ends(captured) == _ends(self._paths[0].captured)
        keeps_rows = not self._has_rows or has_independent_rows(captured.program)
        return path if is_alike and keeps_rows else None

    def _can_drop(self, path: _Path, turn: Guard) -> bool:
        """Whether `path` takes the side for any remainder, and the other side is for none."""
        rule = as_rule(turn)
        has_remainder = bool(periodic.remainders(self._rules, [rule], path.sizes))
        return has_remainder and periodic.excludes_one_remainder(self._rules, rule, path.sizes)

    def _beyond(self, path: _Path, turn: Guard) -> list[Sizes]:
        """Sizes that differ from `path` at `turn`, and at as few others as may be, if any do."""
        rules, rule = self._rules, as_rule(turn)
        candidates = periodic.sizes_on_each_side(rules, [*self._paths[0].region, *path.region])
        beyond = (sizes for sizes in candidates if rules.broken([rule], sizes))
        return sorted(beyond, key=lambda sizes: len(rules.broken(path.region, sizes)))[:1]

    def _serves_all(self, path: _Path) -> bool:
        """Whether it is right wherever the example or itself would take one other turn, as far as
        PyTorch accepts such sizes."""
        rules, start = self._rules, self._paths[0]
        kept = [turn for turn in path.turns if not self._can_drop(path, turn)]
        beyond_kept = (sizes for turn in kept for sizes in self._beyond(path, turn))
        if len(kept) == len(path.turns) or any(map(self._case, beyond_kept)):
            return False
        trials = [each.sizes for each in self._paths[:-1]]
        trials += [
            s for each in (path, start) for turn in each.turns for s in self._beyond(each, turn)
        ]
        needs = [
            as_rule(g)
            for g in path.guards
            if g.origin in (Origin.OP, Origin.RESHAPE) and not is_about_one(g)
        ]
        needs += map(as_rule, kept)
        program = path.captured.program.module(check_guards=False)
        limit = max(
            tolerance_for(x.dtype) for x in (*program.parameters(), *self._plan.call.tensors)
        )
        cases = list(filter(None, map(self._case, trials)))
        for case in cases:
            if rules.broken(needs, case.sizes) or not can_be_checked(case.expected):
                return False
            outputs = outputs_of(program, case.call)
            if outputs is None or largest_distance(outputs, case.expected) > limit:
                return False
        return self._computes_alike(path, cases)

    def _computes_alike(self, path: _Path, cases: Sequence[Case]) -> bool:
        """Whether the other ways only move data otherwise. Results on random values reveal a wrong
        move, but not a clamp or a small term that is on one side alone."""
        traced = [each.sizes for each in self._paths]
        untraced = {id(case): case for case in cases if case.sizes not in traced}
        traces = [each.captured.guards for each in self._paths]
        for case in list(untraced.values())[: self._most - len(traces)]:
            try:
                traces.append(module_guards(self._module, case.call, self._plan.axes))
            except ExportError:
                return False
        own = path.captured.guards.recorded
        return own is not None and all(
            trace.recorded is not None and trace.recorded.arithmetic == own.arithmetic
            for trace in traces
        )

    def _alone(self, path: _Path) -> Captured:
        """The other paths' own branches still hold where those paths are taken."""
        known = {guard.formula for guard in path.guards}
        guards = [
            *(_provisional(t) if self._can_drop(path, t) else t for t in path.turns),
            *path.guards,
        ]
        for other in self._paths[:-1]:
            own = (g for g in other.guards if g.origin is Origin.MODEL and g.formula not in known)
            guards += map(other.only_here, own)
        first = self._paths[0].captured
        return _with_guards(replace(path.captured, axes=first.axes, pinned=first.pinned), guards)


def _joined(paths: Sequence[_Path]) -> Captured:
    start, *others = paths
    if not others:
        return _with_guards(start.captured, [*start.turns, *start.guards])
    shared = set.intersection(*({guard.formula for guard in path.guards} for path in paths))
    guards = [replace(start.turns[0], formula=periodic.union([p.region for p in paths]))]
    for path in paths:
        guards += [g if g.formula in shared else path.only_here(g) for g in path.guards]
    # These make the check take each path.
    regions = [sympy.And(*(turn.formula for turn in path.turns)) for path in others]
    guards += [Guard(sympy.Not(region), Origin.LAYOUT) for region in regions]
    alternatives = tuple(
        (Rule(region, ""), path.captured) for region, path in zip(regions, others, strict=True)
    )
    return _with_guards(replace(start.captured, alternatives=alternatives), guards)


def _ends(captured: Captured) -> object:
    """What the graphs in one file must have in common."""
    outputs = [(value.dtype, len(value.shape or ())) for value in captured.model.graph.outputs]
    return outputs, [(axis.input, axis.index, axis.name) for axis in captured.axes]


def _provisional(guard: Guard) -> Guard:
    return replace(guard, origin=Origin.LAYOUT)


def _unless(excuses: Iterable[sympy.Basic], guard: Guard) -> Guard:
    guard = _provisional(guard) if guard.origin is Origin.OP and is_about_one(guard) else guard
    return replace(guard, formula=sympy.Or(*excuses, guard.formula))


def _with_guards(captured: Captured, guards: Sequence[Guard]) -> Captured:
    """Of guards with one formula, a branch of the model says the most."""
    ordered = sorted(
        guards, key=lambda g: (g.origin is not Origin.LAYOUT, g.origin is Origin.MODEL)
    )
    strongest = {guard.formula: guard for guard in ordered}
    made = {g.formula: strongest[g.formula] for g in guards if g.formula.free_symbols}
    return replace(captured, guards=Guards(captured.guards.symbols, made))
