"""Choosing the integers and scales of a matrix."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmrt.custom_ops.core.quant_layout import TILE, pack
from ssmrt.export.errors import ExportError

Quantization = Literal["int8", "int4"]

_BITS = {"int8": 8, "int4": 4}
_ELEMENTS_AT_ONCE = 1 << 22
# Where a block's largest weight may land among the 4-bit integers. Past -8 it is clipped.
_LANDINGS = (-8.0, -6.5, -7.0, -7.5, -8.5, -9.0, -9.5, 6.5, 7.0, 7.5)
_LAZY_COLUMNS = 128
# The weight of inputs in any direction, beside those that were seen.
_DAMPING = 0.1


class _Compensation(NamedTuple):
    order: Tensor  # the inputs, largest first: those are rounded while most others can still adapt
    spread: Tensor  # row i: what an error in input order[i] adds to each later one


def bits_of(quantize: str) -> int:
    if quantize not in _BITS:
        raise ExportError(f"quantize {quantize!r} is not supported; use {' or '.join(_BITS)}")
    return _BITS[quantize]


def round_matrix(matrix: Tensor, bits: int, moments: Tensor | None = None) -> Tensor:
    """The tiles for `matrix` (outputs, inputs), or for a stack of such matrices.

    `moments` (inputs, inputs) is the sum of x x^T over inputs x that the matrix really meets. With
    it, what is minimised is the error of the products, not of the weights: each column's rounding
    error is made up by the columns still to be rounded (GPTQ; Frantar et al., 2022).
    """
    *stack, outputs, inputs = matrix.shape
    rows = matrix.reshape(-1, inputs)
    importance, compensation = torch.ones(inputs + -inputs % TILE), None
    if moments is not None and moments.isfinite().all() and moments.trace() > 0:
        moments = F.pad(moments.double(), (0, -inputs % TILE) * 2)
        # A few inputs are often thousands of times the rest, so the median is the typical size. The
        # second term outweighs the rounding of the sums, and so keeps the matrix positive definite.
        moments.diagonal().add_(_DAMPING * moments.diagonal().median() + 1e-6 * moments.trace())
        importance, compensation = moments.diagonal().float(), _compensation(moments)

    bands = []
    for part in rows.split(max(_ELEMENTS_AT_ONCE // inputs // TILE, 1) * TILE):
        weights = F.pad(part.float(), (0, -inputs % TILE, 0, -len(part) % TILE))
        scales = _choose_scales(weights, bits, importance)
        if not scales.isfinite().all():
            raise ExportError("a weight is too large to quantise; export without quantisation")
        steps = scales.repeat_interleave(TILE, 1)
        if compensation is None:
            integers = _nearest(weights, steps, bits)
        else:
            integers = _compensated(weights, steps, bits, compensation)
        bands.append(pack(integers, scales, bits))
    tiles = torch.cat(bands)
    return tiles.unflatten(0, (*stack, outputs // TILE)) if stack else tiles


def _nearest(weights: Tensor, steps: Tensor, bits: int) -> Tensor:
    ratios: Tensor = (weights / steps).nan_to_num_(0, 0, 0)  # a block of zeros has a step of zero
    half: int = 1 << (bits - 1)
    return torch.clamp_(ratios.round_(), -half, half - 1)


def _choose_scales(weights: Tensor, bits: int, importance: Tensor) -> Tensor:
    """For each row and block, the fp16 scale (as fp32) with the least weighted squared error."""
    blocks, importance = weights.unflatten(1, (-1, TILE)), importance.view(-1, TILE)
    largest: Tensor = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
    if bits == 8:
        return (largest.abs() / 127).half().float().squeeze(-1)
    best, best_gain = torch.zeros_like(largest), torch.zeros_like(largest)
    for landing in _LANDINGS:
        integers = _nearest(blocks, largest / landing, bits)
        weighted = integers * importance
        match, size = (weighted * blocks).sum(-1, True), (weighted * integers).sum(-1, True)
        gain = match.square() / size  # by how much the best scale for these integers cuts the error
        better = gain > best_gain
        best, best_gain = (
            torch.where(better, match / size, best),
            torch.where(better, gain, best_gain),
        )
    return best.half().float().squeeze(-1)


def _compensation(moments: Tensor) -> _Compensation:
    order = moments.diagonal().argsort(descending=True, stable=True)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(moments[order][:, order]))
    factor = torch.linalg.cholesky(inverse, upper=True)
    return _Compensation(order, (factor / factor.diagonal()[:, None]).float())


def _compensated(weights: Tensor, steps: Tensor, bits: int, compensation: _Compensation) -> Tensor:
    order, spread = compensation
    columns, steps = weights.T[order].contiguous(), steps.T[order].contiguous()
    integers, errors = torch.empty_like(columns), torch.empty_like(columns)
    for start in range(0, len(columns), _LAZY_COLUMNS):
        batch = slice(start, start + _LAZY_COLUMNS)
        columns[batch].addmm_(spread[:start, batch].T, errors[:start])
        for i in range(*batch.indices(len(columns))):
            column = columns[i].addmv_(errors[start:i].T, spread[start:i, i])
            integers[i] = _nearest(column, steps[i], bits)
            torch.sub(integers[i] * steps[i], column, out=errors[i])
    return integers[order.argsort()].T
