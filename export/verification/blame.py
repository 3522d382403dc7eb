"""Whose fault it is that a file is wrong: our passes', our kernels', PyTorch's or the model's."""

from dataclasses import dataclass

from torch import nn

from ssmrt.export.errors import ExportError, InternalError
from ssmrt.export.module.building import Built
from ssmrt.export.module.eager import outputs_of
from ssmrt.export.tracing.trace import as_traced
from ssmrt.export.verification.cases import Case
from ssmrt.export.verification.comparison import largest_distance
from ssmrt.export.verification.localising import first_wrong_module, run_as_traced
from ssmrt.runtime.errors import SsmrtError


@dataclass(frozen=True)
class Mismatch:
    case: Case
    device: str
    limit: float
    symptom: str

    def __str__(self) -> str:
        return f"on {self.case.label}, the exported file {self.symptom} on device {self.device}"


def raise_if_ours(built: Built, wrong: Mismatch) -> None:
    if wrong.device == "cpu":  # the portable bodies come first, and were right
        raise InternalError(str(wrong), "pass verify=False, and run it on device 'portable'")
    raise_if_passes_fail(built, wrong.case, wrong.limit, str(wrong))


def raise_if_passes_fail(built: Built, case: Case, limit: float, what: str) -> None:
    """Our passes are to blame if the graph runs and is right without them."""
    try:
        outputs = run_as_traced(as_traced(built.model).taken_at(case.sizes), case.call, "portable")
    except SsmrtError:
        return
    if largest_distance(outputs, case.expected) <= limit:
        raise InternalError(f"{what}, after our graph rewrites only", "try optimize=False")


def explain(module: nn.Module, built: Built, wrong: Mismatch) -> ExportError:
    """For a mismatch that is not ours."""
    message, captured = str(wrong), as_traced(built.model).taken_at(wrong.case.sizes)
    if culprit := first_wrong_module(module, wrong.case.call, captured, wrong.device, wrong.limit):
        message += f", first in {culprit}"
    traced = outputs_of(captured.program.module(check_guards=False), wrong.case.call)
    if traced is not None and largest_distance(traced, wrong.case.expected) <= wrong.limit:
        return ExportError(
            f"{message}; the model traces correctly, so an op there is translated to ONNX or run "
            "with other results: write it with other ops, give it a custom_translation_table "
            "entry, or raise tolerance="
        )
    return ExportError(
        f"{message}; look for code there that acts differently under export, or raise tolerance="
    )
