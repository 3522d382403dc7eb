"""`DirectionalScan`: Mamba-1 scans of the same tokens in several orders, as in Vim and VMamba."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ssmrt.custom_ops.core.op import Op, widen
from ssmrt.custom_ops.core.orders import tokens_in_order
from ssmrt.custom_ops.ops import selective_scan


def reference(
    x: Tensor,  # (batch, *grid, channels), or (batch, *grid, directions * channels)
    dt: Tensor,  # (batch, *grid, directions * channels), or directions * rank with dt_weight
    A: Tensor,  # (directions * channels, d_state)
    B: Tensor,  # (batch, *grid, directions * d_state)
    C: Tensor,  # like B
    D: Tensor | None = None,  # (directions * channels)
    z: Tensor | None = None,  # (batch, *grid, channels)
    dt_bias: Tensor | None = None,  # (directions * channels)
    dt_weight: Tensor | None = None,  # (directions * channels, rank)
    *,
    orders: Sequence[int] = (0,),
    dt_softplus: bool = True,
) -> Tensor:
    """The sum of a Mamba-1 scan for each of `orders`: (batch, *grid, channels).

    The grid is (length) or (rows, columns). Every input and the result keep their tokens in place;
    `core/orders.py` says how each direction walks through them.
    """
    count = len(orders)

    def scan(direction: int) -> Tensor:
        tokens = tokens_in_order(x, orders[direction])

        def met(u: Tensor, parts: int = count) -> Tensor:
            return widen(u, x).chunk(parts, -1)[direction % parts].flatten(1, -2)[:, tokens]

        def own(weight: Tensor | None) -> Tensor | None:
            return None if weight is None else weight.chunk(count)[direction]

        rates, projection = A.chunk(count)[direction], own(dt_weight)
        y, _ = selective_scan.reference(
            met(x, x.shape[-1] // len(rates)),
            met(dt) if projection is None else met(dt) @ projection.T,
            rates,
            met(B)[:, :, None],
            met(C)[:, :, None],
            own(D),
            None if z is None else met(z, 1),
            own(dt_bias),
            dt_softplus=dt_softplus,
        )
        return torch.index_select(y, 1, tokens.argsort())

    total = torch.stack([scan(i) for i in range(count)]).sum(0)
    return torch.unflatten(total, 1, x.shape[1:-1])


def _outputs(x: Tensor, A: Tensor, orders: Sequence[int], **_: object) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], A.shape[0] // max(len(orders), 1)))]


directional_scan = Op(
    "DirectionalScan",
    "directional_scan",
    reference,
    outputs=_outputs,
    row_axes={"x": 1, "dt": 1, "B": 1, "C": 1, "z": 1},
    states={},
    sensitive_inputs=["dt"],
)
