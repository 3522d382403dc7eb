"""Checkpoints as people really save them, and as they arrive damaged."""

import argparse
import json
import math
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ssmrt.models import CheckpointError, load
from ssmrt.models.loading import find_checkpoint, read_model
from tests.models import tiny_mamba_ssm, tiny_transformers
from tests.models.draws import token_ids
from tests.models.tiny_mamba_ssm import write

IDS = token_ids(1, 5)
IN_PROJ = "backbone.layers.1.mixer.in_proj.weight"


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    tiny_mamba_ssm.save("mamba2", folder)
    return load(folder)(IDS)


@pytest.fixture
def config():
    return tiny_mamba_ssm.build("mamba2")[0]


@pytest.fixture
def weights():
    return tiny_mamba_ssm.build("mamba2")[1]


def refused(source, *fragments, **options):
    with pytest.raises(CheckpointError) as caught:
        load(source, **options)
    message = str(caught.value)
    assert "\n" not in message
    assert [fragment for fragment in fragments if fragment not in message] == [], message


def renamed(weights, pattern, replacement):
    return {re.sub(pattern, replacement, name, count=1): value for name, value in weights.items()}


def without(weights, name):
    return {key: value for key, value in weights.items() if key != name}


def write_safetensors(folder, config, weights):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(without(weights, "lm_head.weight"), folder / "model.safetensors")
    return folder


