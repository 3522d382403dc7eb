"""Complex arithmetic and FFTs with a free length, against PyTorch's own."""

import pytest
import torch
import torch.nn.functional as F
from torch import fft

from tests.export.agreement import BATCH_AND_LENGTH
from tests.export.patches.lines import assert_lines_agree

WEIGHT = torch.randn(4, 4, 2, generator=torch.Generator().manual_seed(0))


def functions(x):
    z = torch.complex(x, x.flip(-1))
    return {
        "roots": z.sqrt() + z.rsqrt() + z.square() + z.reciprocal(),
        "waves": z.sin() + z.cos() + z.tanh() + z.sigmoid() + z.expm1() + z.sgn(),
        "powers": 2**z + z ** (0.5j) + (0.9j) ** torch.arange(4),
        "polar": torch.polar(z.abs(), x) + torch.exp(1j * x),
        "products": z.sgn().cumprod(1) + z.prod(-1, keepdim=True),
        "where": torch.where(x > 0, z, 1).masked_fill(x > 1, 2j),
    }


def products(x):
    z, w = x.to(torch.cfloat) * (1 + 2j), torch.view_as_complex(WEIGHT)
    total = torch.ones_like(z)
    total += z
    total[:, :1] *= z[:, :1]
    return {
        "in place": total,
        "matmul": z @ (w.conj().T + torch.eye(4, dtype=w.dtype)),
        "linear": F.linear(z, w, w[0]),
        "convolution": F.conv1d(z.mT, w[..., None], w[1]),
        "einsum": torch.einsum("bld,de,e->ble", z, w, w[0]),
        "joined": torch.cat([z, x, torch.stack(z.unbind(-1)[::-1], -1)], -1).sum(1),
        "moved": z.flip(1).repeat_interleave(2, -1).narrow(-1, 1, 3)[None].squeeze(0).mean(-1),
        "converted": torch.arange(x.shape[1]).to(z) + z[0, :, 0].detach().type_as(z),
    }


def transforms(x):
    length, z = x.shape[1], torch.complex(x, x.flip(-1))
    return {
        "padded": fft.ifft(fft.fft(z, 2 * length, 1) * fft.fft(x, 2 * length, 1), dim=1),
        "cropped or padded": fft.rfft(x, 16, 1, "ortho"),
        "of a real signal": fft.ifft(x, dim=1, norm="forward"),
        "filtered image": fft.irfft2(
            fft.rfft2(x.mT, norm="ortho") * 1j, x.mT.shape[1:], norm="ortho"
        ),
        "few modes": fft.irfft(z[:, :2], length, 1),
        "every axis": fft.ifftshift(fft.fftshift(fft.fftn(x)), 1),
        "hermitian": fft.hfft(fft.ihfft(x, dim=1), length, 1),
        "frequencies": torch.cat([fft.fftfreq(length, 0.1), fft.rfftfreq(length)]),
    }


@pytest.mark.parametrize(
    "lines", [transforms, *(pytest.param(f, marks=pytest.mark.slow) for f in (functions, products))]
)
def test_each_line_agrees_with_pytorch_at_any_batch_and_length(path, lines):
    others = [torch.randn(batch, length, 4) for batch, length in ((1, 2), (3, 17), (2, 30))]
    assert_lines_agree(path, lines, torch.randn(2, 12, 4), BATCH_AND_LENGTH, others)
