"""The families that people deploy: published layer shapes, with fewer layers and random weights.

They are built from their configs, with no checkpoint, because the experts take gigabytes.
"""

import math

import torch

from benchmarks.transformers_shapes import dt_bias, uniform
from ssmrt.models import LanguageModel
from ssmrt.models.checkpoint.settings import Settings
from ssmrt.models.families import find_family

VOCABULARY = 8192
FAMILIES = {
    "granite-h-tiny": {
        "model_type": "granitemoehybrid",
        "hidden_size": 1536,
        "num_hidden_layers": 10,
        "layer_types": 5 * ["mamba"] + ["attention"] + 4 * ["mamba"],
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "attention_multiplier": 1 / 128,
        "num_local_experts": 64,
        "num_experts_per_tok": 6,
        "intermediate_size": 512,
        "shared_intermediate_size": 1024,
    },
    "nemotron-3-nano": {
        "model_type": "nemotron_h",
        "hidden_size": 2688,
        "hybrid_override_pattern": "MEMEM*E",
        "mamba_num_heads": 64,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "routed_scaling_factor": 2.5,
    },
    "falcon-h1-1.5b": {
        "model_type": "falcon_h1",
        "hidden_size": 2048,
        "num_hidden_layers": 24,
        "mamba_d_ssm": 3072,
        "mamba_n_heads": 48,
        "mamba_d_state": 256,
        "mamba_rms_norm": True,
        "mamba_norm_before_gate": False,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rope_theta": 1e11,
        "intermediate_size": 4608,
    },
    "mamba-2.8b": {"model_type": "mamba", "hidden_size": 2560, "num_hidden_layers": 16},
}
# Some experts of a trained model are more popular than others. With router rows whose log norms
# vary this much, the busiest gets two or three times the mean load.
POPULARITY = 0.2


def settings_of(name):
    return Settings({"vocab_size": VOCABULARY, "max_position_embeddings": 131072} | FAMILIES[name])


def draw(name, shape, layers):
    """The embedding outweighs the layers' updates, so that every token finds its own experts.

    Otherwise random layers drive all tokens to one direction, and so to the same few experts.
    """
    if name == "embedding":
        return torch.randn(shape)
    if name.endswith("router.weight"):
        return uniform(*shape) * torch.exp(POPULARITY * torch.randn(shape[0], 1))
    if name.endswith(("out_proj.weight", "down_proj.weight", "w_out")):
        return uniform(*shape) / math.sqrt(layers)
    if name.endswith(("norm.weight", ".D")):
        return 1 + 0.1 * torch.randn(shape)
    if name.endswith("dt_bias"):
        return dt_bias(*shape)
    if name.endswith(".A"):
        return -torch.empty(shape).uniform_(1, 16)
    if name.endswith("score_bias"):
        return 0.01 * torch.randn(shape)
    return uniform(*shape)


def random_model(name, largest=math.inf):
    """As from a bf16 checkpoint. Weights beyond `largest` elements are left unset."""
    settings = settings_of(name)
    config, _ = find_family(settings)(settings, ())
    model = LanguageModel(config, torch.bfloat16).eval()
    model.settings = settings
    torch.manual_seed(0)
    for key, weight in model.named_parameters():
        if weight.numel() <= largest:
            weight.copy_(draw(key, weight.shape, len(model.blocks)).bfloat16())
    return model