def write_shards(folder, config, weights):
    (folder / "config.json").write_text(json.dumps(config))
    files = {name: f"pytorch_model-{i % 2 + 1}-of-2.bin" for i, name in enumerate(weights)}
    for file in set(files.values()):
        torch.save({name: weights[name] for name in files if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


STATE_DICTS = {
    "DataParallel": lambda w: renamed(w, "^", "module."),
    "compiled": lambda w: renamed(w, "^", "_orig_mod."),
    "both": lambda w: renamed(w, "^", "module._orig_mod."),
    "compiled layers": lambda w: renamed(w, r"(layers\.\d\.)", r"\1_orig_mod."),
    "Lightning": lambda w: {
        "state_dict": renamed(w, "^", "model."),
        "epoch": 3,
        "hyper_parameters": argparse.Namespace(lr=0.1, data=Path("data")),
        "scores": [np.float64(0.5), np.arange(3)],
    },
    "training loop": lambda w: {"model": w, "optimizer": {"state": {}}, "loss": torch.ones(())},
    "no head": lambda w: without(w, "lm_head.weight"),
    "only the head": lambda w: without(w, "backbone.embedding.weight"),
    "copied head": lambda w: {name: value.clone() for name, value in w.items()},
    "bare backbone": lambda w: renamed(without(w, "lm_head.weight"), "^backbone.", ""),
    "embeddings": lambda w: renamed(w, "embedding", "embeddings"),
    "float64": lambda w: {name: value.double() for name, value in w.items()},
    "parameters": lambda w: {name: torch.nn.Parameter(value) for name, value in w.items()},
    "strided": lambda w: w | {IN_PROJ: w[IN_PROJ].T.contiguous().T},
    "rotary buffer": lambda w: w | {"backbone.layers.0.mixer.rotary_emb.inv_freq": torch.ones(4)},
}


@pytest.mark.parametrize("form", STATE_DICTS)
def test_state_dict_loads_the_same_however_it_was_wrapped(
    form, config, weights, expected, tmp_path
):
    model = load(write(tmp_path, config, STATE_DICTS[form](weights)))
    assert torch.equal(model(IDS), expected)
    assert model.lm_head is None
    assert not any(p.requires_grad or not p.is_contiguous() for p in model.parameters())


def write_legacy_pickle(folder, config, weights):
    write(folder, config, {})
    torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    return folder


def write_under_another_name(folder, config, weights):
    (write(folder, config, weights) / "pytorch_model.bin").rename(folder / "epoch=3.ckpt")
    return folder


WRITERS = [write, write_safetensors, write_shards, write_legacy_pickle, write_under_another_name]


@pytest.mark.parametrize("writer", WRITERS)
def test_every_file_format_loads_the_same_from_an_odd_path(
    writer, config, weights, expected, tmp_path
):
    folder = tmp_path / "my modèl [v2] 100%"
    folder.mkdir()
    assert torch.equal(load(str(writer(folder, config, weights)))(IDS), expected)


@pytest.mark.parametrize(
    "limit", ["Infinity", '{"__float__": "Infinity"}', "null", "1e999", "1e308", "9" * 400]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_loads_the_same_however_it_was_written(
    limit, encoding, config, weights, expected, tmp_path
):
    config["ssm_cfg"] |= {"dt_limit": [0, "LIMIT"], "chunk_size": 7, "dt_min": 0.5, "d_ssm": None}
    config |= {"model_type": "mamba2", "notes": "entraîné", "d_model": 32.0}
    text = json.dumps(config, indent=2, ensure_ascii=False).replace('"LIMIT"', limit)
    write(tmp_path, config, weights)
    (tmp_path / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    model = load(tmp_path)
    assert model.config.blocks[0].mamba.dt_limit == (0, math.inf)
    assert torch.equal(model(IDS), expected)


def test_head_that_differs_from_its_tied_embedding_is_kept(config, weights, expected, tmp_path):
    model = load(write(tmp_path, config, weights | {"lm_head.weight": -weights["lm_head.weight"]}))
    assert torch.equal(model(IDS), -expected)
    assert "both are kept" in model.config.notes[0]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("writer", [write, write_safetensors, write_shards])
def test_for_export_matrices_stay_in_the_file(writer, config, weights, tmp_path):
    checkpoint = find_checkpoint(writer(tmp_path, config, weights))
    model = read_model(checkpoint, torch.float32, memory_mapped=True)
    lines = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line
    ]
    mapped = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    for name, weight in model.named_parameters():
        assert name.endswith(".A") or any(weight.data_ptr() in span for span in mapped), name


@pytest.mark.parametrize("writer", WRITERS)
def test_a_loaded_model_does_not_depend_on_its_files(writer, config, weights, expected, tmp_path):
    model = load(writer(tmp_path, config, weights))
    for path in tmp_path.iterdir():
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert torch.equal(model(IDS), expected)
    for path in tmp_path.iterdir():
        torch.save(model.state_dict(), path)
    assert torch.equal(model(IDS), expected)


@pytest.mark.parametrize("class_is_saved", [True, False])
@pytest.mark.parametrize("name", ["mamba", "llama-gelu"])
def test_a_backbone_does_not_get_a_tied_head(name, class_is_saved, tmp_path):
    tiny_transformers.build(name).base_model.save_pretrained(tmp_path)
    if not class_is_saved:
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(without(config, "architectures")))
    refused(tmp_path, "no language-model head")


@pytest.mark.parametrize(
    ("edit", "fragments"),
    [
        (lambda w: without(w, IN_PROJ), [IN_PROJ, "missing"]),
        (
            lambda w: without(w, "backbone.layers.0.mixer.A_log"),
            ["layers.0.mixer.A_log", "missing"],
        ),
        (lambda w: w | {IN_PROJ: w[IN_PROJ][:-1]}, [IN_PROJ, "(151, 32)", "(152, 32)"]),
        (lambda w: w | {IN_PROJ: w[IN_PROJ].T}, [IN_PROJ, "(32, 152)"]),
        (lambda w: w | {"lm_head.weight": torch.ones(3, 32)}, ["lm_head.weight", "(3, 32)"]),
        (lambda w: w | {IN_PROJ: w[IN_PROJ].to(torch.int8)}, [IN_PROJ, "int8"]),
        (lambda w: w | {IN_PROJ: w[IN_PROJ].to("meta")}, [IN_PROJ, "meta"]),
        (lambda w: w | {IN_PROJ[:-6] + "bias": torch.ones(152)}, ["unexpected", "in_proj.bias"]),
        (
            lambda w: w | {"backbone.layers.2.norm.weight": torch.ones(32)},
            ["unexpected", "layers.2"],
        ),
        (lambda w: w | {"lm_head.bias": torch.ones(112)}, ["unexpected", "lm_head.bias"]),
        (lambda w: w | {"_orig_mod." + IN_PROJ: w[IN_PROJ]}, ["same weight"]),
        (lambda w: w | {"lm_head.weight": w["lm_head.weight"].to_sparse()}, ["lm_head", "sparse"]),
        (lambda w: list(w.values()), ["no state dict"]),
    ],
)
def test_bad_tensor_is_named(edit, fragments, config, weights, tmp_path):
    refused(write(tmp_path, config, edit(weights)), *fragments)


def test_untied_model_needs_its_head(config, weights, tmp_path):
    write_safetensors(tmp_path, config | {"tie_embeddings": False}, weights)
    refused(tmp_path, "'lm_head.weight'", "missing")


def test_weight_beyond_fp16_is_refused_there_only(config, weights, tmp_path):
    weights[IN_PROJ][3, 3] = -1e5
    refused(write(tmp_path, config, weights), IN_PROJ, "overflows fp16", dtype=torch.float16)
    assert load(tmp_path, dtype=torch.bfloat16)(IDS).isfinite().all()


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.999])
def test_truncated_file_is_named(writer, kept, config, weights, tmp_path):
    path = max(writer(tmp_path, config, weights).iterdir(), key=os.path.getsize)
    os.truncate(path, int(kept * path.stat().st_size))
    refused(tmp_path, path.name, "truncated or damaged")


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("writer", [write, write_legacy_pickle])
def test_pickle_that_holds_code_is_refused_and_not_run(writer, config, weights, tmp_path):
    writer(tmp_path, config, weights | {"extra": MakesAFolder(tmp_path / "ran")})
    refused(tmp_path, "holds code", "mkdir")
    assert not (tmp_path / "ran").exists()


