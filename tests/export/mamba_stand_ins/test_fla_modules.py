"""What fla's layers put around the delta rule, against plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("upstream")


def rms(x, eps=1e-5):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


@torch.no_grad()
def test_the_short_convolution_continues_from_its_cache_and_keeps_sequences_apart():
    from fla.modules import ShortConvolution
    from fla.modules.convolution import causal_conv1d_update

    conv, (x, residual) = ShortConvolution(6, 4, bias=True), torch.randn(2, 2, 9, 6)
    whole = F.silu(F.conv1d(F.pad(x.mT, (3, 0)), conv.weight, conv.bias, groups=6)).mT
    assert_close(conv(x, residual), (whole + residual, None))

    first, cache = conv(x[:, :2], output_final_state=True)
    assert_close(conv(x[:, 2:], cache=cache)[0], whole[:, 2:])
    second, cache = conv(x[:, 2:8], cache=cache, output_final_state=True)
    assert_close(cache, x[:, 4:8].mT)
    last, _ = causal_conv1d_update(x[:, 8:], cache, None, conv.weight[:, 0], conv.bias, "silu")
    assert_close(torch.cat([first, second, last], 1), whole)
    packed, _ = conv(x.flatten(0, 1)[None], cu_seqlens=torch.tensor([0, 9, 18]))
    assert_close(packed.view_as(whole), whole)


@torch.no_grad()
def test_each_norm_adds_then_normalises_then_gates():
    from fla.modules import FusedRMSNormGated, RMSNorm
    from fla.modules.l2norm import l2norm
    from fla.modules.layernorm import group_norm

    x, gate, residual = torch.randn(3, 2, 5, 8)
    total, weight = x + residual, torch.randn(8)
    norms = RMSNorm(8), FusedRMSNormGated(8), FusedRMSNormGated(8, activation="sigmoid")
    for norm in norms:
        norm.load_state_dict({"weight": weight})
    assert_close(norms[0](x, residual, prenorm=True), (rms(total) * weight, total))
    assert_close(norms[1](x, gate), rms(x) * weight * F.silu(gate))
    assert_close(norms[2](x, gate, residual, True), (rms(total) * weight * gate.sigmoid(), total))
    grouped = F.group_norm(total.flatten(0, 1), 2, weight).view_as(x)
    assert_close(group_norm(x, weight, None, residual, num_groups=2), grouped)
    assert_close(l2norm(x), F.normalize(x, dim=-1))
