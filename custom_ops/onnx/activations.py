"""Elementwise functions."""

import math
from collections.abc import Callable

from ssmrt.custom_ops.onnx.builder.tensor import FLOAT, Tensor, constant, maximum, node

# e^-46 is 1e-20: nothing beside any other term, yet far from the denormals that stall a CPU.
_LOWEST_EXPONENT = -46.0


def decay_of(exponent: Tensor) -> Tensor:
    return node("Exp", maximum(exponent, _LOWEST_EXPONENT))


def sigmoid(x: Tensor) -> Tensor:
    return node("Sigmoid", x)


def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x)


def softplus(x: Tensor) -> Tensor:
    return node("Softplus", x)


def clip(x: Tensor, low: float, high: float) -> Tensor:
    return node("Clip", x, constant(low), constant(high))


def gated(y: Tensor, gate: Tensor | None) -> Tensor:
    return y if gate is None else y * silu(gate.to(FLOAT))


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias.to(FLOAT)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": lambda x: node("Relu", x),
    "relu2": lambda x: node("Relu", x) * node("Relu", x),
    "relu6": lambda x: clip(x, 0, 6),
    "silu": silu,
    "gelu": lambda x: x * (node("Erf", x / math.sqrt(2)) + 1) * 0.5,
    "hardswish": lambda x: node("HardSwish", x),
}