def test_a_file_of_weights_can_be_named(config, weights, expected, tmp_path):
    write(tmp_path, config, {name: 2 * value for name, value in weights.items()})
    (tmp_path / "snapshots").mkdir()
    torch.save({"state_dict": weights}, tmp_path / "snapshots" / "epoch=3.ckpt")
    save_file(
        {name: value.clone() for name, value in weights.items()}, tmp_path / "ema.safetensors"
    )
    for name in ("snapshots/epoch=3.ckpt", "ema.safetensors"):
        assert torch.equal(load(tmp_path / name)(IDS), expected)
    (tmp_path / "config.json").unlink()
    refused(tmp_path / "ema.safetensors", "no config.json beside")


def test_missing_or_wrong_files_say_what_is_needed(config, weights, tmp_path):
    refused(tmp_path / "absent", "no folder")
    refused(tmp_path, "no config.json")
    weights_file = write(tmp_path, config, weights) / "pytorch_model.bin"
    refused(tmp_path / "config.json", "is a file")
    weights_file.write_text("version https://git-lfs.github.com/spec/v1\n")
    refused(tmp_path, "git lfs pull")
    weights_file.unlink()
    refused(tmp_path, "no weights", "model.safetensors")
    (write_shards(tmp_path, config, weights) / "pytorch_model-2-of-2.bin").unlink()
    refused(tmp_path, "pytorch_model-2-of-2.bin", "missing")
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": {IN_PROJ: "../elsewhere.bin"}}))
    refused(tmp_path, "outside its folder")
    index.write_text("{}")
    refused(tmp_path, "no weight_map")
    for text, fragment in (('{"d_model": 3', "not valid JSON"), ("[]", "JSON object")):
        (tmp_path / "config.json").write_text(text)
        refused(tmp_path, "config.json", fragment)


@pytest.mark.parametrize(
    ("section", "changes", "fragments"),
    [
        (None, {"model_type": "gpt2"}, ["gpt2", *tiny_transformers.FAMILIES, "mamba_ssm"]),
        (None, {"quantization_config": {"bits": 4}}, ["quantization_config"]),
        (None, {"d_model": "wide"}, ['d_model is "wide"']),
        (None, {"n_layer": 10**12}, ["n_layer", "4096"]),
        (None, {"norm_epsilon": 1e-3}, ["norm_epsilon"]),
        (None, {"n_layer": 0}, ["n_layer"]),
        (None, {"rms_norm": "yes"}, ["rms_norm", "true or false"]),
        (None, {"ssm_cfg": []}, ["ssm_cfg", "object"]),
        (None, {"ssm_cfg": {"bimamba_type": "v2"}}, ["ssm_cfg.bimamba_type", "d_state"]),
        (None, {"attn_cfg": {"num_heads": 4}}, ["attn_cfg.causal", "not causal"]),
        ("ssm_cfg", {"layer": "Mamba4"}, ["Mamba4", "Mamba1, Mamba2, Mamba3"]),
        ("ssm_cfg", {"activation": "relu"}, ["ssm_cfg.activation"]),
        ("ssm_cfg", {"headdim": 7}, ["(64)", "headdim (7)"]),
        ("ssm_cfg", {"expand": 1e30}, ["ssm_cfg.expand"]),
        ("ssm_cfg", {"headdim": 1, "expand": 2**19, "ngroups": 2**24, "d_state": 2**24}, ["large"]),
        ("ssm_cfg", {"ngroups": 3}, ["groups (3)"]),
        ("ssm_cfg", {"dt_limit": [0.5, 0.1]}, ["dt_limit"]),
        ("ssm_cfg", {"dt_limit": [0, math.nan]}, ["dt_limit"]),
        ("ssm_cfg", {"layer": "Mamba3", "rope_fraction": 0.3}, ["rope_fraction", "0.5 and 1.0"]),
        ("attn_cfg", {"causal": False}, ["attn_cfg.causal", "not causal"]),
        ("attn_cfg", {"num_heads": None}, ["attn_cfg.num_heads"]),
        ("attn_cfg", {"num_heads_kv": 3}, ["key/value heads (3)"]),
        ("attn_cfg", {"rotary_emb_dim": 64}, ["rotary_emb_dim"]),
        ("attn_cfg", {"head_dim": 320}, ["320", "1 to 256"]),
        ("attn_cfg", {"window_size": 4}, ["attn_cfg.window_size"]),
    ],
)
def test_bad_mamba_ssm_config_is_named(section, changes, fragments, tmp_path):
    config, weights = tiny_mamba_ssm.build("attention")
    (config[section] if section else config).update(changes)
    refused(write(tmp_path, config, weights), *fragments)


