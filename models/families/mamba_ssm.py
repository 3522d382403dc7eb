"""What mamba_ssm's `MambaLMHeadModel` saves: Mamba-1, -2 or -3, attention layers and gated MLPs."""

import math
from collections.abc import Callable, Collection

from ssmrt.models.checkpoint.settings import Settings
from ssmrt.models.checkpoint.weights import Layout, layer_names
from ssmrt.models.config import (
    AttentionConfig,
    BlockConfig,
    Mamba1Config,
    Mamba2Config,
    Mamba3Config,
    MLPConfig,
    ModelConfig,
    NormConfig,
    RotaryConfig,
    divide,
)
from ssmrt.models.families.names import mamba_names
from ssmrt.models.families.rotary import plain_frequencies

_EPS = 1e-5
# Options that steer only initialisation or speed.
_INERT = {
    *("dt_min", "dt_max", "dt_init", "dt_scale", "dt_init_floor", "conv_init", "A_init_range"),
    *("chunk_size", "use_fast_path", "use_mem_eff_path", "sequence_parallel", "process_group"),
    *("layer", "layer_idx", "device", "dtype"),
}
_MAMBA1_OPTIONS = {"d_state", "d_conv", "expand", "dt_rank", "conv_bias", "bias"}
_MAMBA2_OPTIONS = {
    *("d_state", "d_conv", "expand", "headdim", "d_ssm", "ngroups", "D_has_hdim", "rmsnorm"),
    *("norm_before_gate", "dt_limit", "conv_bias", "bias"),
}
_ATTENTION_OPTIONS = {
    *("num_heads", "num_heads_kv", "head_dim", "mlp_dim", "qkv_proj_bias", "out_proj_bias"),
    *("softmax_scale", "causal", "d_conv", "rotary_emb_dim", "rotary_emb_base"),
    "rotary_emb_interleaved",
}


def mamba_ssm(settings: Settings, stored: Collection[str]) -> tuple[ModelConfig, Layout]:
    d_model = settings.size("d_model", default=2560)
    layers = range(settings.layer_count("n_layer", default=64))
    attention_layers = settings.indices("attn_layer_idx").intersection(layers)

    if settings.number("norm_epsilon", default=_EPS) != _EPS:
        settings.refuse("norm_epsilon", f"that option comes from a fork; only {_EPS} is supported")

    options = settings.section("ssm_cfg")
    generations: dict[str, Callable[[Settings, int], Mamba1Config | Mamba2Config | Mamba3Config]]
    generations = {"Mamba1": _mamba1, "Mamba2": _mamba2, "Mamba3": _mamba3}
    mamba = options.choice("layer", among=generations, default="Mamba1")(options, d_model)
    attention = _attention(settings.section("attn_cfg"), d_model) if attention_layers else None
    mlp = None
    if width := settings.size("d_intermediate", default=0, least=0):
        mlp = MLPConfig(width=_round_up(width, 128), activation="silu", gating="up_gate")

    tokens = settings.size("vocab_size", default=50277)
    config = ModelConfig(
        family="mamba_ssm",
        d_model=d_model,
        vocab_size=_round_up(tokens, settings.size("pad_vocab_size_multiple", default=8)),
        token_count=tokens,
        blocks=tuple(
            BlockConfig(attention=attention, mlp=mlp)
            if layer in attention_layers
            else BlockConfig(mamba=mamba, mlp=mlp)
            for layer in layers
        ),
        norm=NormConfig(eps=_EPS, layer_norm=not settings.flag("rms_norm", default=True)),
        tie_embeddings=settings.flag("tie_embeddings", default=True),
    )
    names = {
        "norm": "norm",
        **mamba_names("mixer", mamba),
        "attention": "mixer",
        "mlp_norm": "norm2",
        "mlp.up_proj": "mlp.fc1",
        "mlp.down_proj": "mlp.fc2",
    }
    return config, Layout({"norm": "norm_f", **layer_names(layers, names)})


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _mamba1(options: Settings, d_model: int) -> Mamba1Config:
    options.refuse_unknown(_MAMBA1_OPTIONS | _INERT)
    return Mamba1Config(
        d_inner=options.expanded("expand", d_model),
        d_state=options.size("d_state", default=16),
        d_conv=options.size("d_conv", default=4),
        dt_rank=options.size_or_auto("dt_rank", math.ceil(d_model / 16)),
        bias=options.flag("bias", default=False),
        conv_bias=options.flag("conv_bias", default=True),
    )


