"""`torch.stft` and `torch.istft` with a free length, against PyTorch's own."""

import pytest
import torch

from ssmrt.export import export
from tests.export.agreement import BATCH_AND_LENGTH, Lambda, assert_agrees, op_counts
from tests.export.patches.lines import assert_lines_agree


def test_a_waveform_model_is_convolutions_at_any_length(path):
    def enhance(self, x):
        options = {"n_fft": 64, "hop_length": 16, "window": torch.hann_window(64).sqrt()}
        z = torch.stft(x, **options, return_complex=True)
        mask = self.mask(z.abs().mT).mT.sigmoid()
        return torch.istft(z * mask, **options, length=x.shape[-1])

    module = Lambda(enhance, mask=torch.nn.Linear(33, 33))
    report = export(module, torch.randn(2, 320), path, dynamic_shapes=[BATCH_AND_LENGTH])
    counts = op_counts(path)
    assert (counts["Conv"], counts["ConvTranspose"], counts["DFT"], counts["STFT"]) == (1, 2, 0, 0)
    assert report.independent_rows
    assert_agrees(path, module, torch.randn(1, 33), torch.randn(3, 1001), devices=["portable"])


def options(x):
    short, odd = torch.hamming_window(12), torch.hamming_window(15, periodic=False)
    z = x.stft(16, 4, 12, short, normalized=True, return_complex=True)
    uncentred = torch.stft(x, 15, 7, window=odd, center=False, return_complex=True)
    both = torch.stft(torch.complex(x, x.flip(1)), 8, pad_mode="constant")
    return {
        "short window": z,
        "its inverse": z.istft(16, 4, 12, short, normalized=True),
        "longer than the frames": torch.istft(z, 16, 4, 12, short + 1, length=x.shape[1] - 5),
        "odd and uncentred": uncentred,
        "padded with zeros": torch.istft(uncentred, 15, 7, None, odd, False, length=300),
        "one signal": torch.istft(torch.stft(x[0], 8, return_complex=True), 8),
        "pairs": torch.stft(x, 8, onesided=False, return_complex=False),
        "aligned": torch.stft(
            x, 16, 3, 12, short, center=False, align_to_window=True, return_complex=True
        ),
        "complex signal": both,
        "complex inverse": torch.istft(both, 8, return_complex=True),
        "real inverse of both sides": torch.istft(both, 8),
        "phase of the real bins": z[:, ::8].angle(),
    }


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_option_agrees_with_pytorch(path):
    others = torch.randn(1, 30), torch.randn(3, 101)
    assert_lines_agree(path, options, torch.randn(2, 64), BATCH_AND_LENGTH, others)
