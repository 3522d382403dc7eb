"""`DirectionalConv1d`: causal convolutions of the same tokens in several orders."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ssmrt.custom_ops.core.op import Op
from ssmrt.custom_ops.core.orders import tokens_in_order
from ssmrt.custom_ops.ops import causal_conv1d


def reference(
    x: Tensor,  # (batch, *grid, channels)
    weight: Tensor,  # (directions * channels, width); the last tap meets the current token
    bias: Tensor | None = None,  # (directions * channels)
    *,
    orders: Sequence[int] = (0,),
    activation: str = "none",  # or "silu"
) -> Tensor:
    """A depthwise causal convolution for each of `orders`: (batch, *grid, directions * channels).

    The grid is (length) or (rows, columns). The input and the result keep their tokens in place;
    `core/orders.py` says how each direction walks through them.
    """
    count = len(orders)

    def convolve(direction: int) -> Tensor:
        tokens = tokens_in_order(x, orders[direction])
        y, _ = causal_conv1d.reference(
            x.flatten(1, -2)[:, tokens],
            weight.chunk(count)[direction],
            None if bias is None else bias.chunk(count)[direction],
            activation=activation,
        )
        return torch.index_select(y, 1, tokens.argsort())

    return torch.unflatten(torch.cat([convolve(i) for i in range(count)], -1), 1, x.shape[1:-1])


def _outputs(x: Tensor, weight: Tensor, **_: object) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], weight.shape[0]))]


directional_conv1d = Op(
    "DirectionalConv1d",
    "directional_conv1d",
    reference,
    outputs=_outputs,
    row_axes={"x": 1},
    states={},
    sensitive_inputs=[],
)
