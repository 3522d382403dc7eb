"""Comparing both speeds of a file with PyTorch, and explaining a mismatch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from ssmrt.export.errors import ExportError, first_line
from ssmrt.export.module.building import Plan
from ssmrt.export.tracing.source_lines import at
from ssmrt.export.tracing.trace import Traced
from ssmrt.export.verification.cases import Case, other_cases
from ssmrt.export.verification.comparison import largest_distance, tolerance_for
from ssmrt.export.verification.localising import first_wrong_module
from ssmrt.export.verification.reference import rounding_noise
from ssmrt.export.verification.running import (
    devices_for,
    has_bf16,
    open_session,
    run_file,
    runnable,
)
from ssmrt.export.verification.streaming import stream_error
from ssmrt.runtime.errors import SsmrtError
from ssmrt.runtime.session import Session

# A model that magnifies rounding may miss the tolerance by this multiple of its own noise, up to
# a limit past which the check would say nothing.
_NOISE_MULTIPLE = 3
_NOISE_LIMIT = 0.2


@dataclass(frozen=True)
class Verdict:
    error: float | None = None
    checked: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Result:
    case: Case
    device: str
    error: float
    symptom: str


def verify(
    module: nn.Module,
    example: Case,
    traced: Traced,
    path: Path,
    plan: Plan,
    tolerance: float | None,
    stream: bool,
) -> Verdict:
    """Raise `ExportError` unless the file at `path` computes what `module` does."""
    cases = [example, *other_cases(module, example.call, traced.axes)]
    results, streamed = [], []
    with runnable(traced.model, path) as file:
        for device in devices_for(traced.model):
            with open_session(traced.model, file, device) as session:
                results += [_run(session, device, case) for case in cases]
                if stream:
                    streamed.append(stream_error(module, example.call, traced.axes, session))

    dtype = _coarsest_type(module, example)
    limit, notes = tolerance or tolerance_for(dtype), _gaps(traced, cases)
    worst = max(results, key=lambda result: result.error)
    if tolerance is None and limit < worst.error < _NOISE_LIMIT:
        noise = rounding_noise(module, worst.case.call, worst.case.expected, dtype)
        limit = max(limit, min(_NOISE_MULTIPLE * noise, _NOISE_LIMIT))
        notes.append(f"the model magnifies rounding: PyTorch's own outputs move by {noise:.0e}")
    if worst.error > limit:
        raise _mismatch(module, traced, results, plan, limit)
    if max(streamed, default=0) > limit:
        raise ExportError(
            "run in pieces, the model does not give what it gives for the whole: something in it "
            "looks ahead or across time (attention, pooling, a norm or a convolution padded on "
            "both sides); export only the causal part with stream=True"
        )
    labels = [case.label for case in cases] + (["a stream of three pieces"] if stream else [])
    return Verdict(max([worst.error, *streamed]), tuple(labels), tuple(notes))


def _run(session: Session, device: str, case: Case) -> _Result:
    try:
        outputs = run_file(session, case.call)
    except SsmrtError as error:
        return _Result(case, device, math.inf, f"fails ({first_line(error)})")
    shapes, wanted = ([array.shape for array in side] for side in (outputs, case.expected))
    if shapes != wanted:
        return _Result(case, device, math.inf, f"gives shapes {shapes} and PyTorch {wanted}")
    distance = largest_distance(outputs, case.expected)
    return _Result(case, device, distance, f"differs from PyTorch by {distance:.1e} (relative L2)")


def _coarsest_type(module: nn.Module, example: Case) -> torch.dtype:
    types = {tensor.dtype for tensor in (*module.parameters(), *example.call.tensors)}
    return next((t for t in (torch.bfloat16, torch.float16) if t in types), torch.float32)


def _gaps(traced: Traced, cases: Sequence[Case]) -> list[str]:
    """What the check could not cover."""
    varied = {dimension for case in cases for dimension in case.sizes}
    notes = [
        f"PyTorch accepted no other {dimension.name}, so only {dimension.example} was checked"
        for dimension in dict.fromkeys(axis.dimension for axis in traced.axes)
        if dimension not in varied
    ]
    if has_bf16(traced.model):
        notes.append("onnxruntime has no bf16 on the CPU, so the graph was checked widened to fp32")
    return notes


def _mismatch(
    module: nn.Module, traced: Traced, results: Sequence[_Result], plan: Plan, limit: float
) -> ExportError:
    wrong = next(result for result in results if result.error > limit)
    message = f"on {wrong.case.label}, the exported file {wrong.symptom} on device {wrong.device}"
    if culprit := first_wrong_module(module, wrong.case.call, plan, wrong.device, limit):
        message += f", first in {culprit}"

    right = [r.case for r in results if r.device == wrong.device and r.error <= limit]
    # An assumption that a right result broke as well is the less likely cause.
    harmless = {found for case in right for found in traced.assumptions.broken_by(case.sizes)}
    broken = sorted(traced.assumptions.broken_by(wrong.case.sizes), key=harmless.__contains__)
    if wrong.device == "cpu":  # the portable bodies come first, and were right
        advice = "this is a fault in ssmrt's kernels: please report it, and use inline=True"
    elif broken:
        advice = (
            f"tracing assumed {broken[0].condition}{at(broken[0].line)}: drop that branch, or "
            "allow only sizes that take it, as with 32 * Dim('tiles') or Dim('length', min=2)"
        )
    else:
        advice = "look for code there that acts differently under export, or raise tolerance="
    return ExportError(f"{message}; {advice}")
