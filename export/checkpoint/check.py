"""The proof that a written language model computes what PyTorch does."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ssmrt.export.checkpoint.expected import expected_logits
from ssmrt.export.checkpoint.pieces import Piece, run_pieces, widened_pieces
from ssmrt.export.checkpoint.sample import Sample
from ssmrt.export.errors import ExportError
from ssmrt.export.io.staging import data_path
from ssmrt.models import LanguageModel
from ssmrt.runtime import DeviceError
from ssmrt.runtime.types.tensors import Array

# Relative L2 error of the logits. Rounding leaves about 1e-6, and a wrong op 1e-2 or more; the room
# between them is for deep models, which amplify rounding.
_FP32_TOLERANCE = 5e-4
# A 16-bit run may be this far from fp32, or that many times as far as PyTorch's own 16-bit run.
_NARROW_TOLERANCE, _NARROW_FACTOR = 3e-2, 4
# Experts whose scores tie within rounding may be chosen either way. A fault fails every sample.
_SAMPLES_WITH_EXPERTS = 3

# Up to this size an fp16 file is also run as it is on the CPU, which widens all of it in memory.
_SMALL_FP16 = 512 << 20

# Device "cpu" compiles a whole model, while an application that registers our ops runs its nodes.
# Pieces always run as nodes.
_FOR_PIECES = ("cpu", "portable")
_FOR_WHOLE = ("cpu", "cpu:nodes", "portable")
_ON_A_GPU = ("cuda", "cuda:nodes")


@dataclass(frozen=True)
class Proof:
    """The worst error of the fp32 runs, and a line on each run."""

    error: float
    runs: tuple[str, ...]


@dataclass(frozen=True)
class Trial:
    sample: Sample
    logits: NDArray[np.float32]
    """PyTorch's, computed in fp32."""
    dtype: torch.dtype
    narrow_error: float
    """How far from them PyTorch is when it computes in `dtype`."""


def prepare_trials(model: LanguageModel) -> list[Trial]:
    """PyTorch's side of the check, after which the model is no longer needed."""
    _require_finite_weights(model)
    has_experts = any(block.experts for block in model.config.blocks)
    dtype = model.embedding.dtype
    trials = []
    for seed in range(_SAMPLES_WITH_EXPERTS if has_experts else 1):
        sample = Sample.for_checking(model, seed)
        own = expected_logits(model, sample, wide=False)
        logits = own if dtype == torch.float32 else expected_logits(model, sample, wide=True)
        trials.append(Trial(sample, logits, dtype, relative_error(own, logits)))
    return trials


def _require_finite_weights(model: LanguageModel) -> None:
    """The sample meets only some of the embedding's rows, and some of the experts."""
    for name, weight in model.named_parameters():
        if weight.numel() and not all(end.isfinite() for end in weight.aminmax()):
            raise ExportError(
                f"the weight {name} has values that are not finite; the checkpoint is damaged or "
                "its training diverged, so use another"
            )


def prove(path: Path, trials: Sequence[Trial]) -> Proof:
    """Run the file on the first trial that it passes. Raises ExportError if it passes none."""
    for trial in trials[:-1]:
        try:
            return _prove(path, trial)
        except _MismatchError:
            continue
    return _prove(path, trials[-1])


class _MismatchError(ExportError):
    pass


def _prove(path: Path, trial: Trial) -> Proof:
    whole = trial.dtype == torch.float32
    pieces = [Piece(path)] if whole else widened_pieces(path)
    on_cpu = _FOR_WHOLE if whole else _FOR_PIECES
    worst = max(
        _checked_error(logits, trial, _FP32_TOLERANCE, device)
        for device, logits in run_pieces(pieces, trial.sample, on_cpu).items()
    )
    runs = [f"{', '.join(on_cpu[:-1])} and {on_cpu[-1]}"]
    devices, tolerance, remark = [*_ON_A_GPU], _FP32_TOLERANCE, ""
    if not whole:
        runs[0] += ", block by block in fp32"
        tolerance = max(_NARROW_TOLERANCE, _NARROW_FACTOR * trial.narrow_error)
        remark = " in 16 bits"
    size = sum(file.stat().st_size for file in (path, data_path(path)) if file.exists())
    if trial.dtype == torch.float16 and size < _SMALL_FP16:
        devices += _FOR_WHOLE
    for device in devices:
        try:
            logits = run_pieces([Piece(path)], trial.sample, [device], wide=False)[device]
        except DeviceError:
            if device in _ON_A_GPU:  # there is no GPU that can take it
                continue
            raise
        runs.append(f"{_checked_error(logits, trial, tolerance, device):.1e} on {device}{remark}")
    return Proof(worst, tuple(runs))


def relative_error(actual: Array, expected: Array) -> float:
    wide = expected.astype(np.float64)
    return float(np.linalg.norm(actual - wide) / max(float(np.linalg.norm(wide)), 1e-30))


def _checked_error(logits: Array, trial: Trial, tolerance: float, device: str) -> float:
    error = relative_error(logits, trial.logits)
    if not error <= tolerance:
        way_round = ", or set CUDA_VISIBLE_DEVICES= to export for CPUs" * (device in _ON_A_GPU)
        raise _MismatchError(
            f"on {device}, the exported model's logits differ from PyTorch's by {error:.1e} where "
            f"{tolerance:.0e} is allowed, so nothing was written; please report this with the "
            f"checkpoint's config.json{way_round}"
        )
    return error