@pytest.mark.parametrize(
    ("model_type", "changes", "fragments"),
    [
        (None, {"hidden_size": 32}, ["model_type", "supported families"]),
        ("mamba2", {"hidden_act": "gelu"}, ['hidden_act is "gelu"', "silu"]),
        ("llama", {"hidden_act": "mish"}, ["mish", "silu", "relu2"]),
        ("llama", {"rope_scaling": {"rope_type": "longrope"}}, ["longrope", "llama3", "yarn"]),
        ("llama", {"rope_scaling": {"type": "linear"}}, ["rope_scaling.factor is missing"]),
        ("llama", {"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ("llama", {"head_dim": 2**24}, ["16777216", "1 to 256"]),
        ("llama", {"is_causal": False}, ["is_causal"]),
        ("llama", {"sliding_window": 16}, ["sliding_window is 16", "2048 tokens"]),
        ("llama", {"attention_chunk_size": 16}, ["attention_chunk_size"]),
        ("mistral", {"sliding_window": 16, "use_sliding_window": False}, ["sliding_window is 16"]),
        ("mistral", {}, ["sliding_window is 4096", "null"]),
        ("qwen2", {"sliding_window": 16, "use_sliding_window": True}, ["sliding_window is 16"]),
        ("jamba", {"sliding_window": 4096}, ["sliding_window"]),
        ("llama", {"per_layer_config": {"1": {"head_dim": 8}}}, ["per_layer_config"]),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "mine.LoopedForCausalLM"}}, ["Looped"]),
        ("bamba", {"mamba_d_head": 3}, ["mamba_d_head", "64"]),
        ("jamba", {"num_experts_per_tok": 17}, ["17 of 16 experts"]),
        ("jamba", {"attn_layer_offset": 8}, ["attn_layer_offset"]),
        (
            "granitemoehybrid",
            {"layer_types": ["sliding_attention"]},
            ["sliding_attention", "mamba"],
        ),
        ("granitemoehybrid", {"layer_types": ["mamba"], "num_hidden_layers": 2}, ["1 layers"]),
        (
            "granitemoehybrid",
            {"layer_types": ["attention"], "position_embedding_type": "alibi"},
            ["alibi", "rope, nope"],
        ),
        ("falcon_h1", {"ssm_multipliers": [1, 2]}, ["ssm_multipliers", "5 numbers"]),
        ("nemotron_h", {"hybrid_override_pattern": "MX"}, ["'X'", "M, *, -, E"]),
        ("nemotron_h", {"mamba_hidden_act": "relu"}, ["mamba_hidden_act"]),
    ],
)
def test_bad_transformers_config_is_named(model_type, changes, fragments, weights, tmp_path):
    refused(write(tmp_path, {"model_type": model_type, **changes}, weights), *fragments)


def test_missing_expert_is_named(tmp_path):
    from safetensors.torch import load

    tiny_transformers.save("jamba", tmp_path)
    path, name = (
        tmp_path / "model.safetensors",
        "model.layers.0.feed_forward.experts.2.up_proj.weight",
    )
    save_file(without(load(path.read_bytes()), name), path)
    refused(tmp_path, name, "missing")
