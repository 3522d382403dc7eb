"""After a mismatch: export again with every submodule's result as an output, to see where."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ssmrt.export.io.saving import save
from ssmrt.export.module.building import build
from ssmrt.export.module.call import Call
from ssmrt.export.module.plan import Plan
from ssmrt.export.verification.running import open_session, run_file, runnable
from ssmrt.export.verification.submodules import Place, first_to_differ, intermediates, watching
from ssmrt.runtime.errors import SsmrtError
from ssmrt.runtime.types.tensors import Array


class _Exposed(nn.Module):
    def __init__(self, inner: nn.Module, record: Callable[[Place], None]) -> None:
        super().__init__()
        self.inner = inner
        self.record = record

    def forward(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        results = []

        def keep(place: Place, tensor: Tensor) -> None:
            self.record(place)
            results.append(tensor.clone())  # a later layer may write to it

        with watching(self.inner, keep):
            self.inner(*args, **kwargs)
        return results


def export_and_run(module: nn.Module, plan: Plan, call: Call, device: str) -> Sequence[Array]:
    model = build(module, replace(plan, stream=False)).model
    with tempfile.TemporaryDirectory() as folder:
        save(model, written := Path(folder) / "trial.onnx")
        with runnable(model, written) as path, open_session(model, path, device) as session:
            return run_file(session, call)


def first_wrong_module(
    module: nn.Module, call: Call, plan: Plan, device: str, tolerance: float
) -> str | None:
    """None if the second export fails where the first did not."""
    places: dict[Place, None] = {}  # in order, and once each though the trace may be retried
    exposed = _Exposed(module, lambda place: places.setdefault(place))
    try:
        outputs = export_and_run(exposed, replace(plan, output_names=()), call, device)
    except SsmrtError:
        return None
    actual = dict(zip(places, outputs, strict=False))
    return first_to_differ(module, actual, intermediates(module, call), tolerance)
