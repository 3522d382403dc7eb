"""`QuantizedEmbedding`: rows of a quantised matrix, so that a tied head is stored once."""

import torch
from torch import Tensor

from ssmrt.custom_ops.core.op import Op
from ssmrt.custom_ops.core.quant_layout import TILE, unpack


def reference(
    weight: Tensor,  # the tiles of a matrix (rows, width)
    ids: Tensor,  # int32, of any shape, each from 0 to rows - 1
    *,
    rows: int = 0,
    width: int = 0,
) -> Tensor:
    """The rows `ids` of the matrix, in fp32."""
    flat = ids.flatten().to(weight.device, torch.int64)
    if ((flat < 0) | (flat >= rows)).any():
        raise ValueError(f"QuantizedEmbedding: an id is outside the {rows} rows")
    bands, band = (flat // TILE).unique(return_inverse=True)
    return unpack(weight[bands])[band * TILE + flat % TILE, :width].reshape(*ids.shape, width)


def _outputs(weight: Tensor, ids: Tensor, width: int, **_: object) -> list[Tensor]:
    return [weight.new_empty((*ids.shape, width), dtype=torch.float32)]


quantized_embedding = Op(
    "QuantizedEmbedding",
    "quantized_embedding",
    reference,
    outputs=_outputs,
    row_axes={},
    states={},
    sensitive_inputs=[],
)
