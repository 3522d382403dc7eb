"""Zamba2: Mamba-2 layers, some of which are fed by one of a few shared transformers."""

from collections.abc import Collection
from dataclasses import replace

from ssmrt.models.checkpoint.settings import Settings
from ssmrt.models.checkpoint.weights import Layout, layer_names
from ssmrt.models.config import (
    BlockConfig,
    Mamba2Config,
    MLPConfig,
    ModelConfig,
    NormConfig,
    SideConfig,
    divide,
)
from ssmrt.models.families.names import attention_names, mamba_names
from ssmrt.models.families.rotary import read_rotary
from ssmrt.models.families.shared_keys import (
    read_activation,
    read_attention,
    read_model,
    require_layer_count,
)

_KINDS = {"mamba": False, "linear_attention": False, "hybrid": True}
_DEFAULT_HYBRID_LAYERS = (6, 12, 18, 24, 30, 36, 42, 47, 51)
# {n} counts the hybrid layers: each has its own low-rank terms inside the shared transformer.
_SHARED_NAMES = {
    "norm": "input_layernorm",
    **attention_names("self_attn"),
    "attention.q_proj.adapter": "self_attn.linear_q_adapter_list.{n}",
    "attention.k_proj.adapter": "self_attn.linear_k_adapter_list.{n}",
    "attention.v_proj.adapter": "self_attn.linear_v_adapter_list.{n}",
    "mlp_norm": "pre_ff_layernorm",
    "mlp.up_proj": "feed_forward.gate_up_proj",
    "mlp.up_proj.adapter": "feed_forward.gate_up_proj_adapter_list.{n}",
    "mlp.down_proj": "feed_forward.down_proj",
}


def zamba2(settings: Settings, stored: Collection[str]) -> tuple[ModelConfig, Layout]:
    d_model = settings.size("hidden_size", default=2560)
    is_hybrid = settings.layer_kinds("layers_block_type", "layer_types", among=_KINDS)
    is_hybrid = is_hybrid or [layer in _DEFAULT_HYBRID_LAYERS for layer in range(54)]
    require_layer_count(settings, len(is_hybrid))
    mamba, side = _mamba(settings, d_model, stored), _side(settings, d_model)
    config = read_model(
        settings,
        [BlockConfig(mamba=mamba, side=side if hybrid else None) for hybrid in is_hybrid],
        d_model=d_model,
        eps=settings.number("rms_norm_eps", default=1e-5),
        default_vocabulary=32000,
        default_tied=True,
        default_context=4096,
        least_context=16384 if settings.flag("use_long_context", default=False) else 0,
    )

    hybrids = [layer for layer, hybrid in enumerate(is_hybrid) if hybrid]
    plain = {"norm": "input_layernorm", **mamba_names("mamba", mamba)}
    nested = {ours: f"mamba_decoder.{theirs}" for ours, theirs in plain.items()}
    names = layer_names(range(len(is_hybrid)), plain)
    names |= layer_names(hybrids, {**nested, "side.out_proj": "linear"})
    transformers = settings.size("num_mem_blocks", default=1)
    for n, layer in enumerate(hybrids):
        # A shared transformer is stored under one of the layers that use it, or under each.
        users = hybrids[n % transformers :: transformers]
        for ours, theirs in _SHARED_NAMES.items():
            names[f"blocks.{layer}.side.{ours}"] = tuple(
                f"layers.{user}.shared_transformer.{theirs.format(n=n)}" for user in users
            )
    return config, Layout({"norm": "final_layernorm", **names})


def _mamba(settings: Settings, d_model: int, stored: Collection[str]) -> Mamba2Config:
    heads = settings.size("n_mamba_heads", default=8)
    bias = settings.flag("add_bias_linear", default=False)
    # transformers gives the convolution a bias whatever use_conv_bias says.
    has_conv_bias = any(name.endswith(".conv1d.bias") for name in stored)
    return Mamba2Config(
        heads=heads,
        head_dim=divide(
            settings.expanded("mamba_expand", d_model), heads, "the mixer's width", "n_mamba_heads"
        ),
        d_state=settings.size("mamba_d_state", default=64),
        groups=settings.size("mamba_ngroups", default=1),
        d_conv=settings.size("mamba_d_conv", default=4),
        in_bias=bias,
        out_bias=bias,
        conv_bias=has_conv_bias or settings.flag("use_conv_bias", default=True),
        norm=NormConfig(eps=1e-5),
        # transformers 5.27 clamps dt at time_step_min. Zyphra's own code and vLLM do not.
        dt_limit=settings.limits("time_step_limit"),
    )


def _side(settings: Settings, d_model: int) -> SideConfig:
    rank = settings.size("adapter_rank", default=128)
    heads = settings.size("num_attention_heads", default=32, most=2 * d_model)
    head_dim = settings.size("attention_head_dim", default=2 * d_model // heads)
    attention = replace(
        read_attention(settings, d_model=d_model, default_kv_heads=None, head_dim=head_dim),
        scale=(head_dim / 2) ** -0.5,
        rotary=read_rotary(settings, head_dim)
        if settings.flag("use_mem_rope", default=False)
        else None,
        in_bias=False,
        out_bias=False,
        adapter_rank=rank if settings.flag("use_shared_attention_adapter", default=False) else 0,
    )
    mlp = MLPConfig(
        width=settings.size("intermediate_size", "ffn_hidden_size", default=4 * d_model),
        activation=read_activation(settings, default="gelu"),
        gating="gate_up",
        bias=settings.flag("add_bias_linear", default=False),
        adapter_rank=rank,
    )
    return SideConfig(attention=attention, mlp=mlp)
