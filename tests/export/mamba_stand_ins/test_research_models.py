"""Small models that make the calls which published research code makes, exported unedited.

Each is imported inside `stand_ins()` and exported outside it. `exact` is its float64 formula.
"""

import runpy
from collections import Counter

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from ssmrt.export import export, stand_ins
from ssmrt.runtime import Session
from tests.models import formulas
from tests.models.draws import randomise
from tests.models.stepping import relative_error

# As Vim: the forked Mamba, in a block of the model's own around the fused norm.
BIDIRECTIONAL = """
from torch import nn
from mamba_ssm.modules.mamba_simple import Mamba
from mamba_ssm.ops.triton.layer_norm import RMSNorm, rms_norm_fn
from mamba_ssm.utils.generation import GenerationMixin
from mamba_ssm.utils.hf import load_config_hf, load_state_dict_hf

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.mixer = Mamba(8, d_state=4, layer_idx=0, bimamba_type="v2", if_devide_out=True)
        self.norm = RMSNorm(8, eps=1e-5)

    def forward(self, x):
        y, norm = self.mixer(x, inference_params=None), self.norm
        return rms_norm_fn(y, norm.weight, norm.bias, eps=norm.eps, residual=x, prenorm=False)
"""


def bidirectional(w, u):
    m = formulas.under(w, "mixer.")
    x, z = formulas.linear(m, "in_proj", u).chunk(2, -1)
    y = formulas.mamba1_branch(m, x, z) + formulas.mamba1_branch(
        m, x.flip(1), z.flip(1), "_b"
    ).flip(1)
    return formulas.norm(w, "norm", u + formulas.linear(m, "out_proj", y / 2))


# As VMamba: Triton at import, a CUDA device guard, and the compiled scan in an autograd Function.
FOUR_DIRECTIONS = """
import selective_scan_cuda_oflex
import torch
import triton

@triton.jit
def unused_on_the_cpu(pointer): ...

class Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *inputs):
        out, x, *rest = selective_scan_cuda_oflex.fwd(*inputs, True, 1, True)
        ctx.save_for_backward(*inputs, x)
        return out

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.A_log = torch.nn.Parameter(torch.empty(12, 2))
        self.D, self.dt_bias = (torch.nn.Parameter(torch.empty(12)) for _ in range(2))

    def forward(self, image):
        batch, channels, height, width = image.shape
        with torch.cuda.device(image.device):
            orders = image.new_empty(batch, 4, channels, height * width)
            orders[:, 0], orders[:, 1] = image.flatten(2), image.mT.flatten(2)
            orders[:, 2:] = orders[:, :2].flip(-1)
        u, A = orders.view(batch, -1, height * width), -self.A_log.exp()
        y = Scan.apply(u, u, A, orders[:, :, :2], orders[:, :, 1:], self.D, self.dt_bias)
        return y.view(batch, -1, height, width)
"""


def four_directions(w, image):
    rows, columns = image.flatten(2).mT, image.mT.flatten(2).mT
    orders = torch.stack([rows, columns, rows.flip(1), columns.flip(1)], 2)
    x = orders.flatten(2)
    y, _ = formulas.scan(
        x, F.softplus(x + w["dt_bias"]), -w["A_log"].exp(), orders[..., :2], orders[..., 1:]
    )
    return (y + w["D"] * x).mT.unflatten(-1, image.shape[2:])


# As MambaVision: a convolution that is not causal, einops, and dt's bias applied twice.
SAME_PADDING = """
import torch
from einops import rearrange
from mamba_ssm.ops.selective_scan_interface import selective_scan_fn
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(8, 8, 3, padding="same", groups=8, bias=False)
        self.x_proj, self.dt_proj = nn.Linear(8, 9, bias=False), nn.Linear(1, 8)
        self.A_log = nn.Parameter(torch.empty(8, 4))

    def forward(self, u):
        x = nn.functional.silu(self.conv(rearrange(u, "b l d -> b d l")))
        dt, B, C = self.x_proj(rearrange(x, "b d l -> (b l) d")).split([1, 4, 4], -1)
        dt, length = self.dt_proj(dt), u.shape[1]
        dt, B, C = (rearrange(m, "(b l) n -> b n l", l=length) for m in (dt, B, C))
        return selective_scan_fn(
            x, dt, -self.A_log.exp(), B, C, z=None, delta_bias=self.dt_proj.bias.float(),
            delta_softplus=True, return_last_state=None,
        )
"""


def same_padding(w, u):
    x = F.silu(F.conv1d(u.mT, w["conv.weight"], padding=1, groups=8)).mT
    dt, B, C = formulas.linear(w, "x_proj", x).split([1, 4, 4], -1)
    dt = F.softplus(formulas.linear(w, "dt_proj", dt) + w["dt_proj.bias"])
    return formulas.scan(x, dt, -w["A_log"].exp(), B[:, :, None], C[:, :, None])[0].mT


# As SEMamba: version 1's Block, on flipped input, with one axis folded into the batch.
FOLDED_BATCH = """
from functools import partial
from mamba_ssm.models.mixer_seq_simple import _init_weights
from mamba_ssm.modules.mamba_simple import Block, Mamba
from mamba_ssm.ops.triton.layernorm import RMSNorm
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block(8, partial(Mamba, d_state=4), norm_cls=partial(RMSNorm, eps=1e-5))
        self.apply(partial(_init_weights, n_layer=1))

    def forward(self, x):
        batch, bins, frames, channels = x.size()
        y, residual = self.block(x.view(batch * bins, frames, channels).flip(1), None)
        return (y + residual).flip(1).view(batch, bins, frames, channels)
"""


def folded_batch(w, x):
    u = formulas.norm(w, "block.norm", x.flatten(0, 1).flip(1))
    return x + formulas.mamba1(formulas.under(w, "block.mixer."), u).flip(1).view_as(x)


@pytest.mark.parametrize(
    ("source", "exact", "traced_shape", "other_shape", "scan"),
    [
        pytest.param(
            BIDIRECTIONAL,
            bidirectional,
            (2, 5, 8),
            (3, 33, 8),
            "DirectionalScan",
            id="bidirectional",
        ),
        pytest.param(
            FOUR_DIRECTIONS,
            four_directions,
            (2, 3, 4, 5),
            (1, 3, 7, 6),
            "SelectiveScan",
            id="four directions",
        ),
        pytest.param(
            SAME_PADDING, same_padding, (2, 5, 8), (1, 20, 8), "SelectiveScan", id="same padding"
        ),
        pytest.param(
            FOLDED_BATCH,
            folded_batch,
            (2, 3, 5, 8),
            (3, 4, 11, 8),
            "SelectiveScan",
            id="folded batch",
        ),
    ],
)
def test_exported_file_follows_the_formula_at_other_sizes(
    source, exact, traced_shape, other_shape, scan, tmp_path
):
    (tmp_path / "theirs.py").write_text(source)
    with stand_ins():
        net = runpy.run_path(tmp_path / "theirs.py")["Net"]()
    randomise(net.state_dict())
    torch.manual_seed(0)
    free = {i: Dim(f"size{i}") for i, size in enumerate(traced_shape) if size != other_shape[i]}
    path = tmp_path / "net.onnx"
    export(net, (torch.randn(traced_shape),), path, input_names=["x"], dynamic_shapes=[free])

    x = torch.randn(other_shape)
    (y,) = Session(path, device="cpu").run({"x": x.numpy()}).values()
    assert relative_error(y, exact(formulas.under(net.state_dict()), x.double())) < 1e-5
    assert Counter(node.op_type for node in onnx.load(path).graph.node)[scan] == 1
