"""Bamba: Mamba-2 with some attention layers, each followed by a gated MLP."""

from collections.abc import Collection
from dataclasses import replace

from ssmrt.models.checkpoint.settings import Settings
from ssmrt.models.checkpoint.weights import Layout, layer_names
from ssmrt.models.config import (
    BlockConfig,
    ModelConfig,
)
from ssmrt.models.families.names import TWO_BRANCH_NAMES, mamba_names
from ssmrt.models.families.rotary import read_rotary
from ssmrt.models.families.shared_keys import (
    read_attention,
    read_gated_mlp,
    read_mamba2,
    read_model,
)


def bamba(settings: Settings, stored: Collection[str]) -> tuple[ModelConfig, Layout]:
    d_model = settings.size("hidden_size", default=4096)
    layers = range(settings.layer_count("num_hidden_layers", default=32))
    eps = settings.number("rms_norm_eps", default=1e-5)
    mamba = read_mamba2(settings, d_ssm=settings.expanded("mamba_expand", d_model), eps=eps)
    mlp = read_gated_mlp(settings, 14336)
    blocks = [BlockConfig(mamba=mamba, mlp=mlp) for _ in layers]
    for layer in settings.indices("attn_layer_indices").intersection(layers):
        attention = read_attention(settings, d_model=d_model, default_kv_heads=8)
        rotary = read_rotary(settings, attention.head_dim, fraction=0.5)
        blocks[layer] = BlockConfig(attention=replace(attention, rotary=rotary), mlp=mlp)
    config = read_model(
        settings,
        blocks,
        d_model=d_model,
        eps=eps,
        default_vocabulary=128000,
        default_context=262144,
    )
    names = layer_names(layers, TWO_BRANCH_NAMES | mamba_names("mamba", mamba))
    return config, Layout({"norm": "final_layernorm", **names})
