"""The portable body of `QuantizedEmbedding`: it gathers only the bytes of the rows asked for."""

import numpy as np

from ssmrt.custom_ops.core.quant_layout import SCALE_BYTES, TILE
from ssmrt.custom_ops.onnx.builder.control_flow import require
from ssmrt.custom_ops.onnx.builder.tensor import (
    FLOAT,
    INT64,
    KEEP,
    Tensor,
    arange,
    concat,
    constant,
)
from ssmrt.custom_ops.onnx.tiles import halves, integers, tile_sizes


def body(weight: Tensor, ids: Tensor, *, rows: int, width: int) -> list[Tensor]:
    _, blocks, bits = tile_sizes(weight)
    flat = ids.reshape(-1).to(INT64)
    flat = require(concat([flat < 0, flat >= rows]), flat, "ids must be rows of the matrix")
    band = (flat // TILE).unsqueeze(1, 2)
    row = flat.unsqueeze(1, 2) - band * TILE
    tiles = (band * blocks + arange(blocks).unsqueeze(1)) * weight.size(-1)

    # With a constant shape, onnxruntime would fold this view into a copy of the matrix.
    stored = weight.reshape(flat.sum(0, keep=True) * 0 - 1)
    scales = halves(stored.take(tiles + row * 2 + constant([0, 1], INT64)))
    in_tile = SCALE_BYTES + np.add.outer(4 * TILE * np.arange(bits), np.arange(4)).ravel()
    values = integers(stored.take(tiles + row * 4 + constant(in_tile, INT64)), bits)
    y = (values.to(FLOAT) * scales.unsqueeze(2)).reshape(KEEP, blocks * TILE)[..., :width]
    return [y.reshape(*(ids.measure(axis) for axis in range(ids.rank)), width)]
