"""The stand-in classes: upstream's weights load, and give upstream's results."""

import copy
import importlib
import pickle
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from ssmrt.export.mamba_stand_ins import stand_ins
from ssmrt.models import load
from tests.models import formulas, tiny_mamba_ssm
from tests.models.draws import randomise, token_ids
from tests.models.stepping import relative_error

pytestmark = pytest.mark.usefixtures("upstream")


def language_model(name):
    from mamba_ssm.models.config_mamba import MambaConfig
    from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel

    config, weights = tiny_mamba_ssm.build(name)
    model = MambaLMHeadModel(MambaConfig(**config))
    model.load_state_dict(weights)
    return model, partial(formulas.language_model, config=config), weights


def randomised(layer):
    randomise(layer.state_dict())
    return layer, formulas.under(layer.state_dict())


@pytest.mark.parametrize("name", tiny_mamba_ssm.VARIANTS)
@torch.no_grad()
def test_every_option_follows_the_formulas_whole_and_through_inference_params(name):
    from mamba_ssm.utils.generation import InferenceParams

    (model, formula, weights), ids = language_model(name), token_ids(2, 9)
    exact = formula(weights, input_ids=ids)
    assert relative_error(model(ids).logits, exact) < 1e-5
    params = InferenceParams(max_seqlen=9, max_batch_size=2)
    for _ in range(2):  # the second time, the cache holds stale state
        params.reset(9, 2)
        for piece in ids.split([2, 1, 5, 1], 1):
            start, logits = params.seqlen_offset, model(piece, inference_params=params).logits
            params.seqlen_offset += piece.shape[1]
            assert relative_error(logits, exact[:, start : params.seqlen_offset]) < 1e-5


@pytest.mark.parametrize("name", ["mamba1", "mamba2-partial", "mamba3-mimo", "attention-options"])
def test_gradients_follow_the_formulas(name):
    (model, formula, _), ids = language_model(name), token_ids(2, 6)
    weights = dict(model.named_parameters(remove_duplicate=False))
    ours, exact = (
        torch.autograd.grad(logits.square().sum(), list(model.parameters()))
        for logits in (model(ids).logits, formula(weights, input_ids=ids))
    )
    assert max(map(relative_error, ours, exact)) < 1e-3


@pytest.mark.parametrize("name", ["mamba1", "mamba2", "mamba3-mimo", "attention-options"])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float64, 1e-6), (torch.bfloat16, 6e-2)])
@torch.no_grad()
def test_a_converted_model_runs_in_its_type(name, dtype, limit):
    (model, formula, weights), ids = language_model(name), token_ids(2, 6)
    logits = model.to(dtype)(ids).logits
    assert logits.dtype == dtype
    assert relative_error(logits, formula(weights, input_ids=ids)) < limit


@pytest.mark.parametrize("name", ["mamba1", "mamba2", "hybrid", "mamba3_siso", "mamba3_mimo"])
def test_trained_checkpoint_generates_upstreams_tokens(name, checkpoint):
    from mamba_ssm import MambaLMHeadModel

    expected = {k: torch.tensor(v) for k, v in np.load(checkpoint(name) / "expected.npz").items()}
    text = torch.cat([expected["prompt_ids"], expected["greedy_ids"]], 1)
    model = MambaLMHeadModel.from_pretrained(checkpoint(name))
    assert torch.equal(model.generate(expected["prompt_ids"], text.shape[1]), text)


def test_sampling_filters_keep_the_likeliest_tokens():
    from mamba_ssm.utils.generation import sample

    logits = torch.tensor([0.05, 0.5, 0.15, 0.3]).log().expand(500, -1)
    kept = [
        ({"top_k": 2}, {1, 3}),
        ({"top_p": 0.9}, {1, 2, 3}),
        ({"min_p": 0.7}, {1}),
        ({}, {0, 1, 2, 3}),
    ]
    for options, tokens in kept:
        assert set(sample(logits, **{"top_k": 0} | options).tolist()) == tokens


def test_a_saved_model_is_a_checkpoint(tmp_path):
    (model, _, _), ids = language_model("attention"), token_ids(1, 5)
    model.save_pretrained(tmp_path)
    assert relative_error(load(tmp_path)(ids), model(ids).logits) < 1e-5


