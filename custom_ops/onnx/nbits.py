"""Quantised tiles as operands of onnxruntime's `MatMulNBits`, which keeps them quantised.

Repacking the bytes depends on constants alone, so onnxruntime does it as it loads. It keeps every
intermediate result until it has finished, which takes several times the weights' size. A loader can
spare it that: the results have fixed names, and docs/ops.md gives their layout.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from ssmrt.custom_ops.core.quant_layout import TILE
from ssmrt.custom_ops.onnx.builder.tensor import (
    Projection,
    Tensor,
    elementwise,
    node,
    split,
    vector,
)
from ssmrt.custom_ops.onnx.tiles import row_bytes, row_scales, tile_sizes

CONTRIB_DOMAIN = "com.microsoft"

# Round each run of 32 inputs to 8 bits, as our kernels do. onnxruntime has no other fast kernel for
# 8-bit weights on a CPU.
_INT8_INPUTS = 4


@dataclass(frozen=True)
class Repacked:
    parts: Sequence[Projection]  # each takes `arranged` rows in fp32
    inputs: int
    bits: int

    def arranged(self, rows: Tensor) -> Tensor:
        """A 4-bit byte holds inputs j and j + 16, where MatMulNBits expects 2j and 2j + 1."""
        if self.bits == 8:
            return rows
        return rows.reshape(-1, 2, TILE // 2).swap().reshape(-1, self.inputs)


def repacked(tiles: Tensor, sizes: Sequence[int]) -> Repacked:
    """The function's input `tiles`, a matrix or a stack, cut into parts of `sizes` bands each."""
    _, blocks, bits = tile_sizes(tiles)
    integers = row_bytes(tiles).reshape(-1, blocks, 4 * bits)
    if bits == 8:
        integers = elementwise("BitwiseXor", integers, 128)  # from two's complement to an offset
    scales = row_scales(tiles).reshape(-1, blocks)

    def part(integers: Tensor, scales: Tensor, first: int, stop: int) -> Projection:
        integers.value.name = f"{tiles.value.name}.repacked_v1.integers.{first}.{stop}"
        scales.value.name = f"{tiles.value.name}.repacked_v1.scales.{first}.{stop}"
        return lambda rows: node(
            f"{CONTRIB_DOMAIN}::MatMulNBits",
            rows,
            integers,
            scales,
            N=(stop - first) * TILE,
            K=blocks * TILE,
            bits=bits,
            block_size=TILE,
            accuracy_level=_INT8_INPUTS,
        )

    outputs, edges = vector([size * TILE for size in sizes]), list(accumulate(sizes, initial=0))
    operands = (split(whole, outputs, len(sizes)) for whole in (integers, scales))
    return Repacked(list(map(part, *operands, edges, edges[1:])), blocks * TILE, bits)
