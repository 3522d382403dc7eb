"""Functions of complex tensors, on their real and imaginary parts.

torch.onnx translates few of them, and takes no translation of ours for a complex input. These are
the ones that diagonal state-space layers and spectral filters need.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmrt.export.tracing.patches.interception import Interceptors

Function = Callable[..., Any]
Number = Tensor | complex


def _is_complex(z: object) -> bool:
    return z.is_complex() if isinstance(z, Tensor) else isinstance(z, complex)


def _parts(z: Any) -> tuple[Any, Any]:
    return (z.real, z.imag) if _is_complex(z) else (z, 0)


def _joined(real: Any, imaginary: Any) -> Tensor:
    """One of the parts may be a number, or smaller than the other."""
    dtype = torch.promote_types(torch.result_type(real, imaginary), torch.float32)
    parts = (torch.as_tensor(part, dtype=dtype) for part in (real, imaginary))
    return torch.complex(*torch.broadcast_tensors(*parts))


def _add(z: Number, w: Number, sign: int = 1) -> Tensor:
    (a, b), (c, d) = _parts(z), _parts(w)
    return _joined(a + sign * c, b + sign * d)


def _mul(z: Number, w: Number) -> Tensor:
    z, w = (z, w) if _is_complex(z) else (w, z)
    (a, b), (c, d) = _parts(z), _parts(w)
    return _joined(a * c - b * d, a * d + b * c) if _is_complex(w) else _joined(a * c, b * c)


def _div(z: Number, w: Number) -> Tensor:
    (a, b), (c, d) = _parts(z), _parts(w)
    if not _is_complex(w):
        return _joined(a / c, b / c)
    if not isinstance(w, Tensor):
        return _mul(z, 1 / w)
    radius = torch.hypot(c, d)  # its square could overflow
    return _div(_mul(z, _joined(c / radius, -d / radius)), radius)


def _angle(z: Tensor) -> Tensor:
    """torch.onnx's own is wrong on the real axis."""
    return torch.atan2(z.imag, z.real)


def _exp(z: Tensor) -> Tensor:
    radius = z.real.exp()
    return _joined(radius * z.imag.cos(), radius * z.imag.sin())


def _log(z: Tensor) -> Tensor:
    return _joined(torch.hypot(z.real, z.imag).log(), _angle(z))


def _pow(z: Tensor, exponent: Number) -> Tensor | None:
    if _is_complex(exponent):
        return None
    radius, angle = torch.hypot(z.real, z.imag) ** exponent, _angle(z) * exponent
    return _joined(radius * angle.cos(), radius * angle.sin())


def _conj(z: Tensor) -> Tensor:
    return _joined(z.real, -z.imag)


def _einsum(equation: str, *operands: Any) -> Tensor:
    """Multiply out: a term with n imaginary parts has the factor i ** n."""
    parts: list[Any] = [0, 0]
    for choice in itertools.product(*(enumerate(_parts(z)) for z in operands)):
        power = sum(is_imaginary for is_imaginary, _ in choice)
        term = torch.einsum(equation, *(factor for _, factor in choice))
        parts[power % 2] = parts[power % 2] + (term if power % 4 < 2 else -term)
    return _joined(*parts)


def _pad(z: Tensor, pad: Any, mode: str = "constant", value: float | None = None) -> Tensor:
    return _joined(F.pad(z.real, pad, mode, value), F.pad(z.imag, pad, mode))


def _assign(z: Tensor, index: Any, value: Number) -> Tensor:
    pairs = torch.view_as_real(z)
    for position, part in enumerate(_parts(value)):
        pairs[..., position][index] = part
    return z


def _view(function: Function) -> Function:
    """For a function that takes a view: the same view of the pairs, so that writes reach `z`."""

    def apply(z: Tensor, *args: Any, **kwargs: Any) -> Any:
        pairs = torch.view_as_real(z)
        return torch.view_as_complex(function(pairs, *args, **kwargs))

    return apply


