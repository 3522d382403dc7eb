"""Exports a small audio filter as a stream, for filter_audio.c: python filter.py OUT.onnx.

It keeps what is below 1 kHz of a 16 kHz signal. It looks 32 samples ahead, so the stream holds
those back until it is flushed.
"""

import sys

import torch

from ssmrt.export import export

REACH, CUTOFF = 32, 1000 / 16000


def build() -> torch.nn.Module:
    window = torch.hann_window(2 * REACH + 1, periodic=False)
    taps = torch.sinc(2 * CUTOFF * torch.arange(-REACH, REACH + 1)) * window
    low_pass = torch.nn.Conv1d(1, 1, len(taps), padding=REACH, bias=False)
    low_pass.weight.data = (taps / taps.sum()).view(1, 1, -1)
    return low_pass


if __name__ == "__main__":
    example, shapes = torch.randn(1, 1, 400), [{0: "batch", 2: "time"}]
    export(build(), (example,), sys.argv[1], dynamic_shapes=shapes, stream=True)
