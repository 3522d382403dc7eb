"""Comparing both speeds of a file with PyTorch."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from ssmrt.export.errors import InternalError, first_line
from ssmrt.export.module.building import Built
from ssmrt.export.module.call import Call
from ssmrt.export.module.eager import outputs_of
from ssmrt.export.module.plan import Plan
from ssmrt.export.sizes.dimensions import Sizes
from ssmrt.export.sizes.rules import SizeRules
from ssmrt.export.verification.blame import Mismatch, explain, raise_if_ours
from ssmrt.export.verification.cases import Case, awkward_cases, describe, sized_cases
from ssmrt.export.verification.comparison import can_be_checked, largest_distance, tolerance_for
from ssmrt.export.verification.edges import can_afford, check_refusals
from ssmrt.export.verification.noise import layer_noise, op_noise
from ssmrt.export.verification.running import (
    DEVICES,
    has_bf16,
    load,
    run_file,
    runnable,
)
from ssmrt.export.verification.settling import rules_against, settle
from ssmrt.export.verification.shared_noise import samples
from ssmrt.export.verification.streaming import stream_case
from ssmrt.runtime.errors import SsmrtError
from ssmrt.runtime.session import Session, session_over

# A model that magnifies rounding may miss the tolerance by this multiple of its own noise, up to
# a limit past which the check would say nothing.
_NOISE_MULTIPLE = 3
_NOISE_LIMIT = 0.2
# Awkward values are there to find a wrong formula, and not a few more roundings.
_AWKWARD_MULTIPLE = 10


@dataclass(frozen=True)
class Verdict:
    rules: SizeRules
    """With those that the check found the file to need."""
    error: float | None = None
    cases: Sequence[Case] = ()
    """The ordinary cases that the file passed."""
    checked: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class _Result:
    case: Case
    device: str
    error: float
    symptom: str
    ran: bool = True


def verify(
    module: nn.Module,
    plan: Plan,
    built: Built,
    path: Path,
    given: Sequence[Case],
    tolerance: float | None,
) -> Verdict:
    """Raise `ExportError` unless the file at `path` computes what `module` does.

    The `given` cases have the example's sizes. The first is the example.
    """
    rules, is_affordable = built.rules, partial(can_afford, built, plan.call)
    ordinary = [*given, *sized_cases(module, plan.call, rules, is_affordable)]
    branches = [rule for rule in rules.provisional if rule.is_branch]
    on_branches = [c for c in ordinary if c.sizes and rules.broken(branches, c.sizes)]
    awkward = [a for like in (given[-1], *on_branches) for a in awkward_cases(module, like)]
    stream = built.causality and stream_case(module, plan.call, built.causality, rules)

    dtype = coarsest_type(module, plan.call)
    run: Callable[[Session, str, Case], _Result] = _run
    if samples(built.model):
        run = partial(_run_past_close_draws, module, tolerance or tolerance_for(dtype))
    results, streamed = list[_Result](), list[float]()
    with runnable(built.model, path) as file:
        for device in DEVICES:
            with closing(load(built.model, file, device)) as model:
                session = session_over(model)
                results += [run(session, device, case) for case in (*ordinary, *awkward)]
                streamed += [stream.error(session)] if stream else []
                if device == "portable":
                    check_refusals(model, built, plan.call)

    limit, notes = _limit(module, results, dtype, tolerance)
    wrong, unchecked = list[Mismatch](), list[Case]()
    for result in results:
        if result.error <= limit or any(result.case is each.case for each in wrong):
            continue
        if result.case.is_awkward and _is_excused(module, result, dtype, limit):
            unchecked.append(result.case)
        else:
            wrong.append(Mismatch(result.case, result.device, limit, result.symptom))
    failed = [*unchecked, *(mismatch.case for mismatch in wrong)]
    right = [
        case
        for case in (*ordinary, *awkward)
        if not any(case is each for each in failed)
        and (case.is_awkward or can_be_checked(case.expected))
    ]
    for mismatch in sorted(wrong, key=lambda mismatch: len(mismatch.case.sizes)):
        if rules.allows(mismatch.case.sizes):
            raise_if_ours(built, mismatch)
            if not (needed := rules_against(rules, mismatch.case.sizes, right)):
                raise explain(module, built, mismatch)
            rules = rules.enforcing(needed)
    if stream and rules.enforced == built.rules.enforced and max(streamed) > limit:
        what = f"on {stream.label}, the file differs from the whole by {max(streamed):.1e}"
        raise InternalError(what, "export without stream=True")
    rules = settle(module, built, rules, right)

    right = [case for case in right if rules.allows(case.sizes)]
    cases = [case for case in right if not case.is_awkward]
    errors = [r.error for r in results if any(r.case is case for case in cases)]
    labels = [case.label for case in right]
    if stream and max(streamed) <= limit:
        errors, labels = [*errors, *streamed], [*labels, stream.label]
    elif built.causality:
        notes.append("the stream was derived from the graph, but could not be run against a whole")
    notes += _gaps(built, rules, cases, is_affordable)
    return Verdict(rules, max(errors), cases, tuple(labels), tuple(notes))


def coarsest_type(module: nn.Module, example: Call) -> torch.dtype:
    types = {tensor.dtype for tensor in (*module.parameters(), *example.tensors)}
    return next((t for t in (torch.bfloat16, torch.float16) if t in types), torch.float32)


def _run(session: Session, device: str, case: Case) -> _Result:
    try:
        outputs = run_file(session, case.call)
    except SsmrtError as error:
        return _Result(case, device, math.inf, f"fails ({first_line(error)})", ran=False)
    shapes, wanted = ([array.shape for array in side] for side in (outputs, case.expected))
    if shapes != wanted:
        return _Result(case, device, math.inf, f"gives shapes {shapes} and PyTorch {wanted}")
    distance = largest_distance(outputs, case.expected, case.least_norms)
    return _Result(case, device, distance, f"differs from PyTorch by {distance:.1e} (relative L2)")


def _run_past_close_draws(
    module: nn.Module, limit: float, session: Session, device: str, case: Case
) -> _Result:
    """Among a million discrete draws, one may be so close that rounding decides it. Slightly
    other inputs do not repeat that, and they do repeat a real fault."""
    result = _run(session, device, case)
    for scale in (0.99, 0.98):
        if result.error <= limit or not result.ran:
            break
        call = case.call.with_tensors(
            x * scale if x.is_floating_point() else x for x in case.call.tensors
        )
        if (expected := outputs_of(module, call)) is not None:
            again = _run(session, device, replace(case, call=call, expected=expected))
            result = replace(again, case=case) if again.error <= limit else result
    return result


def _limit(
    module: nn.Module, results: Sequence[_Result], dtype: torch.dtype, tolerance: float | None
) -> tuple[float, list[str]]:
    """The error to accept, and a note if that is more than usual."""
    limit = tolerance or tolerance_for(dtype)
    near = [r for r in results if not r.case.is_awkward and limit < r.error < _NOISE_LIMIT]
    if tolerance is not None or not near:
        return limit, []
    noise = layer_noise(module, max(near, key=lambda result: result.error).case, dtype)
    if _NOISE_MULTIPLE * noise <= limit:
        return limit, []
    note = f"the model magnifies rounding: PyTorch's own outputs move by {noise:.0e}"
    return min(_NOISE_MULTIPLE * noise, _NOISE_LIMIT), [note]


def _is_excused(module: nn.Module, result: _Result, dtype: torch.dtype, limit: float) -> bool:
    """On awkward values, an error is not a wrong answer, and nor is what rounding explains."""
    if not result.ran or result.error <= _AWKWARD_MULTIPLE * limit:
        return True
    noise = op_noise(module, result.case, dtype)
    return noise > _NOISE_LIMIT or result.error <= _AWKWARD_MULTIPLE * noise


def _gaps(
    built: Built, rules: SizeRules, cases: Sequence[Case], is_affordable: Callable[[Sizes], bool]
) -> Iterator[str]:
    """What the check could not cover."""
    varied = {dimension for case in cases for dimension in case.sizes}
    for dimension in rules.dimensions:
        if dimension not in varied:
            yield f"no other {dimension.name} was accepted, so only {dimension.example} was checked"
    for inside, _ in (edge for rule in rules.enforced for edge in rules.edges(rule)):
        if not is_affordable(inside):
            yield f"{describe(inside)} is allowed, but was too large to check"
    if samples(built.model):
        yield "the model samples, so each run draws new noise; the check gave both sides the same"
    if has_bf16(built.model):
        yield "onnxruntime has no bf16 on the CPU, so the graph was checked upcast to fp32"
