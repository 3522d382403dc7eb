"""Config keys that mean the same in several families of transformers."""

from ssmrt.models.checkpoint.settings import Settings
from ssmrt.models.config import (
    MAX_CONTEXT,
    Activation,
    AttentionConfig,
    BlockConfig,
    DeltaConfig,
    Mamba2Config,
    MLPConfig,
    ModelConfig,
    NormConfig,
    divide,
)

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}
MIXER_KINDS = {
    "mamba": "mamba",
    "linear_attention": "mamba",
    "attention": "attention",
    "full_attention": "attention",
}


def read_activation(
    settings: Settings, key: str = "hidden_act", default: str = "silu"
) -> Activation:
    return settings.choice(key, among=_ACTIVATIONS, default=default)


def require_silu(settings: Settings, key: str = "hidden_act") -> None:
    """For a key that sets the activation after a mixer's convolution."""
    settings.choice(key, among={"silu": None, "swish": None}, default="silu")


def require_layer_count(settings: Settings, listed: int) -> None:
    if settings.layer_count("num_hidden_layers", default=listed) != listed:
        settings.refuse("num_hidden_layers", f"it must match the {listed} layers that are listed")


def read_model(
    settings: Settings,
    blocks: list[BlockConfig],
    *,
    d_model: int,
    eps: float,
    default_vocabulary: int,
    default_tied: bool = False,
    default_context: int | None = None,
    least_context: int = 0,
) -> ModelConfig:
    vocab_size = settings.size("vocab_size", default=default_vocabulary)
    context_limit = None
    attentions = [block.side.attention if block.side else block.attention for block in blocks]
    if attention := next(filter(None, attentions), None):
        context_limit = max(
            settings.size("max_position_embeddings", default=default_context, most=MAX_CONTEXT),
            attention.rotary.scaled_context if attention.rotary else 0,
            least_context,
        )
        _require_full_causal_attention(settings, context_limit)
    return ModelConfig(
        family=str(settings.values["model_type"]),
        d_model=d_model,
        vocab_size=vocab_size,
        token_count=vocab_size,
        blocks=tuple(blocks),
        norm=NormConfig(eps=eps),
        tie_embeddings=settings.flag("tie_word_embeddings", default=default_tied),
        context_limit=context_limit,
    )


def _require_full_causal_attention(settings: Settings, context_limit: int) -> None:
    """A window that spans the whole context changes nothing, and so is accepted."""
    if not settings.flag("is_causal", default=True):
        settings.refuse("is_causal", "only causal attention can generate text")
    for key in ("attention_chunk_size", "sliding_window"):
        if settings.size(key, default=context_limit, most=MAX_CONTEXT) < context_limit:
            settings.refuse(
                key,
                f"attention over less than the context ({context_limit} tokens) is not supported. "
                "Lower max_position_embeddings to the window, or set the key to null if the model "
                "was trained without it",
            )


def read_attention(
    settings: Settings, *, d_model: int, default_kv_heads: int | None, head_dim: int | None = None
) -> AttentionConfig:
    """Attention without rotary embedding, which the caller adds."""
    heads = settings.size("num_attention_heads", default=32)
    if settings.is_null("num_key_value_heads"):
        default_kv_heads = None
    head_dim = head_dim or settings.size("head_dim", default=d_model // heads)
    bias = settings.flag("attention_bias", default=False)
    return AttentionConfig(
        heads=heads,
        kv_heads=settings.size("num_key_value_heads", default=default_kv_heads or heads),
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rotary=None,
        in_bias=bias,
        out_bias=bias,
    )


def read_gated_mlp(settings: Settings, default_width: int) -> MLPConfig:
    return MLPConfig(
        width=settings.size("intermediate_size", default=default_width),
        activation=read_activation(settings),
        bias=settings.flag("mlp_bias", default=False),
    )


def read_mamba2(settings: Settings, *, d_ssm: int, eps: float) -> Mamba2Config:
    """From the keys that start with `mamba_`."""
    require_silu(settings)
    heads = settings.size("mamba_n_heads", default=128)
    head_dim = divide(d_ssm, heads, "the mixer's width", "mamba_n_heads")
    if settings.size_or_auto("mamba_d_head", head_dim) != head_dim:
        settings.refuse("mamba_d_head", f"the mixer's width and mamba_n_heads imply {head_dim}")
    bias = settings.flag("mamba_proj_bias", default=False)
    return Mamba2Config(
        heads=heads,
        head_dim=head_dim,
        d_state=settings.size("mamba_d_state", default=256),
        groups=settings.size("mamba_n_groups", default=1),
        d_conv=settings.size("mamba_d_conv", default=4),
        in_bias=bias,
        out_bias=bias,
        conv_bias=settings.flag("mamba_conv_bias", default=True),
        norm=NormConfig(eps=eps),
        dt_limit=settings.limits("time_step_limit"),
    )


def read_delta(settings: Settings, *, eps: float) -> DeltaConfig:
    """From the keys that start with `linear_`."""
    require_silu(settings)
    require_silu(settings, "output_gate_type")
    return DeltaConfig(
        key_heads=settings.size("linear_num_key_heads", default=16),
        heads=settings.size("linear_num_value_heads", default=32),
        key_dim=settings.size("linear_key_head_dim", default=128),
        value_dim=settings.size("linear_value_head_dim", default=128),
        d_conv=settings.size("linear_conv_kernel_dim", default=4),
        norm=NormConfig(eps=eps),
    )


def read_attention_layers(settings: Settings, default_layers: int) -> list[bool]:
    """For each layer of a delta-rule hybrid, whether it attends."""
    kinds = {"linear_attention": False, "full_attention": True}
    if attends := settings.layer_kinds("layer_types", among=kinds):
        require_layer_count(settings, len(attends))
        return attends
    interval = settings.size("full_attention_interval", default=4)
    layers = settings.layer_count("num_hidden_layers", default=default_layers)
    return [(layer + 1) % interval == 0 for layer in range(layers)]
