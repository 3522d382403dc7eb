"""Nemotron-H: each layer is one of Mamba-2, attention, an ungated MLP, or experts."""

from collections.abc import Collection
from dataclasses import replace

from ssmrt.models.checkpoint.settings import Settings
from ssmrt.models.checkpoint.weights import Layout, Names, PerExpert, layer_names
from ssmrt.models.config import (
    BlockConfig,
    ExpertsConfig,
    Mamba2Config,
    MLPConfig,
    ModelConfig,
    NormConfig,
)
from ssmrt.models.families.names import attention_names, mamba_names
from ssmrt.models.families.shared_keys import (
    MIXER_KINDS,
    read_activation,
    read_attention,
    read_model,
    require_silu,
)

_KINDS = {**MIXER_KINDS, "mlp": "mlp", "moe": "moe"}
_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_EXPERT_NAMES: Names = {
    "mlp": "mixer.shared_experts",
    "experts.router": "mixer.gate",
    "experts.score_bias": "mixer.gate.e_score_correction_bias",
    "experts.w_in": (PerExpert(("mixer.experts.{e}.up_proj.weight",)), "mixer.experts.up_proj"),
    "experts.w_out": (
        PerExpert(("mixer.experts.{e}.down_proj.weight",)),
        "mixer.experts.down_proj",
    ),
    "experts.to_latent": "mixer.fc1_latent_proj",
    "experts.from_latent": "mixer.fc2_latent_proj",
}


def nemotron_h(settings: Settings, stored: Collection[str]) -> tuple[ModelConfig, Layout]:
    d_model = settings.size("hidden_size", default=4096)
    eps = settings.number("layer_norm_epsilon", default=1e-5)
    kinds = (
        settings.layer_kinds("layers_block_type", "layer_types", among=_KINDS)
        or settings.layer_kinds("hybrid_override_pattern", among=_LETTERS)
        or ["mamba", "moe", "attention", "mlp"]
    )
    mamba = _mamba(settings, eps)
    blocks = {"mamba": BlockConfig(mamba=mamba)}
    if "attention" in kinds:
        head_dim = settings.size("head_dim", "attention_head_dim", default=128)
        attention = read_attention(settings, d_model=d_model, default_kv_heads=8, head_dim=head_dim)
        # NVIDIA's code honours attention_bias and transformers' does not; the weights tell which.
        bias = attention.in_bias and any(name.endswith(".q_proj.bias") for name in stored)
        blocks["attention"] = BlockConfig(attention=replace(attention, in_bias=bias, out_bias=bias))
    if "mlp" in kinds:
        blocks["mlp"] = BlockConfig(mlp=_mlp(settings, "intermediate_size", 21504))
    if "moe" in kinds:
        shared = _mlp(settings, "moe_shared_expert_intermediate_size", 7688)
        blocks["moe"] = BlockConfig(mlp=shared, experts=_experts(settings, shared))
    config = read_model(
        settings,
        [blocks[kind] for kind in kinds],
        d_model=d_model,
        eps=eps,
        default_vocabulary=131072,
        default_context=4096,
    )
    plain = {"norm": "norm", "mlp_norm": "norm", "mlp": "mixer"}
    plain |= mamba_names("mixer", mamba) | attention_names("mixer")
    names: Names = {
        "norm": "norm_f",
        **layer_names(range(len(kinds)), plain),
        **layer_names((i for i, kind in enumerate(kinds) if kind == "moe"), _EXPERT_NAMES),
    }
    return config, Layout(names, unused=("mtp.",))  # the heads for multi-token prediction


def _mamba(settings: Settings, eps: float) -> Mamba2Config:
    """The older keys come first because they win in transformers."""
    require_silu(settings, "mamba_hidden_act")
    bias = settings.flag("use_bias", default=False)
    return Mamba2Config(
        heads=settings.size("mamba_num_heads", default=128),
        head_dim=settings.size("mamba_head_dim", default=64),
        d_state=settings.size("ssm_state_size", default=128),
        groups=settings.size("mamba_n_groups", "n_groups", default=8),
        d_conv=settings.size("mamba_d_conv", "conv_kernel", default=4),
        in_bias=bias,
        out_bias=bias,
        conv_bias=settings.flag("mamba_conv_bias", "use_conv_bias", default=True),
        norm=NormConfig(eps=eps),
        dt_limit=settings.limits("mamba_dt_limit", "time_step_limit"),
    )


def _mlp(settings: Settings, width_key: str, default_width: int) -> MLPConfig:
    return MLPConfig(
        width=settings.size(width_key, default=default_width),
        activation=read_activation(settings, "mlp_hidden_act", "relu2"),
        gating="none",
        bias=settings.flag("mlp_bias", default=False),
    )


def _experts(settings: Settings, shared: MLPConfig) -> ExpertsConfig:
    return ExpertsConfig(
        count=settings.size("n_routed_experts", "num_local_experts", default=8),
        top_k=settings.size("num_experts_per_tok", default=2),
        width=settings.size("moe_intermediate_size", default=7688),
        activation=shared.activation,
        gated=False,
        scoring="sigmoid",
        normalize=settings.flag("norm_topk_prob", default=True),
        scale=settings.number("routed_scaling_factor", default=1.0),
        score_bias=True,
        groups=settings.size("n_group", default=1),
        top_groups=settings.size("topk_group", default=1),
        d_latent=settings.size("moe_latent_size") if settings.has("moe_latent_size") else None,
        latent_bias=shared.bias,
    )
