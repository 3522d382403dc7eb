"""What went wrong for people who exported such models with other software."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import nn

from ssmrt.export import export, export_checkpoint, stand_ins
from ssmrt.runtime import Session, SsmrtError, library_path
from tests.conftest import ROOT
from tests.export.agreement import (
    BATCH_AND_LENGTH,
    Lambda,
    assert_agrees,
    op_counts,
    relative_error,
)
from tests.server.harness import serving

SEQUENCE = {"input_names": ["x"], "output_names": ["y"], "dynamic_shapes": [BATCH_AND_LENGTH]}


@pytest.fixture(scope="module")
def one_mamba(tmp_path_factory):
    """Exported beside an installed mamba_ssm that fails on import, as it does without CUDA."""
    folder = tmp_path_factory.mktemp("one_mamba")
    (folder / "mamba_ssm.py").write_text("import selective_scan_cuda_built_for_another_torch")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        with stand_ins(), pytest.warns(UserWarning, match="built_for_another_torch"):
            from mamba_ssm import Mamba

            module = nn.Sequential(Mamba(d_model=16))
        export(module, (torch.randn(2, 8, 16),), folder / "net.onnx", **SEQUENCE)
    return module, folder / "net.onnx"


def test_an_unedited_mamba_is_one_scan_at_any_batch_and_length(one_mamba):
    module, path = one_mamba
    assert op_counts(path)["SelectiveScan"] == 1
    assert_agrees(path, module, *(torch.randn(b, n, 16) for b in (1, 3) for n in (1, 8, 257)))


def test_running_the_file_needs_neither_pytorch_nor_triton(one_mamba):
    script = (
        "import sys; sys.modules.update(torch=None, triton=None, onnx=None)\n"
        "import numpy; from ssmrt.runtime import Session\n"
        "print(Session(sys.argv[1], 'cpu').run({'x': numpy.ones((1, 5, 16))})['y'].sum())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, one_mamba[1]])
    assert float(printed) == pytest.approx(one_mamba[0](torch.ones(1, 5, 16)).sum().item(), 1e-3)


def test_the_file_opens_without_the_library_and_with_it_and_an_old_runtime_is_named(
    one_mamba, monkeypatch
):
    (module, path), x = one_mamba, torch.randn(2, 9, 16)
    registered = ort.SessionOptions()
    registered.register_custom_ops_library(library_path())
    for options in (None, registered):
        session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        (y,) = session.run(None, {"x": x.numpy()})
        assert relative_error(y, module(x).detach().numpy()) < 1e-4
    monkeypatch.setattr(ort, "__version__", "1.20.1")
    with pytest.raises(SsmrtError, match=r"1\.20\.1.*1\.24"):
        Session(path)


@pytest.mark.slow
def test_the_library_loads_from_cpp(one_mamba, tmp_path):
    prefix = Path(os.environ.get("SSMRT_HEADERS_PREFIX", ROOT / "build" / "native"))
    header = next(prefix.rglob("onnxruntime_cxx_api.h"), None)
    runtime = next(Path(ort.__file__).parent.glob("capi/libonnxruntime.so.*"), None)
    if not (header and runtime and shutil.which("c++")):
        pytest.skip("needs Linux, a C++ compiler and the headers that a source build fetches")
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime)
    source, program = Path(__file__).with_name("load_library.cpp"), tmp_path / "load_library"
    flags = ["-std=c++17", f"-I{header.parent}", f"-Wl,-rpath,{tmp_path}"]
    subprocess.run(["c++", *flags, source, runtime, "-o", program], check=True)

    (module, path), x = one_mamba, torch.randn(2, 9, 16)
    command = [program, library_path(), path, "2", "9", "16"]
    y = np.frombuffer(subprocess.check_output(command, input=x.numpy().tobytes()), np.float32)
    assert relative_error(y.reshape(x.shape), module(x).detach().numpy()) < 1e-4


def test_the_file_does_not_depend_on_the_length_of_the_example(tmp_path, mamba_ssm):
    module = nn.Sequential(mamba_ssm.Mamba(128), mamba_ssm.Mamba(128))
    short, long = (
        export(module, torch.randn(1, n, 128), tmp_path / f"{n}.onnx", verify=False, **SEQUENCE)
        for n in (16, 1024)
    )
    assert (short.node_count, short.size) == (long.node_count, long.size)
    assert not {"Loop", "Scan"} & op_counts(long.path).keys()
    assert_agrees(long.path, module, torch.randn(1, 50, 128))


def test_a_four_direction_scan_is_right_at_another_height_and_width(path, mamba_ssm):
    def forward(self, image):
        x = F.silu(self.conv(image))
        batch, channels, height, width = x.shape
        both = torch.stack([x.flatten(2), x.transpose(2, 3).flatten(2)], dim=1)
        four = torch.cat([both, both.flip(-1)], dim=1)
        B, C = torch.einsum("bkdl,kcd->bkcl", four, self.to_BC).chunk(2, dim=2)
        u = four.flatten(1, 2)
        y = mamba_ssm.selective_scan_fn(u, u, -self.A_log.exp(), B, C, delta_softplus=True)
        y = y.view(batch, 4, channels, -1)
        rows, columns = (y[:, :2] + y[:, 2:].flip(-1)).unbind(1)
        columns = columns.view(batch, channels, width, height).transpose(2, 3)
        return F.pixel_shuffle(rows.view(x.shape) + columns, 2)

    module = Lambda(
        forward,
        conv=nn.Conv2d(3, 12, 3, padding=1),
        to_BC=nn.Parameter(torch.randn(4, 8, 12)),
        A_log=nn.Parameter(torch.randn(48, 4)),
    )
    report = export(module, torch.rand(1, 3, 16, 16), path, dynamic_shapes=[{2: "h", 3: "w"}])
    assert "h=17, w=19" in report.checked
    assert_agrees(path, module, torch.rand(1, 3, 24, 40))


def test_a_fork_and_an_old_release_export_and_an_unknown_keyword_is_refused(path, mamba_ssm):
    from mamba_ssm.modules.mamba_simple import Block
    from mamba_ssm.ops.triton.layernorm import RMSNorm

    def mixer(width):
        return mamba_ssm.Mamba(width, bimamba_type="v2", if_devide_out=True)

    block = Block(16, mixer, norm_cls=RMSNorm, fused_add_norm=True)
    report = export(block, torch.randn(2, 8, 16), path, dynamic_shapes=[BATCH_AND_LENGTH])
    assert report.ops["DirectionalScan"] == report.ops["DirectionalConv1d"] == 1
    assert "Transpose" not in op_counts(path) and op_counts(path)["Slice"] == 3  # B, C and dt
    assert_agrees(path, block, torch.randn(3, 21, 16))
    with pytest.raises(TypeError, match="nslices"):
        mamba_ssm.Mamba(16, nslices=4)


def test_a_mambavision_mixer_has_a_form_of_standard_ops(path, mamba_ssm):
    def forward(self, hidden):
        length = hidden.shape[1]
        x, z = rearrange(self.in_proj(hidden), "b l d -> b d l").chunk(2, dim=1)
        x, z = (
            F.silu(F.conv1d(u, w, padding="same", groups=8))
            for u, w in zip((x, z), self.filters, strict=True)
        )
        dt, B, C = self.x_proj(rearrange(x, "b d l -> (b l) d")).split([1, 8, 8], dim=-1)
        dt, B, C = (rearrange(u, "(b l) d -> b d l", l=length) for u in (self.dt_proj(dt), B, C))
        y = mamba_ssm.selective_scan_fn(
            x, dt, -self.A_log.exp(), B, C, delta_bias=self.dt_proj.bias, delta_softplus=True
        )
        return self.out_proj(rearrange(torch.cat([y, z], dim=1), "b d l -> b l d"))

    module = Lambda(
        forward,
        in_proj=nn.Linear(16, 16),
        filters=nn.ParameterList(torch.randn(8, 1, 3) for _ in range(2)),
        x_proj=nn.Linear(8, 17),
        dt_proj=nn.Linear(1, 8),
        A_log=nn.Parameter(torch.randn(8, 8)),
        out_proj=nn.Linear(16, 16),
    )
    export(module, torch.randn(2, 8, 16), path, **SEQUENCE)
    assert "Transpose" not in op_counts(path)

    export(module, torch.randn(2, 8, 16), path, inline=True, **SEQUENCE)
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    assert not model.functions and [entry.domain for entry in model.opset_import] == [""]
    assert_agrees(path, module, torch.randn(3, 49, 16), devices=["portable"])


@pytest.mark.parametrize(
    "limit", ["Infinity", pytest.param('{"__float__": "Infinity"}', marks=pytest.mark.slow)]
)
def test_an_infinite_limit_in_a_config_is_no_limit_and_is_never_written_back(tmp_path, limit):
    from transformers import Mamba2Config, Mamba2ForCausalLM

    sizes = {"hidden_size": 16, "num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 8}
    Mamba2ForCausalLM(Mamba2Config(vocab_size=256, num_hidden_layers=1, **sizes)).save_pretrained(
        tmp_path
    )
    config = json.loads((tmp_path / "config.json").read_text()) | {"time_step_limit": [0.0, "X"]}
    (tmp_path / "config.json").write_text(json.dumps(config).replace('"X"', limit))
    export_checkpoint(tmp_path, tmp_path / "out")

    model = onnx.load(tmp_path / "out" / "model.onnx")
    (scan,) = (node for node in model.graph.node if node.op_type == "SSDScan")
    assert onnx.helper.get_node_attr_value(scan, "dt_max") == np.inf
    for entry in model.metadata_props:
        json.loads(entry.value, parse_constant=pytest.fail)


@pytest.mark.slow
def test_a_model_past_2_gb_is_checked_moved_and_served(tmp_path, mamba_ssm):

    module = nn.Sequential(nn.Embedding(600_000, 1024), mamba_ssm.Mamba(1024))
    example = torch.randint(600_000, (1, 8))
    report = export(module, example, tmp_path / "a" / "net.onnx", external_data=False, **SEQUENCE)
    assert report.size > 2**31 and report.path.stat().st_size < 2**20
    path = (tmp_path / "a").rename(tmp_path / "b") / "net.onnx"
    ids = torch.tensor([[0, 599_999, 550_000]])
    assert_agrees(path, module, ids)
    with serving({"net": path}) as client, torch.no_grad():
        tensor = {"name": "x", "datatype": "INT64", "shape": [1, 3], "data": ids.tolist()}
        (y,) = client.post("/v2/models/net/infer", json={"inputs": [tensor]}).json()["outputs"]
        assert relative_error(np.reshape(y["data"], y["shape"]), module(ids).numpy()) < 1e-4
