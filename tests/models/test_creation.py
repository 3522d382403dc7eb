"""`create`, `make_trainable` and `save`."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from ssmrt.export.mamba_stand_ins.language_model import MambaConfig, MambaLMHeadModel
from ssmrt.models import CheckpointError, create, load, make_trainable, save
from tests.models import formulas, tiny_mamba_ssm
from tests.models.draws import token_ids
from tests.models.stepping import relative_error

VARIANTS = pytest.mark.parametrize("name", tiny_mamba_ssm.VARIANTS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def written(model, folder):
    save(model, folder)
    return torch.load(folder / "pytorch_model.bin", weights_only=True)


def assert_same_distribution(found, expected, name):
    """Kolmogorov and Smirnov's test, at a level of about 1e-5. Constants must be equal."""
    found, expected = (u.detach().flatten().sort().values for u in (found, expected))
    if expected[0] == expected[-1]:
        torch.testing.assert_close(found, expected, msg=name)
        return
    both = torch.cat([found, expected])
    shares = [torch.searchsorted(u, both) / len(u) for u in (found, expected)]
    assert (shares[0] - shares[1]).abs().max() < 2.5 * math.sqrt(2 / len(found)), name


def as_upstream_draws(key, weights, config):
    """From torch's own layers and mamba_ssm's rules."""
    shape, options = weights[key].shape, config["ssm_cfg"]
    *_, module, leaf = key.split(".")
    if key == "lm_head.weight" and config.get("tie_embeddings", True):
        return weights["backbone.embedding.weight"]
    if module == "embedding":
        return 0.02 * torch.randn(shape)
    if module == "conv1d":
        channels, _, taps = weights[key.replace("bias", "weight")].shape
        return getattr(nn.Conv1d(channels, channels, taps, groups=channels), leaf)
    if key.endswith(("dt_bias", "dt_proj.bias")):
        return torch.empty(shape).uniform_(math.log(0.001), math.log(0.1)).exp().expm1().log()
    if leaf == "A_log":
        rates = torch.arange(1.0, shape[-1] + 1).expand(shape)
        return (rates if len(shape) == 2 else rates.clone().uniform_(1, 16)).log()
    if leaf == "weight" and len(shape) == 2:
        # By the layers alone, with or without MLPs: so mamba_ssm 2.3.2's MambaLMHeadModel ends up.
        shrink = math.sqrt(config["n_layer"]) if module in ("out_proj", "fc2") else 1
        return nn.Linear(shape[1], shape[0]).weight / shrink
    share = 1 / options.get("mimo_rank", 1)
    return torch.full(shape, {"bias": 0.0, "mimo_x": share, "mimo_o": share}.get(leaf, 1.0))


@VARIANTS
@pytest.mark.parametrize("maker", ["create", "stand-in"])
def test_a_new_model_has_upstreams_names_shapes_and_distributions(name, maker, tmp_path):
    config, layout = tiny_mamba_ssm.build(name)
    if maker == "create":
        weights = written(create(config), tmp_path)
    else:
        weights = MambaLMHeadModel(MambaConfig(**config)).state_dict()
    assert {k: v.shape for k, v in weights.items()} == {k: v.shape for k, v in layout.items()}
    for key, found in weights.items():
        assert_same_distribution(found, as_upstream_draws(key, weights, config), key)


@pytest.mark.parametrize("scheme", ["random", "constant"])
def test_mamba1s_options_draw_what_transformers_draws(scheme, tmp_path):
    ours = {"dt_min": 1e-3, "dt_max": 0.5, "dt_init_floor": 0.01, "dt_scale": 3, "dt_init": scheme}
    theirs = transformers.MambaConfig(
        hidden_size=256,
        num_hidden_layers=1,
        vocab_size=8,
        time_step_min=1e-3,
        time_step_max=0.5,
        time_step_floor=0.01,
        time_step_scale=3.0,
        time_step_init_scheme=scheme,
    )
    expected = transformers.MambaForCausalLM(theirs).state_dict()
    config = {"d_model": 256, "n_layer": 1, "vocab_size": 8, "ssm_cfg": ours}
    weights = written(create(config), tmp_path)
    for part in ("dt_proj.weight", "dt_proj.bias", "A_log", "D", "conv1d.weight"):
        key = f"backbone.layers.0.mixer.{part}"
        # Rounded, since the two differ in the last bit where the floor makes many values equal.
        assert_same_distribution(*(w[key].round(decimals=3) for w in (weights, expected)), key)


