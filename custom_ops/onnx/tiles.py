"""Quantised tiles, decoded with standard ops.

Rearranging the bytes depends on constants alone, so a runtime does it once. It does not fold
DequantizeLinear, so the bodies that keep to standard ops hold one matrix at a time in fp32.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ssmrt.custom_ops.core.quant_layout import SCALE_BYTES, TILE
from ssmrt.custom_ops.onnx.builder.tensor import (
    FLOAT,
    INT64,
    Tensor,
    concat,
    constant,
    elementwise,
    node,
)


def tile_sizes(tiles: Tensor) -> tuple[int, int, int]:
    """The tiles along a matrix's outputs and along its inputs, and the bits of an integer."""
    bands, blocks, size = (tiles.fixed_size(axis) for axis in (-3, -2, -1))
    return bands, blocks, (size - SCALE_BYTES) * 8 // TILE**2


@dataclass(frozen=True)
class Unpacked:
    """A matrix, or a stack of them, as runs of 32 integers in the order of its rows."""

    values: Tensor  # int8 ([matrices,] runs, 32)
    scales: Tensor  # ([matrices,] runs)
    shape: tuple[int, int]

    def dequantized(self, index: Tensor | None = None) -> Tensor:
        """The padded matrix in fp32; of a stack, the one at `index`."""
        parts = [u if index is None else u.take(index) for u in (self.values, self.scales)]
        return node("DequantizeLinear", *parts, axis=0, dtype=FLOAT).reshape(*self.shape)


def unpacked(tiles: Tensor) -> Unpacked:
    bands, blocks, bits = tile_sizes(tiles)
    runs = (-1,) if tiles.rank == 3 else (-1, bands * TILE * blocks)
    values = integers(row_bytes(tiles).reshape(*runs, 4 * bits), bits)
    return Unpacked(values, row_scales(tiles).reshape(*runs), (bands * TILE, blocks * TILE))


def row_bytes(tiles: Tensor) -> Tensor:
    """The stored integers in the order of the rows, as (bands, 32, groups, 4)."""
    _, blocks, bits = tile_sizes(tiles)
    return tiles[..., SCALE_BYTES:].reshape(-1, blocks * bits, TILE, 4).swap(1, 2)


def row_scales(tiles: Tensor) -> Tensor:
    """(bands, 32, blocks)."""
    _, blocks, _ = tile_sizes(tiles)
    return halves(tiles[..., :SCALE_BYTES].reshape(-1, blocks, TILE, 2).swap(1, 2))


def integers(stored: Tensor, bits: int) -> Tensor:
    """The 32 int8 of a tile's row, from its bytes on the last axis."""
    if bits == 8:
        return stored.to(ir.DataType.INT8)
    # No step rounds or overflows, which runtimes do in different ways.
    low = elementwise("Mod", stored, 16)
    return concat([low, (stored - low) // 16], -1).to(ir.DataType.INT8) - 8


def halves(pairs: Tensor) -> Tensor:
    """Finite little-endian fp16 numbers in fp32, from the two bytes on the last axis."""
    low, high = (pairs.take(constant(byte, INT64), -1) for byte in (0, 1))
    # A number is linear in its low byte, from a start and with a step that its high byte sets.
    patterns = (256 * np.arange(256) + np.array([[0], [1]])).astype(np.uint16)
    starts, seconds = np.nan_to_num(patterns.view(np.float16), posinf=0, neginf=0).astype(float)
    index = high.to(ir.DataType.INT32)
    return constant(starts).take(index) + constant(seconds - starts).take(index) * low.to(FLOAT)
