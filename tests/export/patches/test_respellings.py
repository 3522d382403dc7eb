"""Ordinary lines that torch.onnx alone refuses, or for which it fixes or restricts a free size."""

import pytest
import torch
import torch.nn.functional as F

from tests.export.agreement import BATCH_AND_LENGTH
from tests.export.patches.lines import assert_lines_agree

WEIGHT = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))


def pooling(x):
    return {
        "max_pool1d": F.max_pool1d(x.mT, 3, 2, 1),
        "largest of all": F.max_pool1d(x.mT, x.shape[1]),
        "mean of all": F.avg_pool2d(x[:, None], x.shape[1:]),
        "one average": F.adaptive_avg_pool1d(x.mT, 1),
        "five maxima": F.adaptive_max_pool1d(x.mT, 5),
        "a grid of averages": F.adaptive_avg_pool2d(x[:, None], (7, 3)),
        "area": F.interpolate(x.mT, size=3, mode="area"),
    }


def others(x):
    length, shifted = x.shape[1], x.clone()
    shifted[:, 1:] = x[:, :-1]
    return {
        "shifted": shifted,
        "without the first token": x[:, 1:] @ WEIGHT.T,
        "clamp": x.clamp(0, 0.5) + x.clip(min=-0.5, max=length - 2),
        "take_along_dim": x.take_along_dim(x[:1].argmax(-1, keepdim=True), -1),
        "tensor_split": x.tensor_split(2, 1)[1],
        "median": x.median(1).values,
        "place of the median": x.median(-1).indices,
        "cdist": torch.cdist(x, WEIGHT),
        "cdist of another norm": torch.cdist(x, x, p=1),
        "smoothing": F.cross_entropy(x.mT, x.argmin(-1), label_smoothing=0.1),
        "arange": torch.arange(0.5, length),
        "linspace": torch.linspace(0.5, length - 0.5, length),
        "fill_diagonal_": x[0].clone().fill_diagonal_(9),
    }


def spectra(x):
    length, poles = x.shape[1], -WEIGHT[:4].exp() / 9 + 1j * WEIGHT[4:8]
    powers = torch.exp(poles.unsqueeze(-1) * torch.arange(length))
    kernel = torch.einsum("hn,hnl->hl", (poles.exp() - 1) / poles, powers).real
    spectrum = torch.fft.rfft(x.mT, 2 * length) * torch.fft.rfft(kernel, 2 * length)
    modes = torch.zeros(x.shape[0], 4, length // 2 + 1, dtype=torch.cfloat)
    modes[..., :2] = torch.fft.rfft(x.mT)[..., :2].conj()
    return {
        "long convolution": torch.fft.irfft(spectrum, 2 * length)[..., :length],
        "lowest modes": torch.fft.irfft(modes, length),
        "powers": (poles.exp()[..., None] ** torch.arange(length)).cumsum(-1).imag,
        "logarithm": F.pad((1 - 2 / (x + 3j)).log(), (1, 1)).chunk(2, -1)[1].imag,
    }


@pytest.mark.parametrize("lines", [pooling, others, spectra])
def test_each_line_agrees_with_pytorch_at_any_batch_and_length(path, lines):
    shapes = ((1, 2, 4), (3, 17, 4), (2, 70, 4))
    others = [(2 * torch.randn(shape)).round() / 2 for shape in shapes]
    assert_lines_agree(path, lines, torch.randn(2, 12, 4), BATCH_AND_LENGTH, others)
