"""Granite 4: Mamba-2 and attention layers, each followed by a shared MLP and perhaps experts."""

from collections.abc import Collection
from dataclasses import replace

from ssmrt.models.checkpoint.settings import Settings
from ssmrt.models.checkpoint.weights import Layout, Names, layer_names
from ssmrt.models.config import (
    BlockConfig,
    ExpertsConfig,
    MLPConfig,
    ModelConfig,
)
from ssmrt.models.families.names import attention_names, mamba_names
from ssmrt.models.families.rotary import read_rotary
from ssmrt.models.families.shared_keys import (
    MIXER_KINDS,
    read_activation,
    read_attention,
    read_mamba2,
    read_model,
    require_layer_count,
)

_NAMES: Names = {
    "norm": "input_layernorm",
    **attention_names("self_attn"),
    "mlp_norm": "post_attention_layernorm",
    "mlp.up_proj": "shared_mlp.input_linear",
    "mlp.down_proj": "shared_mlp.output_linear",
    "experts.router": ("block_sparse_moe.router.layer", "block_sparse_moe.router"),
    "experts.w_in": (
        "block_sparse_moe.input_linear.weight",
        "block_sparse_moe.experts.gate_up_proj",
    ),
    "experts.w_out": (
        "block_sparse_moe.output_linear.weight",
        "block_sparse_moe.experts.down_proj",
    ),
}


def granitemoehybrid(settings: Settings, stored: Collection[str]) -> tuple[ModelConfig, Layout]:
    d_model = settings.size("hidden_size", default=4096)
    eps = settings.number("rms_norm_eps", default=1e-6)
    kinds = settings.layer_kinds("layer_types", "layers_block_type", among=MIXER_KINDS)
    kinds = kinds or ["mamba"] * settings.layer_count("num_hidden_layers", default=32)
    require_layer_count(settings, len(kinds))

    names, block = dict(_NAMES), _feed_forward(settings)
    blocks = {}
    if "mamba" in kinds:
        mamba = read_mamba2(settings, d_ssm=settings.expanded("mamba_expand", d_model), eps=eps)
        blocks["mamba"] = replace(block, mamba=mamba)
        names |= mamba_names("mamba", mamba)
    if "attention" in kinds:
        attention = read_attention(settings, d_model=d_model, default_kv_heads=None)
        positions = {"rope": True, "nope": False}
        if settings.choice("position_embedding_type", among=positions, default="nope"):
            attention = replace(attention, rotary=read_rotary(settings, attention.head_dim))
        scale = settings.number("attention_multiplier", default=1.0, positive=True)
        blocks["attention"] = replace(block, attention=replace(attention, scale=scale))

    # Every branch is multiplied by r. We carry h / r instead, which a norm cannot tell from h once
    # its eps is divided by r^2. That costs no node and leaves the stored matrices as they are.
    r = settings.number("residual_multiplier", default=1.0, positive=True)
    config = read_model(
        settings,
        [blocks[kind] for kind in kinds],
        d_model=d_model,
        eps=eps / r / r,
        default_vocabulary=32000,
        default_context=2048,
    )
    embedding_scale = settings.number("embedding_multiplier", default=1.0) / r
    layout = Layout(
        {"norm": "norm", **layer_names(range(len(kinds)), names)},
        scales={"norm.weight": 1 / settings.number("logits_scaling", default=1.0, positive=True)},
    )
    return replace(config, embedding_scale=embedding_scale), layout


def _feed_forward(settings: Settings) -> BlockConfig:
    activation = read_activation(settings)
    mlp = experts = None
    if count := settings.size("num_local_experts", default=8, least=0):
        experts = ExpertsConfig(
            count=count,
            top_k=settings.size("num_experts_per_tok", default=2),
            width=settings.size("intermediate_size", default=11008),
            activation=activation,
            normalize=True,
        )
    if width := settings.size("shared_intermediate_size", default=1024, least=0 if experts else 1):
        mlp = MLPConfig(width=width, activation=activation, gating="gate_up")
    return BlockConfig(mlp=mlp, experts=experts)
