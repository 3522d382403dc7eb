import sys

import numpy as np
import pytest

from ssmrt.export import ExportError
from ssmrt.export.module.sources import export_source, is_module_source
from ssmrt.runtime import Session

SCRIPT = """\
import torch
from layers import build


def net():
    return build(), (torch.randn(1, 8, 16),)


def half_a_result():
    return build()


def broken():
    return build().cuda(99), ()
"""
LAYERS = """\
def build():
    from mamba_ssm import Mamba

    return Mamba(16)
"""
WINDOWS = """\
import torch


class Windows(torch.nn.Module):
    def forward(self, x):
        return sum(x[:, start : start + 4].mean(1) for start in range(0, x.shape[1], 4))


def net():
    return Windows(), torch.randn(2, 8)
"""
SPECTRAL = """\
import torch


class Filter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.polar(torch.ones(9), torch.arange(9) * torch.pi / 2))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x) * self.weight, n=16)


def net():
    return Filter(), torch.randn(2, 16), {"dynamic_shapes": [{0: "batch"}]}
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "my model.py").write_text("\ufeff" + SCRIPT, encoding="utf-8", newline="\r\n")
    (tmp_path / "layers.py").write_text(LAYERS)
    yield tmp_path / "my model.py"
    sys.modules.pop("layers", None)


def test_only_timm_names_and_python_files_are_module_sources():
    assert all(map(is_module_source, ["timm:resnet18", "net.py:build", r"C:\a\net.py:f", "net.py"]))
    assert not any(map(is_module_source, ["state-spaces/mamba2-130m", "checkpoint/", "timm"]))


def test_a_function_is_built_on_the_stand_ins_with_every_size_free_that_can_be(script, tmp_path):
    search_path = list(sys.path)
    report = export_source(f"{script}:net", tmp_path / "out", dtype="fp16")
    assert report.path == tmp_path / "out" / "model.onnx"
    assert report.ops["SelectiveScan"] == 1
    (shape,) = report.inputs.values()
    assert [type(size) for size in shape] == [str, str, int]
    assert 1e-5 < report.error < 1e-2
    assert sys.path == search_path and "mamba_ssm" not in sys.modules


def test_a_size_that_cannot_be_free_is_fixed_and_the_report_says_why(tmp_path, path):
    (tmp_path / "windows.py").write_text(WINDOWS)
    report = export_source(f"{tmp_path / 'windows.py'}:net", path)
    assert report.inputs == {"x": ("x_0", 8)}
    assert "windows.py:6" in report.notes[0]


def test_complex_weights_keep_their_imaginary_parts(tmp_path, path):
    (tmp_path / "spectral.py").write_text(SPECTRAL)
    export_source(f"{tmp_path / 'spectral.py'}:net", path)
    x = np.random.default_rng(0).normal(size=(3, 16))
    # The filter turns each frequency by a quarter more than the last, which is a shift by 4.
    np.testing.assert_allclose(Session(path).run({"x": x})["output"], np.roll(x, -4, 1), atol=1e-5)


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        ("", "names no function"),
        (":absent", "has no function 'absent'"),
        (":half_a_result", r"returned a Mamba; make it return \(module, example_args\)"),
        (":broken", r"raised \w+ at .*my model.py:14"),
        (".py:net", "there is no file"),
    ],
)
def test_a_source_that_gives_no_model_is_explained(script, path, suffix, message):
    with pytest.raises(ExportError, match=message):
        export_source(f"{script}{suffix}", path)
    assert not path.exists()


def test_a_model_of_another_tool_in_the_output_folder_is_left_alone(script, tmp_path):
    (tmp_path / "model.onnx").write_text("theirs")
    with pytest.raises(ExportError, match=r"model\.onnx"):
        export_source(f"{script}:net", tmp_path)
    assert (tmp_path / "model.onnx").read_text() == "theirs"


def test_missing_timm_is_explained(monkeypatch, path):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ExportError, match="pip install timm"):
        export_source("timm:resnet18", path)
