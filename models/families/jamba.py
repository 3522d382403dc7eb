"""Jamba: Mamba-1 with norms on dt, B and C; attention and experts at fixed periods."""

import math
from collections.abc import Collection
from dataclasses import replace

from ssmrt.models.checkpoint.settings import Settings
from ssmrt.models.checkpoint.weights import Layout, Names, layer_names
from ssmrt.models.config import (
    BlockConfig,
    ExpertsConfig,
    Mamba1Config,
    MLPConfig,
    ModelConfig,
    NormConfig,
)
from ssmrt.models.families.names import TWO_BRANCH_NAMES, expert_names, mamba_names
from ssmrt.models.families.shared_keys import (
    read_attention,
    read_model,
    require_silu,
)

_NAMES: Names = {
    **TWO_BRANCH_NAMES,
    "mamba.dt_norm": "mamba.dt_layernorm",
    "mamba.B_norm": "mamba.b_layernorm",
    "mamba.C_norm": "mamba.c_layernorm",
    "experts.router": "feed_forward.router",
    **expert_names("feed_forward.experts"),
}


def jamba(settings: Settings, stored: Collection[str]) -> tuple[ModelConfig, Layout]:
    require_silu(settings)
    d_model = settings.size("hidden_size", default=4096)
    layers = range(settings.layer_count("num_hidden_layers", default=32))
    eps = settings.number("rms_norm_eps", default=1e-6)
    mamba = Mamba1Config(
        d_inner=settings.expanded("mamba_expand", d_model),
        d_state=settings.size("mamba_d_state", default=16),
        d_conv=settings.size("mamba_d_conv", default=4),
        dt_rank=settings.size_or_auto("mamba_dt_rank", math.ceil(d_model / 16)),
        bias=settings.flag("mamba_proj_bias", default=False),
        conv_bias=settings.flag("mamba_conv_bias", default=True),
        selection_norm=NormConfig(eps=eps),
    )
    mlp = MLPConfig(width=settings.size("intermediate_size", default=14336), activation="silu")
    blocks = [BlockConfig(mamba=mamba, mlp=mlp) for _ in layers]
    for layer in _periodic(settings, layers, "attn_layer", period=8, offset=4):
        attention = read_attention(settings, d_model=d_model, default_kv_heads=8)
        attention = replace(attention, in_bias=False, out_bias=False)
        blocks[layer] = BlockConfig(attention=attention, mlp=mlp)
    if (count := settings.size("num_experts", "num_local_experts", default=16)) > 1:
        top_k = settings.size("num_experts_per_tok", default=2)
        experts = ExpertsConfig(count=count, top_k=top_k, width=mlp.width, activation="silu")
        for layer in _periodic(settings, layers, "expert_layer", period=2, offset=1):
            blocks[layer] = replace(blocks[layer], mlp=None, experts=experts)
    config = read_model(
        settings, blocks, d_model=d_model, eps=eps, default_vocabulary=65536, default_context=262144
    )
    names = layer_names(layers, {**_NAMES, **mamba_names("mamba", mamba)})
    return config, Layout({"norm": "final_layernorm", **names})


def _periodic(settings: Settings, layers: range, key: str, *, period: int, offset: int) -> range:
    period = settings.size(f"{key}_period", default=period)
    offset = settings.size(f"{key}_offset", default=offset, least=0, most=period - 1)
    return layers[offset::period]
