"""LFM2 and LFM2.5: a gated short convolution or attention, then an MLP or experts."""

from collections.abc import Collection
from dataclasses import replace

from ssmrt.models.checkpoint.settings import Settings
from ssmrt.models.checkpoint.weights import Layout, Names, layer_names
from ssmrt.models.config import (
    BlockConfig,
    ExpertsConfig,
    MLPConfig,
    ModelConfig,
    NormConfig,
    ShortConvConfig,
)
from ssmrt.models.families.names import expert_names
from ssmrt.models.families.rotary import read_rotary
from ssmrt.models.families.shared_keys import read_attention, read_model, require_layer_count

_NAMES: Names = {
    "norm": "operator_norm",
    "short_conv": "conv",
    "short_conv.conv1d": "conv.conv",
    "attention": "self_attn",
    "attention.q_norm": "self_attn.q_layernorm",
    "attention.k_norm": "self_attn.k_layernorm",
    "mlp_norm": "ffn_norm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
    "experts.router": "feed_forward.gate",
    "experts.score_bias": "feed_forward.expert_bias",
    **expert_names("feed_forward.experts", gate="w1", up="w3", down="w2"),
}


def lfm2(settings: Settings, stored: Collection[str]) -> tuple[ModelConfig, Layout]:
    width = settings.size("block_ff_dim", "intermediate_size", default=12288)
    if settings.flag("block_auto_adjust_ff_dim", default=True):
        width = 2 * width // 3
        if not settings.is_null("block_ffn_dim_multiplier"):
            width = int(width * settings.number("block_ffn_dim_multiplier", default=1.0))
            width += -width % settings.size("block_multiple_of", default=256)
    d_model = settings.size("hidden_size", default=2560)
    mlp = MLPConfig(width=width, activation="silu")
    return _model(settings, d_model, [replace(b, mlp=mlp) for b in _mixers(settings, d_model)])


def lfm2_moe(settings: Settings, stored: Collection[str]) -> tuple[ModelConfig, Layout]:
    d_model = settings.size("hidden_size", default=2048)
    mlp = MLPConfig(width=settings.size("intermediate_size", default=7168), activation="silu")
    experts = ExpertsConfig(
        count=settings.size("num_experts", default=32),
        top_k=settings.size("num_experts_per_tok", default=4),
        width=settings.size("moe_intermediate_size", default=1792),
        activation="silu",
        scoring="sigmoid",
        normalize=settings.flag("norm_topk_prob", default=True),
        scale=settings.number("routed_scaling_factor", default=1.0),
        score_bias=settings.flag("use_expert_bias", default=True),
    )
    dense = settings.size("num_dense_layers", default=2, least=0)
    blocks = [
        replace(block, mlp=mlp) if layer < dense else replace(block, experts=experts)
        for layer, block in enumerate(_mixers(settings, d_model))
    ]
    return _model(settings, d_model, blocks)


def _mixers(settings: Settings, d_model: int) -> list[BlockConfig]:
    attends = settings.layer_kinds("layer_types", among={"conv": False, "full_attention": True})
    if attends is None:
        layers = range(settings.layer_count("num_hidden_layers", default=32))
        listed = settings.indices("full_attn_idxs") if settings.has("full_attn_idxs") else layers
        attends = [layer in listed for layer in layers]
    require_layer_count(settings, len(attends))
    attention = read_attention(
        settings.overridden(attention_bias=False), d_model=d_model, default_kv_heads=8
    )
    attention = replace(
        attention,
        rotary=read_rotary(settings.with_defaults(rope_theta=1e6), attention.head_dim),
        qk_norm=NormConfig(eps=settings.number("norm_eps", default=1e-5)),
    )
    conv = ShortConvConfig(
        d_conv=settings.size("conv_L_cache", default=3),
        bias=settings.flag("conv_bias", default=False),
    )
    return [
        BlockConfig(attention=attention) if is_attention else BlockConfig(short_conv=conv)
        for is_attention in attends
    ]


def _model(
    settings: Settings, d_model: int, blocks: list[BlockConfig]
) -> tuple[ModelConfig, Layout]:
    config = read_model(
        settings,
        blocks,
        d_model=d_model,
        eps=settings.number("norm_eps", default=1e-5),
        default_vocabulary=65536,
        default_context=128000,
    )
    tied = settings.flag("tie_embedding", "tie_word_embeddings", default=True)
    # Despite its name, embedding_norm is the final norm.
    layout = Layout({"norm": "embedding_norm", **layer_names(range(len(blocks)), _NAMES)})
    return replace(config, tie_embeddings=tied), layout