def test_trained_keyword_spotter_gives_its_authors_outputs(shared):
    from mamba_ssm import Mamba

    net = nn.ModuleDict(
        {"linear_in": nn.Linear(40, 64), "mamba": Mamba(64), "classifier": nn.Linear(64, 10)}
    )
    net.load_state_dict(load_file(shared / "real/mambalite_kws/weights.safetensors"))
    recorded = {
        k: torch.tensor(v) for k, v in np.load(shared / "real/mambalite_kws/io.npz").items()
    }
    with torch.no_grad():
        mixed = net.mamba(net.linear_in(recorded["input"]))
    assert (mixed - recorded["mamba_output"]).abs().max() < 2e-3
    assert (net.classifier(mixed.mean(1)) - recorded["output"]).abs().max() < 2e-4


@pytest.mark.parametrize("halving", [None, "if_divide_out", "if_devide_out"])
@torch.no_grad()
def test_vims_second_branch_reads_the_sequence_backwards(halving):
    from mamba_ssm.modules.mamba_simple import Mamba

    options = {halving: True} if halving else {}
    layer, w = randomised(Mamba(16, bimamba_type="v2", init_layer_scale=0.1, bias=True, **options))
    u = torch.randn(2, 9, 16)
    x, z = formulas.linear(w, "in_proj", u.double()).chunk(2, -1)
    y = formulas.mamba1_branch(w, x, z) + formulas.mamba1_branch(
        w, x.flip(1), z.flip(1), "_b"
    ).flip(1)
    exact = formulas.linear(w, "out_proj", y / 2 if halving else y) * w["gamma"]
    assert relative_error(layer(u), exact) < 1e-5
    layer.use_fast_path = False
    assert relative_error(layer(u), formulas.mamba1(w, u.double()) * w["gamma"]) < 1e-5


@torch.no_grad()
def test_videomamba_has_two_directions_and_segmamba_a_third_across_slices():
    from mamba_ssm import Mamba

    u, across = torch.randn(2, 12, 16), torch.tensor([0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11])
    backwards = torch.arange(11, -1, -1)
    for options, orders in (
        ({"bimamba": True}, {"_b": backwards}),
        ({"bimamba_type": "v3", "nslices": 3}, {"_b": backwards, "_s": across}),
    ):
        layer, w = randomised(Mamba(16, **options))
        x, z = formulas.linear(w, "in_proj", u.double()).chunk(2, -1)
        y = formulas.mamba1_branch(w, x, z)
        for suffix, order in orders.items():
            y[:, order] += formulas.mamba1_branch(w, x[:, order], z[:, order], suffix)
        assert relative_error(layer(u), formulas.linear(w, "out_proj", y)) < 1e-5
    with pytest.raises(ValueError, match="multiple of nslices"):
        layer(u[:, :11])


@torch.no_grad()
def test_vims_first_version_shares_all_but_A_between_directions():
    from mamba_ssm import Mamba

    (layer, w), u = randomised(Mamba(16, 4, bimamba_type="v1")), torch.randn(2, 9, 16)
    x, z = formulas.linear(w, "in_proj", u.double()).chunk(2, -1)
    x = F.silu(formulas.conv(w, "conv1d", x))
    dt, B, C = formulas.linear(w, "x_proj", x).flip(1).split([1, 4, 4], -1)
    dt = F.softplus(formulas.linear(w, "dt_proj", dt))
    y, _ = formulas.scan(x.flip(1), dt, -w["A_b_log"].exp(), B[:, :, None], C[:, :, None])
    backward = formulas.linear(w, "out_proj", (y.flip(1) + w["D"] * x) * F.silu(z))
    assert relative_error(layer(u), formulas.mamba1(w, u.double()) + backward) < 1e-5


@torch.no_grad()
def test_simple_mamba2_starts_from_its_learnt_state():
    from mamba_ssm.modules.mamba2_simple import Mamba2Simple

    options = {"d_state": 4, "headdim": 8, "ngroups": 2}
    layer, w = randomised(Mamba2Simple(16, learnable_init_states=True, **options))
    u = torch.randn(2, 9, 16)
    assert relative_error(layer(u), formulas.mamba2(w, u.double(), **options)) < 1e-5


