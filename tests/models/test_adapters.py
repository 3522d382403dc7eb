"""LoRA adapters that PEFT saved, held to PEFT's own forward pass."""

import json
import shutil
import warnings

import pytest
import torch

from ssmrt.models import load
from tests.models import tiny_transformers
from tests.models.draws import token_ids
from tests.models.stepping import relative_error
from tests.models.test_checkpoint_files import refused

IDS = token_ids(1, 12)
ATTENTION = ["q_proj", "v_proj"]
TIED = "llama-gelu"


def save_adapter(name, folder, added_tokens=0, **options):
    """Writes `folder`/base and `folder`/adapter, and returns PEFT's logits."""
    import peft

    base = tiny_transformers.save(name, folder / "base")
    base.name_or_path = str(folder / "base")
    torch.manual_seed(0)
    if added_tokens:
        base.resize_token_embeddings(base.config.vocab_size + added_tokens, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **options)).eval()
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(0.1 * torch.randn_like(weight))
        model.save_pretrained(folder / "adapter")
        return tiny_transformers.reference_logits(model, IDS)


def edit_adapter(folder, **changes):
    path = folder / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mamba", {"target_modules": ["in_proj", "x_proj", "embeddings"]}),
        ("falcon_h1", {"target_modules": ["in_proj", "k_proj", "gate_proj"]}),
        ("nemotron_h", {"target_modules": ["in_proj", "q_proj"]}),
        ("granitemoehybrid-dense", {"target_modules": ["in_proj", "input_linear"]}),
        ("zamba2", {"target_modules": ["in_proj"]}),
        ("lfm2", {"target_modules": "all-linear"}),
        ("qwen3_5", {"target_modules": ["in_proj_qkv", "in_proj_a", "q_proj"]}),
        ("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "q_proj"]}),
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"target_modules": ATTENTION, "use_dora": True}),
        ("llama", {"target_modules": ATTENTION, "lora_bias": True}),
        ("llama", {"target_modules": ATTENTION, "bias": "all"}),
        (
            "llama",
            {
                "target_modules": ATTENTION,
                "rank_pattern": {"v_proj": 2},
                "alpha_pattern": {r"1\.self_attn\.q_.*": 20, "^model.layers.0.self_attn.v_proj": 1},
            },
        ),
        ("llama", {"target_modules": ATTENTION, "modules_to_save": ["norm", "lm_head"]}),
        ("llama", {"target_modules": ATTENTION, "added_tokens": 3}),
        (TIED, {"target_modules": ["lm_head"]}),
        (TIED, {"target_modules": ["embed_tokens"], "added_tokens": 3}),
        (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        (TIED, {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"]}),
        (
            TIED,
            {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"], "added_tokens": 3},
        ),
        (
            TIED,
            {
                "target_modules": ATTENTION,
                "modules_to_save": ["embed_tokens"],
                "ensure_weight_tying": True,
            },
        ),
    ],
)
def test_a_merged_adapter_equals_peft(name, options, tmp_path):
    expected = save_adapter(name, tmp_path, **options)
    assert relative_error(load(tmp_path / "adapter")(IDS), expected) < 1e-5


def test_an_adapter_is_found_beside_its_base_and_after_both_have_moved(tmp_path):
    expected = save_adapter("llama", tmp_path, target_modules=ATTENTION)
    assert relative_error(load(tmp_path / "base")(IDS), expected) > 1e-2
    edit_adapter(tmp_path, base_model_name_or_path="base")
    assert relative_error(load(tmp_path / "adapter")(IDS), expected) < 1e-5
    edit_adapter(tmp_path, base_model_name_or_path=str(tmp_path / "gone"))
    refused(tmp_path / "adapter", "base_model_name_or_path", "gone")
    shutil.copytree(tmp_path / "adapter", tmp_path / "base", dirs_exist_ok=True)
    merged = load(tmp_path / "base")
    assert relative_error(merged(IDS), expected) < 1e-5
    assert "adapter is merged" in merged.config.notes[0]
    (tmp_path / "base" / "adapter_config.json").unlink()
    refused(tmp_path / "base", "adapter_model.safetensors", "no adapter_config.json")


def test_a_variant_that_is_not_merged_is_refused_by_name(tmp_path):
    save_adapter("llama", tmp_path, target_modules=ATTENTION)
    path = tmp_path / "adapter" / "adapter_config.json"
    original = path.read_text()
    for key, value in {
        "peft_type": "IA3",
        "task_type": "SEQ_CLS",
        "init_lora_weights": "pissa",
        "layer_replication": [[0, 2], [1, 2]],
        "alora_invocation_tokens": [3],
        "trainable_token_indices": [3],
        "an_option_of_a_later_release": True,
    }.items():
        edit_adapter(tmp_path, **{key: value})
        refused(tmp_path / "adapter", key, "adapter_config.json")
        path.write_text(original)
    edit_adapter(tmp_path, r=5)
    refused(tmp_path / "adapter", "q_proj", "does not fit")


def test_an_adapter_for_another_model_is_refused(tmp_path):
    save_adapter("llama", tmp_path, target_modules=ATTENTION)
    tiny_transformers.save("mamba", tmp_path / "base")
    refused(tmp_path / "adapter", "self_attn", "no place in the base model")


def test_an_adapter_on_one_use_of_a_shared_weight_is_refused(tmp_path):
    save_adapter("zamba2", tmp_path, target_modules=["o_proj"], layers_to_transform=[1])
    refused(tmp_path / "adapter", "o_proj", "several layers share")


@pytest.mark.parametrize("name", ["mamba2", "lfm2", "qwen3_5"])
def test_peft_trains_our_own_model_and_its_adapter_loads(name, tmp_path):
    import peft

    tiny_transformers.save(name, tmp_path / "base")
    config = peft.LoraConfig(r=4, target_modules=["in_proj", "out_proj"])
    model = peft.get_peft_model(load(tmp_path / "base"), config)
    before = model(IDS)
    before.square().mean().backward()
    torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.1).step()
    model.save_pretrained(tmp_path / "adapter")
    with torch.no_grad():
        trained = model(IDS)
    assert relative_error(trained, before.detach()) > 1e-2
    assert relative_error(load(tmp_path / "adapter")(IDS), trained) < 1e-5


STACKED = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_next", {"target_modules": "all-linear"}),
        ("qwen3_5", {"target_modules": "all-linear"}),  # with its vision tower
        ("qwen3_5_moe", STACKED | {"alpha_pattern": {"down_proj": 11}}),
        ("lfm2_moe", STACKED | {"target_parameters": ["down_proj"], "use_rslora": True}),
        ("granitemoehybrid", STACKED),
        ("nemotron_h", STACKED | {"target_parameters": ["experts.up_proj", "experts.down_proj"]}),
    ],
)
def test_an_adapter_on_experts_or_beside_a_vision_tower_equals_peft(name, options, tmp_path):
    expected = save_adapter(name, tmp_path, **options)
    assert relative_error(load(tmp_path / "base")(IDS), expected) > 1e-3
    assert relative_error(load(tmp_path / "adapter")(IDS), expected) < 1e-5


def test_a_named_file_is_read_alone_and_can_be_an_adapters_base(tmp_path):
    import peft

    save_adapter("llama", tmp_path, target_modules=["q_proj"])
    file, expected = tmp_path / "base" / "model.safetensors", load(tmp_path / "base")(IDS)
    shutil.copytree(tmp_path / "adapter", tmp_path / "base", dirs_exist_ok=True)
    assert torch.equal(load(file)(IDS), expected)

    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(load(file), config)
    tuned.save_pretrained(tmp_path / "ours", save_embedding_layers=False)
    assert relative_error(load(tmp_path / "ours")(IDS), tuned(IDS).detach()) < 1e-5
