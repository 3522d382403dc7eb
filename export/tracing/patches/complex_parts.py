"""Complex arithmetic, on real and imaginary parts. An operand may also be real, or a number."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Number = Tensor | complex


def is_complex(z: object) -> bool:
    return z.is_complex() if isinstance(z, Tensor) else isinstance(z, complex)


def parts(z: Any) -> tuple[Any, Any]:
    return (z.real, z.imag) if is_complex(z) else (z, 0)


def joined(real: Any, imaginary: Any) -> Tensor:
    """One of the parts may be a number, or smaller than the other."""
    dtype = torch.promote_types(torch.result_type(real, imaginary), torch.float32)
    both = (torch.as_tensor(part, dtype=dtype) for part in (real, imaginary))
    return torch.complex(*torch.broadcast_tensors(*both))


def as_complex(z: Tensor) -> Tensor:
    return z if z.is_complex() else joined(z, 0)


def on_each_part(function: Callable[..., Any], z: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For a function that gives a new tensor, and only moves or adds entries."""
    return joined(*(function(part, *args, **kwargs) for part in parts(z)))


def multiplied_out(product: Callable[..., Tensor], *factors: Tensor) -> Tensor:
    """For a product that is linear in each factor. A term with n imaginary parts has i ** n."""
    terms = (enumerate(parts(z)[: 1 + is_complex(z)]) for z in factors)
    sums: list[Any] = [0, 0]
    for choice in itertools.product(*terms):
        power = sum(is_imaginary for is_imaginary, _ in choice)
        term = product(*(factor for _, factor in choice))
        sums[power % 2] = sums[power % 2] + term if power % 4 < 2 else sums[power % 2] - term
    return joined(*sums)


def add(z: Number, w: Number) -> Tensor:
    (a, b), (c, d) = parts(z), parts(w)
    return joined(a + c, b + d)


def subtract(z: Number, w: Number) -> Tensor:
    (a, b), (c, d) = parts(z), parts(w)
    return joined(a - c, b - d)


def multiply(z: Number, w: Number) -> Tensor:
    z, w = (z, w) if is_complex(z) else (w, z)
    (a, b), (c, d) = parts(z), parts(w)
    return joined(a * c - b * d, a * d + b * c) if is_complex(w) else joined(a * c, b * c)


def divide(z: Number, w: Number) -> Tensor:
    (a, b), (c, d) = parts(z), parts(w)
    if not is_complex(w):
        return joined(a / c, b / c)
    if not isinstance(w, Tensor):
        return multiply(z, 1 / w)
    radius = torch.hypot(c, d)  # its square could overflow
    return divide(multiply(z, joined(c / radius, -d / radius)), radius)


def conjugate(z: Tensor) -> Tensor:
    return joined(z.real, -z.imag)


def angle(z: Tensor) -> Tensor:
    """torch.onnx's own is wrong on the real axis."""
    return torch.atan2(z.imag, z.real)


def polar(radius: Tensor, phase: Tensor) -> Tensor:
    return joined(radius * phase.cos(), radius * phase.sin())


def exp(z: Tensor) -> Tensor:
    return polar(z.real.exp(), z.imag)


def expm1(z: Tensor) -> Tensor:
    a, b = parts(z)
    return joined(a.expm1() * b.cos() - 2 * (b / 2).sin().square(), a.exp() * b.sin())


def log(z: Tensor) -> Tensor:
    return joined(torch.hypot(z.real, z.imag).log(), angle(z))


def power(z: Number, exponent: Number) -> Tensor:
    z = as_complex(torch.as_tensor(z)) if not isinstance(z, complex) else _number(z)
    if is_complex(exponent):
        return exp(multiply(log(z), exponent))
    return polar(torch.hypot(z.real, z.imag) ** exponent, angle(z) * exponent)


def _number(z: complex) -> Tensor:
    return joined(torch.tensor(z.real), z.imag)


def sign(z: Tensor) -> Tensor:
    radius = torch.hypot(z.real, z.imag)
    return divide(z, torch.where(radius == 0, 1, radius))


def sin(z: Tensor) -> Tensor:
    a, b = parts(z)
    return joined(a.sin() * b.cosh(), a.cos() * b.sinh())


def cos(z: Tensor) -> Tensor:
    a, b = parts(z)
    return joined(a.cos() * b.cosh(), -a.sin() * b.sinh())


def tanh(z: Tensor) -> Tensor:
    """By the addition formula, in which nothing overflows."""
    a, b = z.real.tanh(), z.imag.tan()
    return divide(joined(a, b), joined(1, a * b))


def sigmoid(z: Tensor) -> Tensor:
    return multiply(add(tanh(multiply(z, 0.5)), 1), 0.5)


def product(
    multiply_all: Callable[..., Tensor],
    add_all: Callable[..., Tensor],
    z: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Radii multiply and angles add, as in `prod` and `cumprod`."""
    radius = multiply_all(torch.hypot(z.real, z.imag), *args, **kwargs)
    return polar(radius, add_all(angle(z), *args, **kwargs))
