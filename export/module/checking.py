"""The course of a checked export: run the model, build and write the file, and prove it."""

from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir
from torch import nn

from ssmrt.export.errors import ExportError, InternalError, UnusableGraphError
from ssmrt.export.module.building import Built, build, enforce
from ssmrt.export.module.eager import run_pytorch
from ssmrt.export.module.plan import Plan
from ssmrt.export.module.snapshot import Snapshot
from ssmrt.export.verification.blame import raise_if_passes_fail
from ssmrt.export.verification.cases import Case
from ssmrt.export.verification.comparison import can_be_checked, tolerance_for
from ssmrt.export.verification.repeatability import repeatable_cases
from ssmrt.export.verification.submodules import describe_submodule, intermediates
from ssmrt.export.verification.verdict import Verdict, coarsest_type, verify


def write_checked(
    module: nn.Module,
    plan: Plan,
    before: Snapshot,
    write: Callable[[ir.Model], int],
    path: Path,
    tolerance: float | None,
) -> tuple[Built, int, Verdict]:
    """`write` saves a graph to `path` and returns its size. `before` is of the unused module."""
    cases = _first_cases(module, plan, before)
    built = _build_with_cold_caches(module, plan, before)
    try:
        size = write(built.model)
        verdict = verify(module, plan, built, path, cases, tolerance)
    except UnusableGraphError as error:
        limit = tolerance or tolerance_for(coarsest_type(module, plan.call))
        raise_if_passes_fail(built, cases[0], limit, error.cause)
        raise
    if verdict.rules.enforced != built.rules.enforced:
        built = enforce(built, verdict.rules)
        size = write(built.model)
    return built, size, verdict


def _first_cases(module: nn.Module, plan: Plan, before: Snapshot) -> list[Case]:
    """The example and fresh values of its sizes, once the model is seen to be fit to export."""
    cases = repeatable_cases(module, plan.call, before)
    if not any(can_be_checked(case.expected) for case in cases):
        seen = intermediates(module, plan.call).items()
        name = next((place[0] for place, value in seen if not can_be_checked([value])), "")
        raise ExportError(
            f"PyTorch gives NaN or only infinities on the example, first in "
            f"{describe_submodule(module, name)}, so nothing can be checked; mend the weights or "
            "the example, or pass verify=False to write the file unchecked"
        )
    return cases


def _build_with_cold_caches(module: nn.Module, plan: Plan, before: Snapshot) -> Built:
    """A table that `forward` fills on first use fits only the example. Traced before it is filled,
    it is computed in the graph for any size; the filled one serves only where that fails."""
    has_caches = bool(before.changes())
    before.restore()
    try:
        return build(module, plan)
    except ExportError as error:
        if not has_caches or isinstance(error, InternalError):
            raise
    run_pytorch(module, plan.call)
    return build(module, plan)
