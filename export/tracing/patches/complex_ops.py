"""PyTorch's functions of complex tensors, traced as functions of their parts.

torch.onnx translates few of them, and takes no translation of ours for a complex input. It is left
with reshapes, transposes, `abs` and the FFTs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ssmrt.export.tracing.patches import complex_parts as arithmetic
from ssmrt.export.tracing.patches.complex_parts import (
    Number,
    as_complex,
    is_complex,
    joined,
    multiplied_out,
    on_each_part,
    parts,
)
from ssmrt.export.tracing.patches.interception import Interceptors

Function = Callable[..., Any]


def _assign(z: Tensor, index: Any, value: Number) -> Tensor:
    pairs = torch.view_as_real(z)
    for position, part in enumerate(parts(value)):
        pairs[..., position][index] = part
    return z


def _copy(z: Tensor, value: Tensor) -> Tensor:
    if not z.is_complex():
        return z.copy_(value.real)
    torch.view_as_real(z).copy_(torch.view_as_real(as_complex(value)))
    return z


def _in_place(function: Function) -> Function:
    return lambda z, *args: _copy(z, function(z, *args))


def _view(function: Function) -> Function:
    """For a function that takes views: the same views of the pairs, so that writes reach `z`."""

    def apply(z: Tensor, *args: Any, **kwargs: Any) -> Any:
        views = function(torch.view_as_real(z), *args, **kwargs)
        is_one = isinstance(views, Tensor)
        return torch.view_as_complex(views) if is_one else tuple(map(torch.view_as_complex, views))

    return apply


def _axis(pairs: Tensor, dim: int) -> int:
    return dim % (pairs.dim() - 1)


def _expand(pairs: Tensor, *sizes: Any) -> Tensor:
    return pairs.expand(*(sizes[0] if isinstance(sizes[0], Sequence) else sizes), 2)


_VIEWS: dict[str, Function] = {
    "__getitem__": lambda p, index: p[(*(index if type(index) is tuple else [index]), slice(None))],
    "chunk": lambda p, chunks, dim=0: p.chunk(chunks, _axis(p, dim)),
    "detach": Tensor.detach,
    "expand": _expand,
    "expand_as": lambda p, other: _expand(p, other.shape),
    "narrow": lambda p, dim, start, length: p.narrow(_axis(p, dim), start, length),
    "select": lambda p, dim, index: p.select(_axis(p, dim), index),
    "split": lambda p, size, dim=0: p.split(size, _axis(p, dim)),
    "squeeze": lambda p, dim=None: p.squeeze() if dim is None else p.squeeze(_axis(p, dim)),
    "unbind": lambda p, dim=0: p.unbind(_axis(p, dim)),
    "unsqueeze": lambda p, dim: p.unsqueeze(dim % p.dim()),
}


def _pad(z: Tensor, pad: Any, mode: str = "constant", value: float | None = None) -> Tensor:
    return joined(F.pad(z.real, pad, mode, value), F.pad(z.imag, pad, mode))


def _where(condition: Tensor, z: Number, w: Number) -> Tensor:
    return joined(*(torch.where(condition, a, b) for a, b in zip(parts(z), parts(w), strict=True)))


def _join(function: Function, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    sides = zip(*(parts(as_complex(z)) for z in tensors), strict=True)
    return joined(*(function(side, dim) for side in sides))


def _einsum(equation: str, *operands: Any) -> Tensor:
    return multiplied_out(partial(torch.einsum, equation), *tree_leaves(operands))


def _bilinear(function: Function, z: Tensor, w: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return multiplied_out(lambda a, b: function(a, b, *args, **kwargs), z, w)


def _layer(function: Function, x: Tensor, weight: Tensor, bias: Any = None, *args: Any) -> Tensor:
    y = _bilinear(function, x, weight, None, *args)
    return y if bias is None else arithmetic.add(y, _view(_channels)(bias, weight.dim() - 2))


def _channels(pairs: Tensor, spatial_axes: int) -> Tensor:
    return pairs.reshape(-1, *[1] * spatial_axes, 2)


def _converted(z: Tensor, dtype: torch.dtype | None) -> Tensor | None:
    if dtype is None or dtype == z.dtype:
        return z if z.is_complex() else None
    if dtype.is_complex:
        return on_each_part(Tensor.to, as_complex(z), dtype.to_real())
    return z.real.to(dtype) if z.is_complex() else None


def _to(z: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    given = (x.dtype if isinstance(x, Tensor) else x for x in (*args, *kwargs.values()))
    converted = _converted(z, next((x for x in given if isinstance(x, torch.dtype)), None))
    return converted.clone() if converted is z and kwargs.get("copy") else converted


def _factory(function: Function) -> Function:
    """For a function that makes a tensor of real values, such as zeros or an identity."""

    def intercept(*args: Any, **kwargs: Any) -> Tensor | None:
        like = args[0] if args and isinstance(args[0], Tensor) else None
        dtype = kwargs.get("dtype") or (None if like is None else like.dtype)
        if not isinstance(dtype, torch.dtype) or not dtype.is_complex:
            return None
        given = args if like is None else (parts(like)[0], *args[1:])
        return joined(function(*given, **{**kwargs, "dtype": dtype.to_real()}), 0)

    return intercept


def _if_complex(function: Function, among: int) -> Function:
    """It applies if one of the first `among` arguments is complex, or holds one that is."""

    def intercept(*args: Any, **kwargs: Any) -> Any:
        has_option = kwargs.keys() & {"alpha", "dtype", "exponent", "other", "out", "rounding_mode"}
        is_ours = any(map(is_complex, tree_leaves(args[:among]))) and not has_option
        return function(*args, **kwargs) if is_ours else None

    return intercept


def _named(names: str) -> list[Function]:
    owners = (torch, Tensor)
    found = (getattr(owner, name, None) for name in names.split() for owner in owners)
    return [function for function in found if callable(function)]


def _by_name(table: dict[str, Function]) -> dict[Function, Function]:
    return {function: ours for names, ours in table.items() for function in _named(names)}


_LINEAR = _named(
    "cumsum diag diag_embed diagonal flip gather index_select mean neg repeat repeat_interleave "
    "roll sum tile tril triu unfold"
)
_FACTORIES = _named(
    "empty empty_like eye new_empty new_ones new_zeros ones ones_like zeros zeros_like"
)
_UNARY: dict[Function, Function] = {
    **_by_name({name: _view(view) for name, view in _VIEWS.items()}),
    **{function: partial(on_each_part, function) for function in _LINEAR},
    **{function: partial(_join, function) for function in _named("cat concat stack")},
    **_by_name(
        {
            "__setitem__": _assign,
            "angle": arithmetic.angle,
            "conj conj_physical": arithmetic.conjugate,
            "cos": arithmetic.cos,
            "cumprod": partial(arithmetic.product, torch.cumprod, torch.cumsum),
            "exp": arithmetic.exp,
            "expm1": arithmetic.expm1,
            "log": arithmetic.log,
            "masked_fill": lambda z, mask, value: _where(mask, value, z),
            "prod": partial(arithmetic.product, torch.prod, torch.sum),
            "reciprocal": partial(arithmetic.divide, 1),
            "rsqrt": lambda z: arithmetic.power(z, -0.5),
            "sgn": arithmetic.sign,
            "sigmoid": arithmetic.sigmoid,
            "sin": arithmetic.sin,
            "sqrt": lambda z: arithmetic.power(z, 0.5),
            "square": lambda z: arithmetic.multiply(z, z),
            "tanh": arithmetic.tanh,
        }
    ),
    **{f: partial(_layer, f) for f in (F.linear, F.conv1d, F.conv2d, F.conv3d)},
    F.pad: _pad,
    torch.ops.aten.angle.default: arithmetic.angle,
}
_OPERATORS: dict[str, Function] = {
    "add": arithmetic.add,
    "sub": arithmetic.subtract,
    "mul": arithmetic.multiply,
    "div": arithmetic.divide,
}
_BINARY: dict[Function, Function] = {
    **_by_name(_OPERATORS),
    **_by_name({f"{name}_": _in_place(ours) for name, ours in _OPERATORS.items()}),
    **{f: partial(_bilinear, f) for f in _named("bmm dot matmul mm mv outer tensordot")},
    **_by_name(
        {
            "__rsub__": lambda z, w: arithmetic.subtract(w, z),
            "__rdiv__": lambda z, w: arithmetic.divide(w, z),
            "__rpow__": lambda z, w: arithmetic.power(w, z),
            "pow __pow__": arithmetic.power,
            "copy_": _copy,
        }
    ),
    torch.einsum: _einsum,
}
COMPLEX_OPS: Interceptors = {
    **{function: _factory(function) for function in _FACTORIES},
    **{function: _if_complex(ours, 1) for function, ours in _UNARY.items()},
    **{function: _if_complex(ours, 2) for function, ours in _BINARY.items()},
    **dict.fromkeys(_named("to type_as"), _to),
    **dict.fromkeys(_named("cfloat"), lambda z: _converted(z, torch.complex64)),
    Tensor.float: lambda z: _converted(z, torch.float32),
    torch.polar: arithmetic.polar,
    torch.where: _if_complex(_where, 3),
}