@pytest.mark.parametrize("name", ["Mamba2", "Mamba3"])
@torch.no_grad()
def test_packed_sequences_equal_each_alone_and_leave_their_states(name):
    import mamba_ssm
    from mamba_ssm.utils.generation import InferenceParams

    layer, _ = randomised(getattr(mamba_ssm, name)(16, d_state=8, headdim=8, layer_idx=0))
    first, second = torch.randn(1, 3, 16), torch.randn(1, 7, 16)
    params, packed = InferenceParams(9, 2), torch.cat([first[:, :-1], second[:, :-1]], 1)
    bounds = {"seq_idx": torch.tensor([[0] * 2 + [1] * 6]), "cu_seqlens": torch.tensor([0, 2, 8])}
    exact = torch.cat([layer(first)[:, :-1], layer(second)[:, :-1]], 1)
    assert relative_error(layer(packed, **bounds), exact) < 1e-5
    assert relative_error(layer(packed, inference_params=params, **bounds), exact) < 1e-5
    params.seqlen_offset = 1
    stepped = layer(torch.cat([first[:, -1:], second[:, -1:]]), inference_params=params)
    assert relative_error(stepped, torch.cat([layer(first)[:, -1:], layer(second)[:, -1:]])) < 1e-5


@torch.no_grad()
def test_mamba3_built_for_an_older_release_keeps_its_softplus():
    with stand_ins(mamba3_decay="softplus"):
        from mamba_ssm import Mamba3

        layer, w = randomised(Mamba3(16, d_state=8, headdim=8))
    u = torch.randn(2, 5, 16)
    assert (
        relative_error(layer(u), formulas.mamba3(w, u.double(), headdim=8, decay="softplus")) < 1e-5
    )


@torch.no_grad()
def test_block_of_version_1_has_the_norm_in_third_place():
    from mamba_ssm.modules.mamba_simple import Block, Mamba
    from mamba_ssm.ops.triton.layernorm import RMSNorm

    (block, w), (x, residual) = (
        randomised(Block(16, Mamba, RMSNorm, True)),
        torch.randn(2, 2, 5, 16),
    )
    y, total = block(x, residual)
    exact = formulas.mamba1(formulas.under(w, "mixer."), formulas.norm(w, "norm", total.double()))
    assert torch.equal(total, x + residual)
    assert relative_error(y, exact) < 1e-5


def test_block_pickled_whole_by_version_1_lacks_newer_attributes_and_still_runs():
    from mamba_ssm.modules.mamba_simple import Block, Mamba
    from mamba_ssm.ops.triton.layernorm import RMSNorm

    block, x = Block(16, Mamba, RMSNorm), torch.randn(1, 5, 16)
    expected = block(x)[0], block.norm(x)
    del block.mlp, block.norm.drop
    del block.mixer.bimamba_type, block.mixer.if_divide_out, block.mixer.init_layer_scale
    torch.testing.assert_close((block(x)[0], block.norm(x)), expected)


def test_fresh_layer_is_initialised_to_train_and_survives_copying():
    from mamba_ssm import Mamba
    from mamba_ssm.models.mixer_seq_simple import _init_weights

    layer, u = Mamba(64, bias=True).apply(partial(_init_weights, n_layer=4)), torch.randn(1, 5, 64)
    dt = F.softplus(layer.dt_proj.bias)
    assert 0.00099 < dt.min() < 0.002 < 0.05 < dt.max() < 0.101
    assert not layer.in_proj.bias.any()
    assert 0.04 < layer.out_proj.weight.abs().max() <= (128 * 4) ** -0.5
    assert layer.A_log._no_weight_decay
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(u), layer(u))


@pytest.mark.parametrize(
    "path",
    [
        "mamba_simple.Mamba",
        "mamba2.Mamba2",
        "mamba2_simple.Mamba2Simple",
        "mamba3.Mamba3",
        "mha.MHA",
    ],
)
def test_unknown_fork_keyword_is_refused_by_name(path):
    module, name = path.split(".")
    with pytest.raises(TypeError, match=f"{name} got the unknown keyword 'scan_order'"):
        getattr(importlib.import_module(f"mamba_ssm.modules.{module}"), name)(64, 8, scan_order=5)


def test_unknown_fork_value_is_refused_by_name():
    from mamba_ssm import Mamba

    with pytest.raises(ValueError, match="bimamba_type='v4'"):
        Mamba(16, bimamba_type="v4")
