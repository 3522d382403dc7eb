import pytest
import torch
import transformers

from ssmrt.export import export
from tests.export.agreement import BATCH_AND_LENGTH, assert_agrees, op_counts
from tests.models import tiny_transformers
from tests.models.draws import randomise

SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1}
MAMBA2 = {"num_heads": 4, "head_dim": 8, "n_groups": 2, "state_size": 8, "chunk_size": 4}
ATTENTION = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
BAMBA = {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 4}
JAMBA = {
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "expert_layer_period": 9,
    "expert_layer_offset": 8,
}


@pytest.mark.parametrize(
    ("family", "options", "scan"),
    [
        ("mamba", {}, "SelectiveScan"),
        ("mamba2", MAMBA2 | {"time_step_limit": (0.01, 0.05)}, "SSDScan"),
        pytest.param("falcon_mamba", {}, "SelectiveScan", marks=pytest.mark.slow),
        pytest.param("bamba", ATTENTION | BAMBA, "SSDScan", marks=pytest.mark.slow),
        pytest.param("jamba", ATTENTION | JAMBA, "SelectiveScan", marks=pytest.mark.slow),
    ],
)
def test_a_language_model_exports_as_it_is(path, family, options, scan):
    config = transformers.AutoConfig.for_model(family, **(SMALL | options))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    report = export(model, torch.randint(50, (2, 8)), path, dynamic_shapes=[BATCH_AND_LENGTH])
    assert (report.ops["CausalConv1d"], report.ops[scan]) == (1, 1)
    assert "Attention" in report.ops or "Transpose" not in op_counts(path)
    assert list(report.outputs) == ["logits"]
    assert model.config.use_cache
    assert_agrees(path, lambda ids: model(ids).logits, torch.randint(50, (3, 21)))


@pytest.mark.parametrize(
    "family", ["qwen3_5-text", pytest.param("olmo_hybrid", marks=pytest.mark.slow)]
)
def test_a_delta_layer_becomes_one_node(path, family):
    model = tiny_transformers.build(family)
    report = export(model, torch.randint(50, (2, 8)), path, dynamic_shapes=[BATCH_AND_LENGTH])
    assert (report.ops["CausalConv1d"], report.ops["GatedDeltaRule"]) == (1, 1)
    assert_agrees(path, lambda ids: model(ids).logits, torch.randint(50, (3, 150)))


def test_a_layer_of_kimi_delta_attention_becomes_one_node(path):
    from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention

    config = transformers.KimiLinearConfig(hidden_size=16, linear_num_heads=2, linear_head_dim=8)
    layer = KimiLinearDeltaAttention(config, layer_idx=0).eval()
    randomise(layer.state_dict())
    report = export(layer, torch.randn(2, 8, 16), path, dynamic_shapes=[BATCH_AND_LENGTH])
    assert report.ops["GatedDeltaRule"] == 1
    assert_agrees(path, layer, torch.randn(3, 150, 16))