def _mamba2(options: Settings, d_model: int) -> Mamba2Config:
    options.refuse_unknown(_MAMBA2_OPTIONS | _INERT)
    d_inner = options.expanded("expand", d_model)
    d_ssm = options.size("d_ssm", default=d_inner, most=d_inner)
    head_dim = options.size("headdim", default=64)
    bias = options.flag("bias", default=False)
    return Mamba2Config(
        heads=divide(d_ssm, head_dim, "the mixer's width", "ssm_cfg.headdim"),
        head_dim=head_dim,
        d_state=options.size("d_state", default=128),
        groups=options.size("ngroups", default=1),
        d_conv=options.size("d_conv", default=4),
        in_bias=bias,
        out_bias=bias,
        conv_bias=options.flag("conv_bias", default=True),
        norm=NormConfig(eps=_EPS) if options.flag("rmsnorm", default=True) else None,
        norm_before_gate=options.flag("norm_before_gate", default=False),
        dt_limit=options.limits("dt_limit"),
        d_mlp=d_inner - d_ssm,
        D_per_channel=options.flag("D_has_hdim", default=False),
    )


def _mamba3(options: Settings, d_model: int) -> Mamba3Config:
    """Unknown options pass here, because upstream's Mamba3 swallows them too."""
    head_dim, d_state = options.size("headdim", default=64), options.size("d_state", default=128)
    rope_fraction = options.number("rope_fraction", default=0.5)
    if rope_fraction not in (0.5, 1.0):
        options.refuse("rope_fraction", "the supported values are 0.5 and 1.0")
    is_mimo = options.flag("is_mimo", default=False)
    return Mamba3Config(
        heads=divide(
            options.expanded("expand", d_model), head_dim, "the mixer's width", "ssm_cfg.headdim"
        ),
        head_dim=head_dim,
        d_state=d_state,
        groups=options.size("ngroups", default=1),
        angles=int(d_state * rope_fraction) // 2,
        mimo_rank=options.size("mimo_rank", default=4) if is_mimo else None,
        out_norm=options.flag("is_outproj_norm", default=False),
        decay="heavy_tail",
        A_floor=options.number("A_floor", default=1e-4),
    )


def _attention(options: Settings, d_model: int) -> AttentionConfig:
    options.refuse_unknown(_ATTENTION_OPTIONS | {"layer_idx", "device", "dtype"})
    if not options.flag("causal", default=False):
        options.refuse(
            "causal",
            "attention that is not causal sees later tokens and cannot generate text. If the "
            "model was trained with causal attention, set it to true",
        )
    heads = options.size("num_heads")
    if options.has("head_dim"):
        head_dim = options.size("head_dim")
    else:
        head_dim = divide(d_model, heads, "d_model", "attn_cfg.num_heads")
    rotary = None
    if rotated := options.size("rotary_emb_dim", default=0, least=0, most=head_dim):
        base = options.number("rotary_emb_base", default=10000.0, positive=True)
        rotary = RotaryConfig(
            frequencies=tuple(plain_frequencies(base, rotated).tolist()),
            interleaved=options.flag("rotary_emb_interleaved", default=False),
        )
    return AttentionConfig(
        heads=heads,
        kv_heads=options.size("num_heads_kv", default=heads),
        head_dim=head_dim,
        scale=options.number("softmax_scale", default=head_dim**-0.5, positive=True),
        rotary=rotary,
        in_bias=options.flag("qkv_proj_bias", default=True),
        out_bias=options.flag("out_proj_bias", default=True),
        fused=True,
        d_conv=options.size("d_conv", default=0, least=0),
        d_mlp=_round_up(options.size("mlp_dim", default=0, least=0), 256) // 2,
    )
