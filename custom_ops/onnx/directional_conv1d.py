"""The portable body of `DirectionalConv1d`: one convolution of the tokens in every order."""

from ssmrt.custom_ops.onnx import causal_conv1d
from ssmrt.custom_ops.onnx.builder.tensor import KEEP, Tensor
from ssmrt.custom_ops.onnx.directions import Directions


def body(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, orders: tuple[int, ...], activation: str
) -> list[Tensor]:
    directions = Directions(x, orders)
    channels = weight.size(0) // directions.count
    arranged = directions.joined(directions.arrange(x, channels), channels)
    y, _ = causal_conv1d.body(arranged, weight, bias, None, None, None, None, activation=activation)
    y = directions.restore(y, channels).reshape(*[KEEP] * (x.rank - 1), weight.size(0))
    return [y.to(x.dtype)]
