"""A function that has a known name and computes something else is traced as it is."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from ssmrt.export.tracing.patches import substituted
from tests.export.agreement import Lambda

METHOD = """
def selective_scan(self, u, delta, A, B, C, D):
    h, ys = torch.zeros(len(u), *A.shape), []
    for t in range(u.shape[1]):
        d = delta[:, t, :, None]
        {}
        h = torch.exp(d * A) * h + d * B[:, t, None] * u[:, t, :, None]
        ys.append((h * C[:, t, None]).sum(-1))
    return torch.stack(ys, 1) + u * D
"""


def blocks(edit, *limits):
    def forward(self, x):
        A, D = -torch.ones(4, 2), torch.ones(4)
        return self.selective_scan(x, F.softplus(x), A, x[..., :2], C=x[..., 2:], D=D)

    names = {"torch": torch}
    exec(METHOD.format(edit), names)
    kind = type(
        "Block", (nn.Module,), {"forward": forward, "selective_scan": names["selective_scan"]}
    )
    made = [kind() for _ in limits]
    for block, limit in zip(made, limits, strict=True):
        block.limit, block.seen = limit, []
    return nn.Sequential(*made)


def our_ops(module, *args):
    with substituted(module):
        graph = torch.export.export(module, args).graph
    names = (str(node.target).split(".") for node in graph.nodes)
    return Counter(name[1] for name in names if name[0].startswith("ssmrt"))


@pytest.mark.parametrize(
    "edit",
    [
        "h = h.clamp(-65504, 65504)",
        "d = d.clamp(min=1e-4)",
        "d = d.clamp(max=100)",
        "d = d.abs()",
        "h = h * (t != 4096)",
        "self.limit = t",
        "self.seen.append(t)",
    ],
)
def test_a_scan_method_that_differs_only_at_the_extremes_or_keeps_a_state_stays(edit):
    assert our_ops(blocks(edit, None), torch.randn(1, 2, 4)) == {}


def test_each_block_is_judged_with_its_own_settings():
    net = blocks("h = h.clamp(max=self.limit) if self.limit else h", None, 20, None)
    assert our_ops(net, torch.randn(1, 2, 4)) == {"selective_scan": 2}


def test_a_parallel_scan_that_clamps_its_decays_stays():
    class PScan(torch.autograd.Function):
        @staticmethod
        def forward(ctx, A_in, X_in):
            states = [X_in[:, 0]]
            for t in range(1, X_in.shape[1]):
                states.append(A_in[:, t].clamp(max=0.999) * states[-1] + X_in[:, t])
            return torch.stack(states, 1)

    assert our_ops(Lambda(lambda _, x: PScan.apply(x, x)), torch.rand(1, 3, 2, 2)) == {}


def test_a_scan_of_transformers_that_the_user_has_patched_stays(monkeypatch):
    from transformers.models.mamba import modeling_mamba

    stock = modeling_mamba.mamba_selective_scan
    monkeypatch.setattr(
        modeling_mamba, "mamba_selective_scan", lambda x, *a, **k: stock(x.clamp(-99, 99), *a, **k)
    )
    mixer = modeling_mamba.MambaMixer(transformers.MambaConfig(hidden_size=8), 0).eval()
    assert our_ops(mixer, torch.randn(1, 2, 8)) == {}


def test_multihead_attention_stays_if_pytorchs_attention_has_been_replaced(monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, k, v, *_: q @ k.mT @ v)
    module = Lambda(
        lambda self, x: self.layer(x, x, x, need_weights=False)[0],
        layer=nn.MultiheadAttention(8, 2),
    )
    assert our_ops(module.eval(), torch.randn(3, 1, 8)) == {}
