import json
from statistics import median

import pytest
import torch
from safetensors.torch import load_file, save_file

from ssmrt.models import load
from tests.models import tiny_transformers
from tests.models.draws import token_ids
from tests.models.stepping import relative_error, stepped_logits
from tests.models.tiny_transformers import FAMILIES, VARIANTS, reference_logits


@pytest.mark.parametrize("name", VARIANTS)
def test_family_equals_transformers_whole_split_and_token_by_token(name, tmp_path):
    theirs, ids = tiny_transformers.save(name, tmp_path), token_ids(2, 70)
    ours, expected = load(tmp_path), reference_logits(theirs, ids)
    assert ours.config.family == theirs.config.model_type
    assert relative_error(ours(ids), expected) < 1e-5
    for piece, lengths in ((33, (70, 40)), (1, (12, 5))):
        sequences = [row[:length] for row, length in zip(ids, lengths, strict=True)]
        for logits, row in zip(stepped_logits(ours, sequences, piece), expected, strict=True):
            assert relative_error(logits, row[: len(logits)]) < 1e-5


@pytest.mark.parametrize("name", FAMILIES)
def test_family_from_shards_is_as_exact_in_bf16_as_transformers(name, tmp_path):
    theirs, ids = tiny_transformers.save(name, tmp_path, max_shard_size="20KB"), token_ids(1, 24)
    assert (tmp_path / "model.safetensors.index.json").exists()
    (logits,) = stepped_logits(load(tmp_path, dtype=torch.bfloat16), ids, piece=16)
    exact = reference_logits(theirs, ids)[0]
    rounded = reference_logits(theirs.bfloat16(), ids)[0]
    # The median over tokens, since rounding may send one or two to another expert.
    ours, peers = (median(map(relative_error, x, exact)) for x in (logits, rounded))
    assert ours < 1.5 * peers


@pytest.mark.parametrize("name", FAMILIES)
def test_state_dict_as_it_is_in_memory_loads_with_default_keys_left_out(name, tmp_path):
    theirs, ids = tiny_transformers.build(name), token_ids(1, 9)
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    config, defaults = theirs.config.to_dict(), type(theirs.config)().to_dict()
    config = {k: v for k, v in config.items() if k == "model_type" or v != defaults.get(k, ...)}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert relative_error(load(tmp_path)(ids), reference_logits(theirs, ids)) < 1e-5


def _old_nemotron(config):
    del config["layers_block_type"]
    config["hybrid_override_pattern"] = "EM*"
    config["mamba_n_groups"] = config.pop("n_groups")
    config["mamba_dt_limit"] = config.pop("time_step_limit")
    config["mamba_d_conv"], config["conv_kernel"] = config["conv_kernel"], 7
    config["attention_head_dim"] = config.pop("head_dim")


def _old_rope(config):
    scaling = config.pop("rope_parameters")
    config["rope_theta"] = scaling.pop("rope_theta")
    scaling["type"] = scaling.pop("rope_type")
    config["rope_scaling"] = None if scaling["type"] == "default" else scaling


def _old_layer_types(config):
    config["layer_types"] = ["mamba", "attention"]


def _old_lfm2(config):
    del config["layer_types"], config["rope_parameters"]
    config.update(full_attn_idxs=[1], block_ff_dim=48, intermediate_size=7)


def _converted_from_mamba_ssm(config):
    config.update(d_model=32, n_layer=2, d_inner=64, ssm_cfg={}, pad_vocab_size_multiple=8)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("nemotron_h-latent", _old_nemotron),
        ("llama-llama3", _old_rope),
        ("bamba", _old_rope),
        ("falcon_h1", _old_rope),
        ("granitemoehybrid", _old_layer_types),
        ("mamba", _converted_from_mamba_ssm),
        ("lfm2", _old_lfm2),
    ],
)
def test_older_spellings_of_a_config_load_the_same(name, edit, tmp_path):
    tiny_transformers.save(name, tmp_path)
    expected = load(tmp_path).config
    config = json.loads((tmp_path / "config.json").read_text())
    edit(config)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert load(tmp_path).config == expected


def test_olmos_convolution_loads_from_the_three_tensors_that_its_authors_store(tmp_path):
    theirs, ids = tiny_transformers.save("olmo_hybrid", tmp_path), token_ids(1, 9)
    stored = load_file(tmp_path / "model.safetensors")
    parts = theirs.model.layers[0].linear_attn.conv1d.weight.split([24, 24, 40])
    for name, part in zip("qkv", parts, strict=True):
        stored[f"model.layers.0.linear_attn.{name}_conv1d.weight"] = part.clone()
    save_file(stored, tmp_path / "model.safetensors")
    assert relative_error(load(tmp_path)(ids), reference_logits(theirs, ids)) < 1e-5


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"sliding_window": None}),
        ("llama", {"sliding_window": 2048}),
        ("qwen2", {"sliding_window": 16, "use_sliding_window": False}),
        ("qwen3", {"sliding_window": 16, "use_sliding_window": True, "max_window_layers": 2}),
        ("mistral", {"attention_bias": True}),
        ("mamba", {"sliding_window": 16}),
        ("nemotron_h", {"auto_map": {"AutoModelForCausalLM": "modeling.NemotronHForCausalLM"}}),
    ],
)
def test_a_key_that_changes_nothing_is_accepted(name, changes, tmp_path):
    tiny_transformers.save(name, tmp_path)
    expected = load(tmp_path).config
    edit_config(tmp_path, **changes)
    assert load(tmp_path).config == expected


@pytest.mark.parametrize(
    ("rope", "top_level", "context"),
    [
        ({"type": "linear", "factor": 4.0}, {}, 256),
        ({"type": "yarn", "factor": 4.0}, {}, 256),
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}, {}, 64),
        ({"type": "yarn", "factor": None, "original_max_position_embeddings": 16}, {}, 64),
        (
            {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
            {"original_max_position_embeddings": 48},
            192,
        ),
        ({"type": "dynamic", "factor": 4.0}, {}, 64),
    ],
)
def test_scaled_rotary_equals_transformers_over_its_context(rope, top_level, context, tmp_path):
    from transformers import AutoModelForCausalLM

    tiny_transformers.save("llama", tmp_path)
    edit_config(tmp_path, rope_scaling=rope, max_position_embeddings=64, **top_level)
    ours, ids = load(tmp_path), token_ids(1, context)
    assert ours.config.context_limit == context
    expected = reference_logits(AutoModelForCausalLM.from_pretrained(tmp_path), ids).detach()
    assert relative_error(ours(ids), expected) < 1e-5


def test_shared_transformer_is_one_set_of_tensors(tmp_path):
    theirs = tiny_transformers.save("zamba2", tmp_path)
    ours = load(tmp_path)
    assert sum(p.numel() for p in ours.parameters()) == theirs.num_parameters()
