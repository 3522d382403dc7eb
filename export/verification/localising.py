"""After a mismatch: export again with every submodule's result as an output, to see where."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ssmrt.export.io.saving import save
from ssmrt.export.module.building import Plan, build
from ssmrt.export.module.call import Call
from ssmrt.export.verification.reference import Place, first_to_differ, intermediates, watching
from ssmrt.export.verification.running import open_session, run_file, runnable
from ssmrt.runtime.errors import SsmrtError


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


def first_wrong_module(
    module: nn.Module, call: Call, plan: Plan, device: str, tolerance: float
) -> str | None:
    """None if the second export fails where the first did not."""
    places: dict[Place, None] = {}  # in order, and once each though the trace may be retried
    try:
        model = build(_Exposed(module, lambda place: places.setdefault(place)), plan).model
        with tempfile.TemporaryDirectory() as folder:
            save(model, written := Path(folder) / "exposed.onnx")
            with runnable(model, written) as path, open_session(model, path, device) as session:
                actual = dict(zip(places, run_file(session, call), strict=False))
    except SsmrtError:
        return None
    return first_to_differ(module, actual, intermediates(module, call), tolerance)