def _index(pairs: Tensor, index: Any) -> Tensor:
    return pairs[(*(index if isinstance(index, tuple) else (index,)), slice(None))]


def _unsqueeze(pairs: Tensor, dim: int) -> Tensor:
    return pairs.unsqueeze(dim % pairs.dim())


def _expand(pairs: Tensor, *sizes: Any) -> Tensor:
    return pairs.expand(*(sizes[0] if isinstance(sizes[0], Sequence) else sizes), 2)


def _pieces(function: Function) -> Function:
    def apply(z: Tensor, count: Any, dim: int = 0) -> tuple[Tensor, ...]:
        pieces = function(torch.view_as_real(z), count, dim % z.dim())
        return tuple(map(torch.view_as_complex, pieces))

    return apply


def _zeros(function: Function) -> Function:
    def intercept(*args: Any, **kwargs: Any) -> Tensor | None:
        like = args[0] if args and isinstance(args[0], Tensor) else None
        dtype = kwargs.get("dtype") or (None if like is None else like.dtype)
        if not isinstance(dtype, torch.dtype) or not dtype.is_complex:
            return None
        given = args if like is None else (_parts(like)[0], *args[1:])
        zeros = function(*given, **{**kwargs, "dtype": dtype.to_real()})
        return _joined(zeros, zeros)

    return intercept


def _on_each_part(function: Function) -> Function:
    """For a function that gives a new tensor, and only moves or adds entries."""

    def apply(z: Tensor, *args: Any, **kwargs: Any) -> Any:
        return _joined(*(function(part, *args, **kwargs) for part in _parts(z)))

    return apply


def _if_complex(function: Function, among: int) -> Function:
    """It applies if one of the first `among` arguments is complex."""

    def intercept(*args: Any, **kwargs: Any) -> Any:
        has_option = kwargs.keys() & {"alpha", "dtype", "exponent", "other", "out", "rounding_mode"}
        is_ours = any(map(_is_complex, args[:among])) and not has_option
        return function(*args, **kwargs) if is_ours else None

    return intercept


def _named(*names: str) -> list[Function]:
    return [getattr(owner, n) for n in names for owner in (torch, Tensor) if hasattr(owner, n)]


_LINEAR = ("cumsum", "gather", "index_select", "repeat", "roll")
_UNARY: dict[Function, Function] = {
    **dict.fromkeys((*_named("angle"), torch.ops.aten.angle.default), _angle),
    **dict.fromkeys(_named("conj"), _conj),
    **dict.fromkeys(_named("exp"), _exp),
    **dict.fromkeys(_named("log"), _log),
    **dict.fromkeys(_named("pow", "__pow__"), _pow),
    **{f: _on_each_part(f) for f in _named(*_LINEAR)},
    **{f: _pieces(f) for f in _named("chunk", "split")},
    **dict.fromkeys(_named("unsqueeze"), _view(_unsqueeze)),
    Tensor.expand: _view(_expand),
    Tensor.__getitem__: _view(_index),
    **{f: _on_each_part(f) for f in (torch.fft.fftshift, torch.fft.ifftshift)},
    F.pad: _pad,
    Tensor.__setitem__: _assign,
}
_BINARY: dict[Function, Function] = {
    **dict.fromkeys(_named("add"), _add),
    **dict.fromkeys(_named("sub"), lambda z, w: _add(z, w, -1)),
    **dict.fromkeys(_named("__rsub__"), lambda z, w: _add(w, z, -1)),
    **dict.fromkeys(_named("mul"), _mul),
    **dict.fromkeys(_named("div"), _div),
    **dict.fromkeys(_named("__rdiv__"), lambda z, w: _div(w, z)),
    torch.einsum: _einsum,
}
COMPLEX_OPS: Interceptors = {
    **{function: _zeros(function) for function in _named("zeros", "zeros_like", "new_zeros")},
    **{function: _if_complex(ours, 1) for function, ours in _UNARY.items()},
    **{function: _if_complex(ours, 2) for function, ours in _BINARY.items()},
}
