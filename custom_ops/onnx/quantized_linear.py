"""The portable body of `QuantizedLinear`."""

from ssmrt.custom_ops.core.quant_layout import TILE
from ssmrt.custom_ops.onnx.activations import biased
from ssmrt.custom_ops.onnx.builder.tensor import FLOAT, Tensor, node
from ssmrt.custom_ops.onnx.tiles import tile_sizes, unpacked


def body(x: Tensor, weight: Tensor, bias: Tensor | None, *, features: int) -> list[Tensor]:
    bands, blocks, _ = tile_sizes(weight)
    rows = node("Flatten", x.to(FLOAT), axis=x.rank - 1, rank=2)
    if x.shape[-1] != blocks * TILE:
        rows = rows.pad(1, 0, blocks * TILE - x.size(-1))
    y = node("Gemm", rows, unpacked(weight).dequantized(), transB=1)
    y = biased(y if features == bands * TILE else y[..., :features], bias)
    return [y.reshape(*(x.measure(axis) for axis in range(x.rank - 1)), features).to(x.dtype)]
