"""The proof that a written language model computes what PyTorch does."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ssmrt.export.checkpoint.expected import expected_logits
from ssmrt.export.checkpoint.sample import Sample
from ssmrt.export.checkpoint.subgraphs import Subgraph, fp32_subgraphs, run_subgraphs
from ssmrt.export.errors import ExportError
from ssmrt.export.io.staging import data_path
from ssmrt.models import LanguageModel
from ssmrt.runtime import DeviceError
from ssmrt.runtime.types.tensors import Array

# Relative L2 error of the logits. Rounding leaves about 1e-6, and a wrong op 1e-2 or more; the room
# between them is for deep models, which amplify rounding.
_FP32_TOLERANCE = 5e-4
# A 16-bit run may be this far from fp32, or that many times as far as PyTorch's own 16-bit run.
_16_BIT_TOLERANCE, _16_BIT_FACTOR = 3e-2, 4
# Where experts' scores tie within rounding, either may be chosen and a correct file can fail one
# sample. A faulty file fails all of them.
_SAMPLES_WITH_EXPERTS = 3

# Up to this size an fp16 file is also run as it is on the CPU, which upcasts all of it in memory.
_SMALL_FP16 = 512 << 20

# Device "cpu" compiles a whole model, while an application that registers our ops runs it node by
# node, so both are checked. A subgraph always runs node by node.
_FOR_SUBGRAPHS = ("cpu", "portable")
_FOR_WHOLE = ("cpu", "cpu:nodes", "portable")
_ON_A_GPU = ("cuda", "cuda:nodes")


@dataclass(frozen=True)
class Proof:
    """The worst error of the fp32 runs, and a line on each run."""

    error: float
    runs: tuple[str, ...]


@dataclass(frozen=True)
class Reference:
    """A sample and what PyTorch computes for it."""

    sample: Sample
    logits: NDArray[np.float32]
    """PyTorch's, computed in fp32."""
    dtype: torch.dtype
    own_error: float
    """The relative error of PyTorch itself when it computes in `dtype`."""


def pytorch_references(model: LanguageModel) -> list[Reference]:
    """PyTorch's side of the check, after which the model is no longer needed."""
    _require_finite_weights(model)
    has_experts = any(block.experts for block in model.config.blocks)
    dtype = model.embedding.dtype
    references = []
    for seed in range(_SAMPLES_WITH_EXPERTS if has_experts else 1):
        sample = Sample.for_checking(model, seed)
        own = expected_logits(model, sample, fp32=False)
        logits = own if dtype == torch.float32 else expected_logits(model, sample, fp32=True)
        references.append(Reference(sample, logits, dtype, relative_error(own, logits)))
    return references


def _require_finite_weights(model: LanguageModel) -> None:
    """The sample alone would miss most rows of the embedding, and some experts."""
    for name, weight in model.named_parameters():
        if weight.numel() and not all(end.isfinite() for end in weight.aminmax()):
            raise ExportError(
                f"the weight {name} has values that are not finite; the checkpoint is damaged or "
                "its training diverged, so use another"
            )


def prove(path: Path, references: Sequence[Reference]) -> Proof:
    """Runs the file on each reference until it matches one. Raises ExportError if none matches."""
    for reference in references[:-1]:
        try:
            return _prove(path, reference)
        except _MismatchError:
            continue
    return _prove(path, references[-1])


class _MismatchError(ExportError):
    pass


def _prove(path: Path, reference: Reference) -> Proof:
    whole = reference.dtype == torch.float32
    subgraphs = [Subgraph(path)] if whole else fp32_subgraphs(path)
    on_cpu = _FOR_WHOLE if whole else _FOR_SUBGRAPHS
    worst = max(
        _checked_error(logits, reference, _FP32_TOLERANCE, device)
        for device, logits in run_subgraphs(subgraphs, reference.sample, on_cpu).items()
    )
    runs = [f"{', '.join(on_cpu[:-1])} and {on_cpu[-1]}"]
    devices, tolerance, remark = [*_ON_A_GPU], _FP32_TOLERANCE, ""
    if not whole:
        runs[0] += ", block by block in fp32"
        tolerance = max(_16_BIT_TOLERANCE, _16_BIT_FACTOR * reference.own_error)
        remark = " in 16 bits"
    size = sum(file.stat().st_size for file in (path, data_path(path)) if file.exists())
    if reference.dtype == torch.float16 and size < _SMALL_FP16:
        devices += _FOR_WHOLE
    for device in devices:
        try:
            logits = run_subgraphs([Subgraph(path)], reference.sample, [device], fp32=False)[device]
        except DeviceError:
            if device in _ON_A_GPU:  # there is no GPU that can take it
                continue
            raise
        runs.append(
            f"{_checked_error(logits, reference, tolerance, device):.1e} on {device}{remark}"
        )
    return Proof(worst, tuple(runs))


def relative_error(actual: Array, expected: Array) -> float:
    wide = expected.astype(np.float64)
    return float(np.linalg.norm(actual - wide) / max(float(np.linalg.norm(wide)), 1e-30))


def _checked_error(logits: Array, reference: Reference, tolerance: float, device: str) -> float:
    error = relative_error(logits, reference.logits)
    if not error <= tolerance:
        way_round = ", or set CUDA_VISIBLE_DEVICES= to export for CPUs" * (device in _ON_A_GPU)
        raise _MismatchError(
            f"on {device}, the exported model's logits differ from PyTorch's by {error:.1e} where "
            f"{tolerance:.0e} is allowed, so nothing was written; please report this with the "
            f"checkpoint's config.json{way_round}"
        )
    return error
