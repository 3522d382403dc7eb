"""Falcon-H1: Mamba-2 and attention side by side in every layer, with many multipliers."""

from collections.abc import Collection
from dataclasses import replace

from ssmrt.models.checkpoint.settings import Settings
from ssmrt.models.checkpoint.weights import Layout, Scale, layer_names
from ssmrt.models.config import (
    BlockConfig,
    Mamba2Config,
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


def falcon_h1(settings: Settings, stored: Collection[str]) -> tuple[ModelConfig, Layout]:
    d_model = settings.size("hidden_size", default=4096)
    layers = range(settings.layer_count("num_hidden_layers", default=32))
    eps = settings.number("rms_norm_eps", default=1e-5)

    d_ssm = settings.expanded("mamba_expand", d_model) if settings.is_null("mamba_d_ssm") else 1024
    mamba = read_mamba2(settings, d_ssm=settings.size("mamba_d_ssm", default=d_ssm), eps=eps)
    mamba = replace(
        mamba,
        out_bias=settings.flag("projectors_bias", default=False),
        norm=mamba.norm if settings.flag("mamba_rms_norm", default=False) else None,
        norm_before_gate=settings.flag("mamba_norm_before_gate", default=True),
    )
    attention = read_attention(settings, d_model=d_model, default_kv_heads=8)
    attention = replace(
        attention,
        scale=attention.scale * settings.number("key_multiplier", default=1.0, positive=True),
        rotary=read_rotary(settings, attention.head_dim),
    )
    block = BlockConfig(mamba=mamba, attention=attention, mlp=read_gated_mlp(settings, 14336))
    config = read_model(
        settings,
        [block] * len(layers),
        d_model=d_model,
        eps=eps,
        default_vocabulary=128000,
        default_context=8192,
    )
    config = replace(config, embedding_scale=settings.number("embedding_multiplier", default=1.0))

    names = layer_names(layers, TWO_BRANCH_NAMES | mamba_names("mamba", mamba))
    scales = {
        f"blocks.{layer}.{name}": scale
        for name, scale in _block_scales(settings, mamba).items()
        for layer in layers
    }
    scales["norm.weight"] = settings.number("lm_head_multiplier", default=1.0)
    return config, Layout({"norm": "final_layernorm", **names}, scales)


def _block_scales(settings: Settings, mamba: Mamba2Config) -> dict[str, Scale]:
    """A multiplier before a projection scales its weight; one after it scales the bias too."""
    d_ssm, d_BC = mamba.heads * mamba.head_dim, mamba.groups * mamba.d_state
    rows = (d_ssm, d_ssm, d_BC, d_BC, mamba.heads)  # z, x, B, C, dt
    parts = tuple(zip(rows, settings.numbers("ssm_multipliers", (1.0,) * 5), strict=True))
    ssm_in = settings.number("ssm_in_multiplier", default=1.0)
    attention_in = settings.number("attention_in_multiplier", default=1.0)
    gate, down = settings.numbers("mlp_multipliers", (1.0, 1.0))
    after = {
        "mamba.out_proj": settings.number("ssm_out_multiplier", default=1.0),
        "attention.out_proj": settings.number("attention_out_multiplier", default=1.0),
        "mlp.gate_proj": gate,
        "mlp.down_proj": down,
    }
    return {
        "mamba.in_proj.weight": tuple((count, ssm_in * factor) for count, factor in parts),
        "mamba.in_proj.bias": parts,
        **{f"attention.{part}_proj.weight": attention_in for part in "qkv"},
        **{f"{name}.{leaf}": after[name] for name in after for leaf in ("weight", "bias")},
    }
