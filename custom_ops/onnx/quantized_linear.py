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

    rows = x if x.rank == 2 else _flattened(x)
    y = _linear(project, rows.to(FLOAT), x.shape[-1], weight, bias, features)
    return [(y if x.rank == 2 else _unflattened(y, x, features)).to(x.dtype)]


def standard_body(x: Tensor, weight: Tensor, bias: Tensor | None, *, features: int) -> list[Tensor]:
    # This reshapes even a matrix. Without those nodes, onnxruntime dequantises many layers ahead.
    rows, matrix = _flattened(x).to(FLOAT), unpacked(weight).dequantized()
    y = _linear(projection(matrix), rows, x.shape[-1], weight, bias, features)
    return [_unflattened(y, x, features).to(x.dtype)]


def _linear(
    project: Projection,
    rows: Tensor,
    inputs: int | None,
    weight: Tensor,
    bias: Tensor | None,
    features: int,
) -> Tensor:
    bands, blocks, _ = tile_sizes(weight)
    if inputs != blocks * TILE:
        rows = rows.pad(1, 0, blocks * TILE - (inputs or rows.measure(1)))
    y = project(rows)
    return biased(y if features == bands * TILE else y[..., :features], bias)


def _flattened(x: Tensor) -> Tensor:
    return node("Flatten", x, axis=x.rank - 1, rank=2)


def _unflattened(y: Tensor, x: Tensor, features: int) -> Tensor:
    return y.reshape(*(x.measure(axis) for axis in range(x.rank - 1)), features)
