"""Stand-ins trace to our ops, one node a call, with batch and length left free."""

import runpy
import sys
from collections import Counter

import pytest
import torch
from torch import nn
from torch.export import Dim

from ssmrt.export.mamba_stand_ins import rebound, stand_ins
from tests.models import formulas
from tests.models.stepping import relative_error

FREE = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}


def traced(module, *args):
    """The traced module, and how often it calls each of our ops."""
    program = torch.export.export(module, args, dynamic_shapes=[FREE] * len(args))
    names = (str(node.target).split(".") for node in program.graph.nodes)
    return program.module(), Counter(name[1] for name in names if name[0] == "ssmrt")


@pytest.mark.usefixtures("upstream")
@torch.no_grad()
def test_each_layer_is_a_few_of_our_nodes_at_any_size():
    from mamba_ssm import Mamba, Mamba2, Mamba3
    from mamba_ssm.modules.mha import MHA

    model = nn.Sequential(
        Mamba(16, bimamba_type="v2"),
        Mamba2(16, d_state=4, headdim=8),
        Mamba3(16, d_state=8, headdim=8, is_mimo=True),
        MHA(16, 2, causal=True, rotary_emb_dim=4),
    )
    program, ops = traced(model, torch.randn(2, 5, 16))
    assert ops == {
        "selective_scan": 2,
        "depthwise_conv": 1,
        "causal_conv1d": 2,
        "ssd_scan": 1,
        "mamba3_scan": 1,
        "rms_norm": 3,
        "attention": 1,
    }
    x = torch.randn(3, 70, 16)
    assert relative_error(program(x), model(x)) < 1e-6


@pytest.mark.usefixtures("upstream")
@torch.no_grad()
def test_seq_idx_stays_an_input():
    from mamba_ssm.modules.mamba2_simple import Mamba2Simple

    layer = Mamba2Simple(16, d_state=4, headdim=8)
    program, _ = traced(layer, torch.randn(2, 5, 16), torch.zeros(2, 5, dtype=torch.int32))
    x, seq_idx = torch.randn(3, 7, 16), torch.tensor([[0, 0, 0, 1, 1, 1, 1]] * 3, dtype=torch.int32)
    assert (
        relative_error(program(x, seq_idx), torch.cat([layer(x[:, :3]), layer(x[:, 3:])], 1)) < 1e-5
    )


# An installed package whose kernels need a GPU, with causal_conv1d absent.
INSTALLED = {
    "selective_scan_cuda.py": "def fwd(*args):\n    raise RuntimeError('Expected u.is_cuda()')",
    "mamba_ssm/__init__.py": "",
    "mamba_ssm/ops/__init__.py": "",
    "mamba_ssm/ops/selective_scan_interface.py": """
def selective_scan_fn(*args, **kwargs):
    raise RuntimeError("Expected u.is_cuda()")
""",
    "mamba_ssm/layer.py": """
from torch import nn
from mamba_ssm.ops.selective_scan_interface import selective_scan_fn
causal_conv1d_fn = None

class Layer(nn.Module):
    def forward(self, u, weight, A, B):
        u = causal_conv1d_fn(u, weight)
        return selective_scan_fn(u, u, A, B, B, delta_softplus=True)
""",
    "their_model.py": """
from functools import partial
import selective_scan_cuda
import torch
from mamba_ssm.layer import Layer
from mamba_ssm.ops.selective_scan_interface import selective_scan_fn as scan

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.kept = Layer(), partial(scan, delta_softplus=True)

    def forward(self, x):
        u, A = x.mT, -torch.ones(4, 2)
        B = u[:, None, :2]
        raw, _ = selective_scan_cuda.fwd(u, u, A, B, B, None, None, None, True)
        named = scan(u, u, A, B, B, delta_softplus=True)
        return raw + named + self.kept(u, u, A, B, B) + self.layer(u, torch.ones(4, 1), A, B)
""",
}


@pytest.fixture
def built_on_the_real_package(tmp_path, monkeypatch):
    for name, text in INSTALLED.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield runpy.run_path(tmp_path / "their_model.py")["Net"]()
    for name in [name for name in sys.modules if name.startswith(("mamba_ssm", "selective_scan"))]:
        del sys.modules[name]


@pytest.mark.parametrize("surroundings", [torch.no_grad, stand_ins])
def test_model_built_on_the_real_package_is_rebound_and_then_restored(
    surroundings, built_on_the_real_package
):
    net, x = (
        built_on_the_real_package,
        torch.randn(3, 9, 4, generator=torch.Generator().manual_seed(0)),
    )
    with surroundings(), rebound(net):
        program, ops = traced(net, x[:2, :5].clone())
    B = x[:, :, None, :2].double()
    exact, _ = formulas.scan(x.double(), nn.functional.softplus(x), -torch.ones(4, 2), B, B)
    assert ops == {"selective_scan": 4, "causal_conv1d": 1}
    assert relative_error(program(x), 4 * exact.mT) < 1e-5
    with pytest.raises(RuntimeError, match="is_cuda"):
        net(x)
    assert sys.modules["mamba_ssm.layer"].causal_conv1d_fn is None


def test_a_real_kernel_in_a_closure_of_transformers_is_rebound_and_then_restored():
    def causal_conv1d_fn(*_):
        raise RuntimeError("needs a GPU")

    causal_conv1d_fn.__module__ = "causal_conv1d.causal_conv1d_interface"
    file = {"__name__": "transformers.models.toy", "convolve": lambda *a: causal_conv1d_fn(*a)}
    exec("def forward(self, x, weight): return convolve(x, weight)", file)
    net = type("Net", (torch.nn.Module,), {"forward": file["forward"]})()
    x, weight = torch.randn(1, 3, 5), torch.randn(3, 1)
    with rebound(net):
        torch.testing.assert_close(net(x, weight), x * weight)
    with pytest.raises(RuntimeError, match="needs a GPU"):
        net(x, weight)
