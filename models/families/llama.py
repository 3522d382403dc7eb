"""Llama: attention and a gated MLP in every layer."""

from collections.abc import Collection
from dataclasses import replace

from ssmrt.models.checkpoint.settings import Settings
from ssmrt.models.checkpoint.weights import Layout, layer_names
from ssmrt.models.config import (
    BlockConfig,
    ModelConfig,
)
from ssmrt.models.families.names import attention_names
from ssmrt.models.families.rotary import read_rotary
from ssmrt.models.families.shared_keys import (
    read_attention,
    read_gated_mlp,
    read_model,
)

_NAMES = {
    "norm": "input_layernorm",
    **attention_names("self_attn"),
    "mlp_norm": "post_attention_layernorm",
    "mlp": "mlp",
}


def llama(settings: Settings, stored: Collection[str]) -> tuple[ModelConfig, Layout]:
    d_model = settings.size("hidden_size", default=4096)
    layers = settings.layer_count("num_hidden_layers", default=32)
    attention = read_attention(settings, d_model=d_model, default_kv_heads=None)
    attention = replace(attention, rotary=read_rotary(settings, attention.head_dim))
    config = read_model(
        settings,
        [BlockConfig(attention=attention, mlp=read_gated_mlp(settings, 11008))] * layers,
        d_model=d_model,
        eps=settings.number("rms_norm_eps", default=1e-6),
        default_vocabulary=32000,
        default_context=2048,
    )
    return config, Layout({"norm": "norm", **layer_names(range(layers), _NAMES)})