def test_mamba2s_ranges_are_followed():
    options = {"layer": "Mamba2", "headdim": 1, "conv_init": 0.01, "A_init_range": (2, 3)}
    model = create({"d_model": 256, "n_layer": 1, "vocab_size": 8, "ssm_cfg": options})
    mixer = model.blocks[0].mamba
    assert_same_distribution(mixer.A, -2 - torch.rand(512), "A")
    taps = mixer.conv1d.weight
    assert_same_distribution(taps, torch.empty_like(taps).uniform_(-0.01, 0.01), "conv1d")


@VARIANTS
def test_saving_gives_back_the_checkpoint_that_was_loaded(name, tmp_path):
    config, weights = tiny_mamba_ssm.save(name, tmp_path)
    model, ids = load(tmp_path), token_ids(1, 9)
    torch.testing.assert_close(written(model, tmp_path), weights)
    assert config.items() <= json.loads((tmp_path / "config.json").read_text()).items()
    torch.testing.assert_close(load(tmp_path)(ids), model(ids))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "pytorch_model.bin"]


@VARIANTS
def test_a_step_of_training_moves_the_saved_weights_as_the_float64_formulas_say(name, tmp_path):
    config, weights = tiny_mamba_ssm.save(name, tmp_path)
    model, ids = make_trainable(load(tmp_path)), token_ids(2, 9)

    def loss(logits):
        return F.cross_entropy(logits[:, :-1].mT, ids[:, 1:])

    loss(model(ids)).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    moved = written(model, tmp_path)

    leaves = {id(value): value.double().requires_grad_() for value in weights.values()}
    wide = {key: leaves[id(value)] for key, value in weights.items()}  # still tied
    loss(formulas.language_model(wide, config, ids)).backward()
    for key, leaf in wide.items():
        assert (leaf - moved[key] - leaf.grad).norm() < 1e-3 * leaf.grad.norm() + 1e-6, key
    assert relative_error(load(tmp_path)(ids), model(ids).detach()) < 1e-5


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"n_layers": 2}, "'n_layers'"),
        ({"d_model": torch.tensor(8)}, "plain JSON"),
        ({"ssm_cfg": {"dt_min": 0}}, "dt_min"),
        ({"ssm_cfg": {"dt_init": "normal"}}, "dt_init"),
        ({"ssm_cfg": {"layer": "Mamba2", "headdim": 8, "A_init_range": [0, 1]}}, "A_init_range"),
    ],
)
def test_a_bad_config_is_refused_by_name(change, words):
    with pytest.raises(CheckpointError, match=words):
        create({"d_model": 8, "n_layer": 1, "vocab_size": 8} | change)


def test_another_family_is_not_saved(tmp_path):
    config = transformers.MambaConfig(hidden_size=8, num_hidden_layers=1, vocab_size=8)
    transformers.MambaForCausalLM(config).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="a mamba model cannot be saved"):
        save(load(tmp_path), tmp_path / "copy")


def test_weights_that_would_hide_the_new_ones_are_refused(tmp_path):
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(CheckpointError, match="would be loaded in place"):
        save(create(tiny_mamba_ssm.build("mamba2")[0]), tmp_path)


def test_a_failed_save_keeps_the_old_checkpoint(tmp_path, monkeypatch):
    config, _ = tiny_mamba_ssm.save("mamba2", tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("pathlib.Path.write_text", full_disk)
    with pytest.raises(CheckpointError, match="No space left"):
        save(create(config), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
