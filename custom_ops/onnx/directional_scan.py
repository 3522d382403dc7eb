"""The portable body of `DirectionalScan`: one grouped scan of the tokens in every order."""

from ssmrt.custom_ops.onnx import selective_scan
from ssmrt.custom_ops.onnx.activations import gated
from ssmrt.custom_ops.onnx.builder.tensor import Tensor
from ssmrt.custom_ops.onnx.directions import Directions


def body(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_weight: Tensor | None,
    *,
    orders: tuple[int, ...],
    dt_softplus: bool,
) -> list[Tensor]:
    directions = Directions(x, orders)
    channels, d_state = A.size(0) // directions.count, A.size(1)
    if dt_weight is None:
        steps = directions.arrange(dt, channels)
    else:
        rank = dt_weight.size(1)
        weights = dt_weight.reshape(directions.count, channels, rank).swap()
        steps = (directions.arrange(dt, rank).swap(1, 2) @ weights).swap(1, 2)
    y, _ = selective_scan.body(
        directions.joined(directions.arrange(x, channels), channels),
        directions.joined(steps, channels),
        A,
        directions.arrange(B, d_state),
        directions.arrange(C, d_state),
        D,
        z=None,
        dt_bias=dt_bias,
        state=None,
        offsets=None,
        slots=None,
        past_lengths=None,
        dt_softplus=dt_softplus,
        reverse=False,
    )
    return [gated(directions.restore(y, channels).sum(-2), z).to(x.dtype)]
