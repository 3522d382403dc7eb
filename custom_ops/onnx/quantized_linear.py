"""The portable bodies of `QuantizedLinear`."""

from ssmrt.custom_ops.core.quant_layout import TILE
from ssmrt.custom_ops.onnx.activations import biased
from ssmrt.custom_ops.onnx.builder.tensor import FLOAT, Projection, Tensor, concat, node, projection
from ssmrt.custom_ops.onnx.nbits import repacked
from ssmrt.custom_ops.onnx.tiles import tile_sizes, unpacked

# A runtime holds a second copy of a matrix while it packs it, and a GPU limits a buffer's size.
_WEIGHTS_IN_A_PART = 1 << 23


def body(x: Tensor, weight: Tensor, bias: Tensor | None, *, features: int) -> list[Tensor]:
    bands, blocks, _ = tile_sizes(weight)
    most = max(_WEIGHTS_IN_A_PART // (blocks * TILE**2), 1)
    matrix = repacked(weight, [min(most, bands - first) for first in range(0, bands, most)])

    def project(rows: Tensor) -> Tensor:
        return concat([part(matrix.arranged(rows)) for part in matrix.parts], 1)

    return _linear(project, x, weight, bias, features)


def standard_body(x: Tensor, weight: Tensor, bias: Tensor | None, *, features: int) -> list[Tensor]:
    return _linear(projection(unpacked(weight).dequantized()), x, weight, bias, features)


def _linear(
    project: Projection, x: Tensor, weight: Tensor, bias: Tensor | None, features: int
) -> list[Tensor]:
    bands, blocks, _ = tile_sizes(weight)
    rows = x.to(FLOAT)
    if x.rank != 2:
        rows = node("Flatten", rows, axis=x.rank - 1, rank=2)
    if x.shape[-1] != blocks * TILE:
        rows = rows.pad(1, 0, blocks * TILE - x.size(-1))
    y = project(rows)
    y = biased(y if features == bands * TILE else y[..., :features], bias)
    if x.rank != 2:
        y = y.reshape(*(x.measure(axis) for axis in range(x.rank - 1)), features)
    return [y.to(x.dtype)]
