"""A trained speech enhancer streams from its authors' whole-clip class."""

import os
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ssmrt.export import export
from ssmrt.runtime import Session
from tests.export.agreement import Lambda, relative_error
from tests.export.streaming.test_streams import assert_streams

pytestmark = pytest.mark.slow


@pytest.fixture
def gtcrn(shared):
    if "SSMRT_TEST_GTCRN" not in os.environ:
        pytest.skip("needs SSMRT_TEST_GTCRN, a checkout of github.com/Xiaobin-Rong/gtcrn")
    model = runpy.run_path(Path(os.environ["SSMRT_TEST_GTCRN"], "stream", "gtcrn.py"))["GTCRN"]()
    model.load_state_dict(load_file(shared / "real" / "gtcrn" / "weights.safetensors"))
    return model.eval()


def test_frame_by_frame_it_matches_its_recording(path, shared, gtcrn):
    recorded, shapes = np.load(shared / "real" / "gtcrn" / "io.npz"), [{0: "batch", 2: "time"}]
    example = torch.from_numpy(recorded["input"][:, :, :8])
    report = export(gtcrn, example, path, dynamic_shapes=shapes, stream=True)
    assert report.latency == 0 and report.independent_rows and not report.conditions
    stream = Session(path, threads=1).stream()
    frames = [stream.run({"spec": x})["output"] for x in np.split(recorded["input"], 32, axis=2)]
    assert relative_error(np.concatenate(frames, 2), recorded["output"]) < 1e-5


def test_it_streams_from_waveform_to_waveform(path, gtcrn):
    def forward(self, x):
        window = torch.hann_window(512).sqrt()
        spectrum = torch.view_as_real(torch.stft(x, 512, 256, window=window, return_complex=True))
        enhanced = torch.view_as_complex(self.gtcrn(spectrum).contiguous())
        return torch.istft(enhanced, 512, 256, window=window, length=x.shape[1])

    module = Lambda(forward, gtcrn=gtcrn)
    report = export(module, torch.randn(1, 2048), path, dynamic_shapes=[{1: "time"}], stream=True)
    assert report.latency == 511
    assert_streams(path, module, torch.randn(1, 4000), 160)
