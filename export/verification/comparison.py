"""How far apart two sets of outputs are."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ssmrt.runtime.types.tensors import Array

_TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 1e-2}


def tolerance_for(dtype: torch.dtype) -> float:
    return _TOLERANCES.get(dtype, 1e-4)


def to_array(tensor: Tensor) -> Array:
    """As the file takes or gives it on a CPU: bf16 widened, and complex numbers as pairs."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True).copy()


def distance(actual: Array, expected: Array) -> float:
    """Relative L2 for real numbers, and the share that differs for integers.

    Where PyTorch gives NaN, as for a query that may see no key, anything is accepted.
    """
    if actual.shape != expected.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return float(np.mean(actual != expected)) if expected.size else 0.0
    infinite, finite = np.isinf(expected), np.isfinite(expected)
    got, wanted = actual[finite].astype(np.float64), expected[finite].astype(np.float64)
    if not np.isfinite(got).all() or (actual[infinite] != expected[infinite]).any():
        return math.inf
    return float(np.linalg.norm(got - wanted) / (np.linalg.norm(wanted) or 1))


def largest_distance(actual: Sequence[Array], expected: Sequence[Array]) -> float:
    if len(actual) != len(expected):
        return math.inf
    return max(map(distance, actual, expected), default=0.0)
