"""The functions of `torch.fft`, with free sizes.

PyTorch fits the input to the transform's size with a Python branch, and pads a complex input in a
way that has no translation. So the input is fitted here, and the transform finds nothing to do.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fft
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ssmrt.export.tracing.patches.complex_parts import as_complex, conjugate, on_each_part
from ssmrt.export.tracing.patches.interception import Interceptors

Transform = Callable[..., Tensor]

_OPPOSITE_NORMS = {None: "forward", "backward": "forward", "forward": "backward", "ortho": "ortho"}


def _fitted(x: Tensor, dim: int, size: int | None) -> Tensor:
    """Cropped or padded with zeros. Negative padding crops, and assumes nothing about the size."""
    if size is None or statically_known_true(size == x.shape[dim]):
        return x
    pads = [0, 0] * (x.dim() - 1 - dim % x.dim()) + [0, size - x.shape[dim]]
    return on_each_part(F.pad, x, pads) if x.is_complex() else F.pad(x, pads)


def _along(
    function: Transform, input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None
) -> Tensor:
    if function is fft.hfft:
        return _along(fft.irfft, conjugate(as_complex(input)), n, dim, _OPPOSITE_NORMS[norm])
    if function is fft.ihfft:
        return conjugate(_along(fft.rfft, input, n, dim, _OPPOSITE_NORMS[norm]))
    x = as_complex(input) if function in (fft.ifft, fft.irfft) else input
    if function in (fft.fft, fft.ifft, fft.rfft):
        return function(_fitted(x, dim, n), None, dim, norm)
    n = 2 * (x.shape[dim] - 1) if n is None else n
    return function(_fitted(x, dim, n // 2 + 1), n, dim, norm)


def _along_each(
    function: Transform,
    default_dims: Sequence[int] | None,
    input: Tensor,
    s: Sequence[int] | None = None,
    dim: int | Sequence[int] | None = None,
    norm: str | None = None,
) -> Tensor:
    """`function` takes the last axis, which is the halved one of a real transform."""
    dims = [dim] if isinstance(dim, int) else dim or default_dims
    dims = dims or range(-(len(s) if s else input.dim()), 0)
    sizes = [None if isinstance(n, int) and n == -1 else n for n in s or [-1] * len(dims)]
    others = fft.ifft if function in (fft.ifft, fft.irfft) else fft.fft
    steps = list(zip([*[others] * (len(dims) - 1), function], sizes, dims, strict=True))
    for transform, size, axis in steps if function is fft.irfft else reversed(steps):
        input = _along(transform, input, size, axis, norm)
    return input


def _shift(sign: int, input: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    dims = [dim] if isinstance(dim, int) else list(dim or range(input.dim()))
    shifts = [sign * (input.shape[axis] // 2) for axis in dims]
    if input.is_complex():
        return on_each_part(torch.roll, input, shifts, dims)
    return input.roll(shifts, dims)


def _frequencies(is_real: bool, n: int, d: float = 1.0, dtype: Any = None, **_: object) -> Tensor:
    bins = torch.arange(n // 2 + 1) if is_real else (torch.arange(n) + n // 2) % n - n // 2
    return bins.to(dtype or torch.get_default_dtype()) / (n * d)


FOURIER: Interceptors = {
    **{
        f: partial(_along, f) for f in (fft.fft, fft.ifft, fft.rfft, fft.irfft, fft.hfft, fft.ihfft)
    },
    **{
        getattr(fft, name + suffix): partial(_along_each, getattr(fft, name), dims)
        for name in ("fft", "ifft", "rfft", "irfft")
        for suffix, dims in (("2", (-2, -1)), ("n", None))
    },
    fft.fftshift: partial(_shift, 1),
    fft.ifftshift: partial(_shift, -1),
    fft.fftfreq: partial(_frequencies, False),
    fft.rfftfreq: partial(_frequencies, True),
}
