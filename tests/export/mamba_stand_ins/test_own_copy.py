"""A repository's own mamba_ssm keeps its classes, and each function of it that differs."""

import importlib
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from ssmrt.export import ExportError, stand_ins
from ssmrt.export.mamba_stand_ins import rebound
from ssmrt.export.module.sources import export_source
from ssmrt.runtime import Session
from tests.models import formulas
from tests.models.stepping import relative_error

LAYER = """
import torch
from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

class Mamba(torch.nn.Module):
    def forward(self, x):
        u, A = x.flip(1).mT, -torch.ones(4, 2)
        return selective_scan_fn(u, u, A, u[:, :2], u[:, :2], delta_softplus=True).mT
"""
SCAN = """
import selective_scan_cuda

def selective_scan_fn(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False):
    {}
    return selective_scan_cuda.fwd(u, delta, A, B, C, D, z, delta_bias, delta_softplus)[0]
"""
NORM = """
import torch
import triton

@triton.jit
def _kernel(x): ...

class LayerNormFn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        _kernel[(1,)](x)

def rms_norm_fn(x, weight, bias, eps=0.5):
    return LayerNormFn.apply(x, {weight}, bias, eps)

def rms_norm_ref(x, weight, bias, eps=0.5):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * ({reference})
"""


@pytest.fixture
def vendor(tmp_path, monkeypatch):
    """Writes a fork with the given further files, and puts it on the path."""

    def write(files, on_path=True):
        files = {
            "__init__.py": "from mamba_ssm.modules.mamba_simple import Mamba",
            "modules/mamba_simple.py": LAYER,
            **files,
        }
        for name, text in files.items():
            (tmp_path / "mamba_ssm" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "mamba_ssm" / name).write_text(text)
        if on_path:
            monkeypatch.syspath_prepend(tmp_path)

    torch.manual_seed(0)
    return write


def exact(x):
    x = x.flip(1).double()
    B = x[:, :, None, :2]
    return formulas.scan(x, F.softplus(x), -torch.ones(4, 2), B, B)[0]


def test_a_path_that_is_added_inside_the_block_gives_its_classes_over_our_kernels(vendor):
    x = torch.randn(2, 9, 4)
    with stand_ins():
        vendor({"utils/generation.py": "from os import a_name_that_is_gone"})
        from mamba_ssm import Mamba
        from mamba_ssm.utils.generation import InferenceParams

        with pytest.raises(ImportError):  # ours would build our Mamba, not the fork's
            importlib.import_module("mamba_ssm.models.mixer_seq_simple")
    assert relative_error(Mamba()(x), exact(x)) < 1e-5
    assert InferenceParams.__module__.startswith("ssmrt")
    assert "mamba_ssm" not in sys.modules


def test_the_command_line_uses_the_copy_beside_the_file(vendor, tmp_path):
    vendor({}, on_path=False)
    (tmp_path / "net.py").write_text(
        "import torch\nfrom mamba_ssm import Mamba\n"
        "def build():\n    return Mamba(), torch.randn(2, 9, 4), {'dynamic_shapes': [{1: 't'}]}"
    )
    report = export_source(f"{tmp_path / 'net.py'}:build", tmp_path / "net.onnx")
    x = torch.randn(2, 30, 4)
    y = Session(report.path, threads=1).run({"x": x.numpy()})["output"]
    assert relative_error(torch.tensor(y), exact(x)) < 1e-5


@pytest.mark.parametrize(
    ("edit", "clamps"),
    [
        ("u = u.clamp(-1e30, 1e30)", 0),
        ("u = u.clamp(-500, 500)", 1),
        ("u = u.clamp(-500, 500); assert u.shape[-1] == 9", 1),
    ],
)
@pytest.mark.parametrize("is_built_inside", [True, False])
def test_a_function_is_replaced_only_if_it_is_the_same(vendor, edit, clamps, is_built_inside):
    vendor({"ops/selective_scan_interface.py": SCAN.format(edit)})
    with stand_ins():
        from mamba_ssm import Mamba

        if not is_built_inside:  # as a plain import leaves it
            names = Mamba.forward.__globals__
            names["selective_scan_fn"] = names["selective_scan_fn"].original
    with rebound(net := Mamba()):
        graph = torch.export.export(net, (torch.randn(2, 9, 4),)).graph
    ops = Counter(str(node.target) for node in graph.nodes)
    assert (ops["ssmrt.selective_scan.default"], ops["aten.clamp.default"]) == (1, clamps)


def test_a_gpu_kernel_gets_its_stand_in_with_the_forks_defaults(vendor):
    vendor({"ops/triton/layer_norm.py": NORM.format(weight="weight", reference="weight")})
    x, weight = torch.randn(3, 8), torch.randn(8)
    with stand_ins():
        from mamba_ssm.ops.triton.layer_norm import rms_norm_fn
    torch.testing.assert_close(rms_norm_fn(x, weight, None), F.rms_norm(x, [8], weight, 0.5))


@pytest.mark.parametrize(
    ("weight", "reference", "evidence"),
    [
        ("1 + weight", "weight", "more than call its kernel"),
        ("weight", "1 + weight", "rms_norm_ref"),
    ],
)
def test_a_gpu_kernel_that_was_edited_is_refused_by_name(vendor, weight, reference, evidence):
    vendor({"ops/triton/layer_norm.py": NORM.format(weight=weight, reference=reference)})
    with stand_ins():
        from mamba_ssm.ops.triton.layer_norm import rms_norm_fn
    with pytest.raises(ExportError, match=rf"layer_norm\.rms_norm_fn needs a GPU.*{evidence}"):
        rms_norm_fn(torch.randn(3, 8), torch.randn(8), None)
