"""`torch.stft` as a strided convolution, and `torch.istft` as a transposed one.

Each filter is one bin's windowed sinusoid. That keeps the length free, runs on onnxruntime's GEMM,
and leaves only ops that every runtime has and that a stream can carry. The filters are computed in
the graph from one period of a cosine and a sine, so a long window does not swell the file.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmrt.export.tracing.patches.constants import untraced
from ssmrt.export.tracing.patches.interception import Interceptors

_LEAST_ENVELOPE = 1e-11  # PyTorch's istft raises an error below this


def _stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor | None:
    """input: (samples) or (batch, samples). The result ends in (bins, frames)."""
    if input.dtype.to_real() == torch.float64:  # onnxruntime has no such convolution
        return None
    is_complex = input.is_complex()
    x = torch.stack([input.real, input.imag], -2) if is_complex else input.unsqueeze(-2)
    x = x if input.dim() == 2 else x[None]
    window = _centred(window, n_fft, win_length, x)
    if center:
        x = F.pad(x, (n_fft // 2, n_fft // 2), pad_mode)
    elif align_to_window:
        x = F.pad(x, ((n_fft - (win_length or n_fft)) // 2,) * 2)

    bins = n_fft if is_complex or onesided is False else n_fft // 2 + 1
    filters = _filters(bins, window * n_fft**-0.5 if normalized else window, is_complex)
    spectrum = F.conv1d(x, filters, stride=hop_length or n_fft // 4)
    pairs = torch.stack([spectrum[:, :bins], spectrum[:, bins:]], -1)
    pairs = pairs if input.dim() == 2 else pairs[0]
    return torch.view_as_complex(pairs) if return_complex or is_complex else pairs


def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """input: (bins, frames) or (batch, bins, frames). The result ends in (samples)."""
    x = torch.cat([input.real, input.imag], -2)
    x = x if input.dim() == 3 else x[None]
    window, hop = _centred(window, n_fft, win_length, x), hop_length or n_fft // 4

    # A real signal comes from the lower half alone, where a bin also stands for its mirror image.
    bins, scale = input.shape[-2], n_fft ** (-0.5 if normalized else -1)
    counts = [
        1 if return_complex or 2 * k in (0, n_fft) else 2 * (2 * k < n_fft) for k in range(bins)
    ]
    weights = torch.tensor([scale * count for count in counts * 2], dtype=x.dtype)
    filters = _filters(bins, window, return_complex) * weights[:, None, None]
    signal = F.conv_transpose1d(x, filters, stride=hop)
    envelope = F.conv_transpose1d(
        torch.ones_like(x[:, :1]), window.square()[None, None], stride=hop
    )
    signal = signal / envelope.clamp(min=_LEAST_ENVELOPE)

    # Negative padding crops, and unlike a slice it assumes nothing about a free length.
    start = n_fft // 2 if center else 0
    end = -start if length is None else start + length - signal.shape[-1]
    signal = F.pad(signal, (-start, end)) if center or length is not None else signal
    signal = signal if input.dim() == 3 else signal[0]
    return torch.complex(*signal.unbind(-2)) if return_complex else signal.squeeze(-2)


def _centred(window: Tensor | None, n_fft: int, win_length: int | None, like: Tensor) -> Tensor:
    """The window in the middle of `n_fft` taps."""
    if window is None:
        window = torch.ones(win_length or n_fft, dtype=like.dtype)
    if window.is_complex():
        raise NotImplementedError("an STFT with a complex window cannot be exported")
    spare = n_fft - window.shape[0]
    return F.pad(window, (spare // 2, spare - spare // 2)).to(like.dtype)


def _filters(bins: int, window: Tensor, is_complex: bool) -> Tensor:
    """(2 * bins, 1 or 2, n_fft): the real and then the imaginary rows of the windowed DFT, for the
    real part of a signal and, if it `is_complex`, for its imaginary part."""
    n_fft = window.shape[0]
    angles = [2 * math.pi * step / n_fft for step in range(n_fft)]
    # The rounding makes sin(pi) zero. Otherwise the phase of the last bin would flip at random.
    period = [[round(f(-angle), 14) for angle in angles] for f in (math.cos, math.sin)]
    steps = torch.arange(bins)[:, None] * torch.arange(n_fft) % n_fft
    real, imaginary = (torch.tensor(wave, dtype=window.dtype)[steps] * window for wave in period)
    columns = [(real, imaginary), (-imaginary, real)][: 1 + is_complex]
    return torch.stack([torch.cat(column) for column in columns], 1)


def _window(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor | None:
    """ONNX has few of PyTorch's windows. One of a fixed length is a constant."""
    if any(isinstance(value, torch.SymInt) for value in (*args, *kwargs.values())):
        return None
    with untraced():
        window = function(*args, **kwargs)
        values = window.tolist()
    return torch.tensor(values, dtype=window.dtype)


_WINDOWS = [
    getattr(torch, f"{name}_window")
    for name in ("bartlett", "blackman", "hamming", "hann", "kaiser")
]
STFT: Interceptors = {
    **{function: partial(_window, function) for function in _WINDOWS},
    **dict.fromkeys((torch.stft, Tensor.stft), _stft),
    **dict.fromkeys((torch.istft, Tensor.istft), _istft),
}
