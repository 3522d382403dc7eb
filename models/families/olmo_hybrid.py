"""OLMo Hybrid: Gated DeltaNet layers that normalise their inputs, and attention layers that
normalise their outputs."""

from collections.abc import Collection
from dataclasses import replace

from ssmrt.models.checkpoint.settings import Settings
from ssmrt.models.checkpoint.weights import Joined, Layout, Names, Rows, Source, layer_names
from ssmrt.models.config import BlockConfig, DeltaConfig, ModelConfig, NormConfig
from ssmrt.models.families.names import attention_names
from ssmrt.models.families.rotary import read_rotary
from ssmrt.models.families.shared_keys import (
    read_attention,
    read_attention_layers,
    read_delta,
    read_gated_mlp,
    read_model,
)

_ATTENTION_NAMES: Names = {
    **attention_names("self_attn"),
    "norm": ("post_attention_layernorm", "feedforward_layer_norm"),
    "mlp": "mlp",
    "mlp_norm": "post_feedforward_layernorm",
}


def olmo_hybrid(settings: Settings, stored: Collection[str]) -> tuple[ModelConfig, Layout]:
    settings = settings.with_defaults(num_attention_heads=30)
    d_model = settings.size("hidden_size", default=3840)
    eps = settings.number("rms_norm_eps", default=1e-6)
    attention = read_attention(settings, d_model=d_model, default_kv_heads=None)
    attention = replace(attention, qk_norm=NormConfig(eps=eps), qk_norm_per_head=False)
    rope = settings.section("rope_scaling", "rope_parameters").with_defaults(**settings.values)
    if not rope.is_null("rope_theta"):
        attention = replace(attention, rotary=read_rotary(settings, attention.head_dim))
    delta, mlp = _delta(settings, d_model, attention.heads), read_gated_mlp(settings, 11008)

    attends = read_attention_layers(settings, 32)
    if not settings.has("layer_types") and not any(attends):
        attends[-1] = True
    blocks, names = [], dict[str, tuple[Source, ...]]()
    for layer, is_attention in enumerate(attends):
        if is_attention:
            blocks.append(BlockConfig(attention=attention, mlp=mlp, post_norm=True))
        else:
            blocks.append(BlockConfig(delta=delta, mlp=mlp))
        names |= layer_names([layer], _ATTENTION_NAMES if is_attention else _delta_names(delta))
    config = read_model(
        settings, blocks, d_model=d_model, eps=eps, default_vocabulary=100352, default_context=65536
    )
    return config, Layout({"norm": "norm", **names})


def _delta(settings: Settings, d_model: int, attention_heads: int) -> DeltaConfig:
    key_heads = settings.size("linear_num_key_heads", default=attention_heads)
    key_dim = settings.size("linear_key_head_dim", default=int(0.75 * d_model / key_heads))
    sizes = {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": settings.size("linear_num_value_heads", default=attention_heads),
        "linear_key_head_dim": key_dim,
        "linear_value_head_dim": settings.size("linear_value_head_dim", default=2 * key_dim),
    }
    delta = read_delta(replace(settings, values={**settings.values, **sizes}), eps=1e-5)
    is_signed = settings.flag("linear_allow_neg_eigval", default=True)
    return replace(delta, beta_scale=2.0 if is_signed else 1.0)


def _delta_names(delta: DeltaConfig) -> Names:
    def joined(kind: str, widths: dict[str, int]) -> Joined:
        return Joined(tuple(Rows(f"linear_attn.{n}_{kind}", (w,)) for n, w in widths.items()))

    qkv = dict(zip("qkv", delta.qkv_widths, strict=True))
    # transformers saves the convolution under these three names too, but cut into equal parts.
    third = -(-sum(qkv.values()) // 3)
    thirds = {"q": third, "k": third, "v": sum(qkv.values()) - 2 * third}
    return {
        "norm": ("input_layernorm", "attention_layer_norm"),
        "delta": "linear_attn",
        "delta.in_proj": joined("proj", qkv | {"g": qkv["v"], "b": delta.heads, "a": delta.heads}),
        "delta.conv1d": ("linear_attn.conv1d", joined("conv1d", qkv), joined("conv1d", thirds)),
        "delta.A": "linear_attn.A_log",
        "delta.norm": "linear_attn.o_norm",
        "delta.out_proj": "linear_attn.o_proj",
        "mlp_norm": ("post_attention_layernorm", "feedforward_layer_norm"),
        "mlp": "mlp",
    }
