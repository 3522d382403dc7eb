"""How far apart two sets of outputs are."""

import math
from collections.abc import Sequence
from itertools import repeat

import numpy as np
import torch

from ssmrt.runtime.types.tensors import Array

_TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 1e-2}


def tolerance_for(dtype: torch.dtype) -> float:
    return _TOLERANCES.get(dtype, 1e-4)


def can_be_checked(expected: Sequence[Array]) -> bool:
    """Whether agreeing with PyTorch on `expected` says something about every output."""
    real = [output for output in expected if output.dtype.kind == "f" and output.size]
    return all(np.isfinite(output).any() and not np.isnan(output).any() for output in real)


def norm(output: Array) -> float:
    return float(np.linalg.norm(output[np.isfinite(output)].astype(np.float64)))


def distance(actual: Array, expected: Array, least_norm: float = 0) -> float:
    """Relative L2 for real numbers, and the share that differs for integers.

    Where PyTorch gives NaN there is nothing to compare with; see `can_be_checked`. Nor does it
    count how far a NaN spreads, since scans compute their tokens in chunks.
    """
    if actual.shape != expected.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return float(np.mean(actual != expected)) if expected.size else 0.0
    counted = ~np.isnan(actual) if np.isnan(expected).any() else True
    infinite, finite = np.isinf(expected) & counted, np.isfinite(expected) & counted
    got, wanted = actual[finite].astype(np.float64), expected[finite].astype(np.float64)
    if not np.isfinite(got).all() or (actual[infinite] != expected[infinite]).any():
        return math.inf
    return float(np.linalg.norm(got - wanted) / (max(norm(wanted), least_norm) or 1))


def largest_distance(
    actual: Sequence[Array], expected: Sequence[Array], least_norms: Sequence[float] = ()
) -> float:
    if len(actual) != len(expected):
        return math.inf
    return max(map(distance, actual, expected, least_norms or repeat(0)), default=0.0)
