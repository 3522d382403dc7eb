"""Pooling over free sizes. ONNX's windows are constants, so tracing these would fix the sizes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ssmrt.export.tracing.patches.interception import Interceptors

Size = int | Sequence[int]


def _each(size: Any, axes: int) -> list[Any]:
    sizes = list(size) if isinstance(size, Sequence) else [size]
    return sizes * (axes // len(sizes))


def _is_free(*sizes: object) -> bool:
    return any(isinstance(size, torch.SymInt) for size in sizes)


def _whole(axes: int, is_max: bool, input: Tensor, kernel_size: Size, padding: Size) -> Any:
    """A window as large as the input, as in `F.max_pool1d(x, x.size(2))`, is a reduction."""
    window, dims = _each(kernel_size, axes), list(range(-axes, 0))
    covers = (statically_known_true(n == input.shape[d]) for n, d in zip(window, dims, strict=True))
    if not _is_free(*window) or any(_each(padding, axes)) or not all(covers):
        return None
    return input.amax(dims, keepdim=True) if is_max else input.mean(dims, keepdim=True)


def _avg_pool(
    axes: int,
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    return None if divisor_override else _whole(axes, False, input, kernel_size, padding)


def _max_pool(
    axes: int,
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    whole = _whole(axes, True, input, kernel_size, padding)
    if whole is not None or axes > 1:
        return whole
    # Tracing the 1-D function fixes the length.
    options = ((1, kernel_size), (1, stride or kernel_size), (0, padding), (1, dilation))
    window, step, pads, gaps = ((neutral, *_each(size, 1)) for neutral, size in options)
    return F.max_pool2d(input.unsqueeze(-2), window, step, pads, gaps, ceil_mode).squeeze(-2)


def _adaptive_pool(
    axes: int, is_max: bool, input: Tensor, output_size: Any, return_indices: bool = False
) -> Tensor | None:
    counts = {d: n for d, n in enumerate(_each(output_size, axes), -axes) if n is not None}
    if counts and all(statically_known_true(count == 1) for count in counts.values()):
        dims = list(counts)
        return input.amax(dims, keepdim=True) if is_max else input.mean(dims, keepdim=True)
    if not _is_free(*input.shape[-axes:], *counts.values()):
        return None
    for dim, count in counts.items():
        input = _pool_axis(input, dim, count, is_max)
    return input


def _pool_axis(x: Tensor, dim: int, count: int, is_max: bool) -> Tensor:
    """Gather `count` windows of equal width. A shorter window repeats its last entry."""
    size, places = x.shape[dim], torch.arange(count, device=x.device)[:, None]
    count = torch.sym_max(count, 1)  # a free count may be 0, and is a divisor from here on
    starts, ends = places * size // count, ((places + 1) * size + count - 1) // count
    indices = starts + torch.arange(size // count + 2, device=x.device)
    windows: Tensor = x.index_select(dim, indices.minimum(ends - 1).flatten()).unflatten(
        dim, indices.shape
    )
    if is_max:
        return windows.amax(dim)
    trailing = (..., *[None] * (-1 - dim))
    shares: Tensor = windows / (ends - starts)[trailing]
    return shares.masked_fill((indices >= ends)[trailing], 0).sum(dim)


def _interpolate(input: Tensor, size: Size | None = None, **options: Any) -> Tensor | None:
    is_pooling = options.get("mode") == "area" and size is not None
    return _adaptive_pool(input.dim() - 2, False, input, size) if is_pooling else None


def _of_rank(axes: int) -> Interceptors:
    return {
        getattr(F, f"avg_pool{axes}d"): partial(_avg_pool, axes),
        getattr(F, f"max_pool{axes}d"): partial(_max_pool, axes),
        getattr(torch, f"max_pool{axes}d"): partial(_max_pool, axes),
        getattr(F, f"adaptive_avg_pool{axes}d"): partial(_adaptive_pool, axes, False),
        getattr(F, f"adaptive_max_pool{axes}d"): partial(_adaptive_pool, axes, True),
    }


POOLING: Interceptors = {**_of_rank(1), **_of_rank(2), **_of_rank(3), F.interpolate: _interpolate}
