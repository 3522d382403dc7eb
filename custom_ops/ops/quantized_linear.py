"""`QuantizedLinear`: a linear layer on 8-bit or 4-bit weights."""

import torch.nn.functional as F
from torch import Tensor

from ssmrt.custom_ops.core.op import Op, widen
from ssmrt.custom_ops.core.quant_layout import unpack


def reference(
    x: Tensor,  # (..., inputs)
    weight: Tensor,  # the tiles of a matrix (features, inputs)
    bias: Tensor | None = None,  # (features)
    *,
    features: int = 0,
) -> Tensor:
    """`x @ weight.T + bias`, with `features` outputs.

    A kernel may first round each run of 32 inputs to 8-bit integers with their own scale, which
    moves the result by about 0.5%.
    """
    matrix = widen(unpack(weight)[:features, : x.shape[-1]], x)
    return F.linear(widen(x, x), matrix, None if bias is None else widen(bias, x)).to(x.dtype)


def _outputs(x: Tensor, features: int, **_: object) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], features))]


quantized_linear = Op(
    "QuantizedLinear",
    "quantized_linear",
    reference,
    outputs=_outputs,
    row_axes={"x": 1},
    states={},
    sensitive_inputs=[],
)
