"""Llama, and the families that differ from it only in their attention and their defaults."""

from collections.abc import Collection
from dataclasses import replace

from ssmrt.models.checkpoint.settings import Settings
from ssmrt.models.checkpoint.weights import Layout, layer_names
from ssmrt.models.config import BlockConfig, ModelConfig, NormConfig
from ssmrt.models.families.names import LLAMA_NAMES
from ssmrt.models.families.rotary import read_rotary
from ssmrt.models.families.shared_keys import read_attention, read_gated_mlp, read_model

_QWEN_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}


def llama(settings: Settings, stored: Collection[str]) -> tuple[ModelConfig, Layout]:
    return _like_llama(settings)


def mistral(settings: Settings, stored: Collection[str]) -> tuple[ModelConfig, Layout]:
    settings = settings.with_defaults(
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        sliding_window=4096,
    )
    return _like_llama(settings.overridden(attention_bias=False, mlp_bias=False))


def qwen2(settings: Settings, stored: Collection[str]) -> tuple[ModelConfig, Layout]:
    return _like_llama(_qwen(settings), qkv_bias_alone=True)


def qwen3(settings: Settings, stored: Collection[str]) -> tuple[ModelConfig, Layout]:
    return _like_llama(_qwen(settings).with_defaults(head_dim=128), qk_norm=True)


def _qwen(settings: Settings) -> Settings:
    """Qwen's configs always give a window, and other keys say whether any layer uses it."""
    layers = settings.layer_count("num_hidden_layers", default=32)
    kinds = {"full_attention": False, "sliding_attention": True}
    slides = settings.layer_kinds("layer_types", among=kinds) or [
        settings.size("max_window_layers", default=28, least=0) < layers
    ]
    if not (settings.flag("use_sliding_window", default=False) and any(slides)):
        settings = settings.overridden(sliding_window=None)
    return settings.with_defaults(**_QWEN_DEFAULTS)


def _like_llama(
    settings: Settings, *, qkv_bias_alone: bool = False, qk_norm: bool = False
) -> tuple[ModelConfig, Layout]:
    d_model = settings.size("hidden_size", default=4096)
    layers = settings.layer_count("num_hidden_layers", default=32)
    eps = settings.number("rms_norm_eps", default=1e-6)
    attention = read_attention(settings, d_model=d_model, default_kv_heads=None)
    attention = replace(attention, rotary=read_rotary(settings, attention.head_dim))
    if qkv_bias_alone:
        attention = replace(attention, in_bias=True, out_bias=False)
    if qk_norm:
        attention = replace(attention, qk_norm=NormConfig(eps=eps))
    config = read_model(
        settings,
        [BlockConfig(attention=attention, mlp=read_gated_mlp(settings, 11008))] * layers,
        d_model=d_model,
        eps=eps,
        default_vocabulary=32000,
        default_context=2048,
    )
    return config, Layout({"norm": "norm", **layer_names(range(layers), LLAMA_NAMES)})
