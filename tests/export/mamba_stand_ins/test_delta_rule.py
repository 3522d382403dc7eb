import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ssmrt.export import export
from tests.export.agreement import BATCH_AND_LENGTH, Lambda, assert_agrees
from tests.export.streaming.test_streams import assert_streams


@pytest.fixture
def fla(upstream):
    import fla.ops.gated_delta_rule

    return fla.ops.gated_delta_rule


def draw(batch=2, length=70):
    q, k = torch.randn(2, batch, length, 2, 6)
    gates = torch.randn(2, batch, length, 4)
    return q, k, torch.randn(batch, length, 4, 5), *gates, torch.randn(batch, 4, 6, 5)


def recurrence(q, k, v, g, beta, S, scale=6**-0.5):
    """In float64, on fla's state of (key_dim, value_dim). `g` has an axis for key_dim."""
    q, k = (F.normalize(u.double(), dim=-1).repeat_interleave(2, 2) for u in (q, k))
    S, outputs = S.double(), []
    for t in range(q.shape[1]):
        S = S * g[:, t, :, :, None].exp()
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], S)
        S = S + torch.einsum("bh,bhk,bhv->bhkv", beta[:, t].double(), k[:, t], error)
        outputs.append(scale * torch.einsum("bhk,bhkv->bhv", q[:, t], S))
    return torch.stack(outputs, 1).float(), S.float()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"])
def test_each_way_to_give_the_gates_and_the_state(fla, name):
    rule, (q, k, v, a, b, S) = getattr(fla, name), draw()
    A_log, dt_bias = torch.randn(2, 4)
    g, beta = -A_log.exp() * F.softplus(a + dt_bias), 2 * b.sigmoid()
    y, final = recurrence(q, k, v, g[..., None], beta, S, 0.3)
    always = {"scale": 0.3, "output_final_state": True}

    unit_q, unit_k = (F.normalize(u, dim=-1) for u in (q, k))
    assert_close(rule(unit_q, unit_k, v, g=g, beta=beta, initial_state=S, **always), (y, final))
    fused = {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    fused |= {"use_gate_in_kernel": True, "A_log": A_log, "dt_bias": dt_bias}
    fused |= {"allow_neg_eigval": True, "state_v_first": True}
    assert_close(rule(q, k, v, g=a, beta=b, initial_state=S.mT, **fused, **always), (y, final.mT))
    assert rule(unit_q, unit_k, v, g=g, beta=beta)[1] is None


def test_cu_seqlens_keeps_sequences_apart(fla):
    q, k, v, a, b, S = draw()
    tokens = q, k, v, -a.abs(), b.sigmoid()
    y, final = fla.chunk_gated_delta_rule(
        *(u.flatten(0, 1)[None] for u in tokens),
        initial_state=S,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=torch.tensor([0, 70, 140]),
    )
    assert_close((y.view_as(v), final), recurrence(q, k, v, -a.abs()[..., None], b.sigmoid(), S))


def test_a_decay_for_each_key_channel_and_no_beta(fla):
    q, k, v, a, _, S = draw()
    gk = -torch.rand(*a.shape, 6)
    y, _ = fla.fused_recurrent_gated_delta_rule(
        q, k, v, -a.abs(), gk, initial_state=S, use_qk_l2norm_in_kernel=True
    )
    assert_close(y, recurrence(q, k, v, gk - a.abs()[..., None], torch.ones_like(a), S)[0])


def test_an_option_that_changes_the_result_is_refused_by_name(fla):
    q, k, v, a, b, _ = draw()
    with pytest.raises(NotImplementedError, match="has no gv"):
        fla.fused_recurrent_gated_delta_rule(q, k, v, gv=v)
    with pytest.raises(NotImplementedError, match="has no head_first"):
        fla.chunk_gated_delta_rule(q, k, v, a, b, head_first=True)


def test_a_layer_exports_as_one_node_and_streams(fla, path):
    def forward(self, x):
        q, k, v, gates = self.project(x).unflatten(-1, (4, 2, 8)).unbind(2)
        g, beta = -F.softplus(gates[..., 0]), gates[..., 1].sigmoid()
        return fla.chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)[0]

    layer, x = Lambda(forward, project=nn.Linear(5, 64)), torch.randn(3, 90, 5)
    report = export(layer, x[:2, :9], path, dynamic_shapes=[BATCH_AND_LENGTH])
    assert report.ops == {"GatedDeltaRule": 1} and report.independent_rows
    assert_agrees(path, layer, x)
    export(layer, x[:2, :9], path, dynamic_shapes=[BATCH_AND_LENGTH], stream=True)
    assert_streams(path, layer, x, [1, 70, 19])


def test_the_rule_without_a_gate_does_not_decay(upstream):
    from fla.ops.delta_rule import chunk_delta_rule

    q, k, v, a, b, S = draw()
    actual = chunk_delta_rule(q, k, v, b.sigmoid(), None, S, True, True)
    assert_close(actual, recurrence(q, k, v, torch.zeros_like(a)[..., None], b.sigmoid(), S))
