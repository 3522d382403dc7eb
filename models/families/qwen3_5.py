"""Qwen3.5 and Qwen3-Next: Gated DeltaNet or gated attention, then an MLP or experts."""

from collections.abc import Collection
from dataclasses import replace

from ssmrt.models.checkpoint.settings import Settings
from ssmrt.models.checkpoint.weights import Joined, Layout, Names, PerExpert, Rows, layer_names
from ssmrt.models.config import (
    AttentionConfig,
    BlockConfig,
    DeltaConfig,
    ExpertsConfig,
    ModelConfig,
    NormConfig,
)
from ssmrt.models.families.names import LLAMA_NAMES, expert_names
from ssmrt.models.families.rotary import read_rotary
from ssmrt.models.families.shared_keys import (
    read_attention,
    read_attention_layers,
    read_delta,
    read_gated_mlp,
    read_model,
)

_SHARED = "mlp.shared_expert."
_NAMES: Names = {
    **LLAMA_NAMES,
    "delta": "linear_attn",
    "delta.A": "linear_attn.A_log",
    "experts.router": "mlp.gate",
    **expert_names("mlp.experts"),
    "experts.shared.router": "mlp.shared_expert_gate",
    "experts.shared.w_in": PerExpert((_SHARED + "gate_proj.weight", _SHARED + "up_proj.weight")),
    "experts.shared.w_out": PerExpert((_SHARED + "down_proj.weight",)),
}
HEAD_PREFIX = "mtp."
# The vision tower, and the prediction head, which is read apart.
_UNUSED = ("visual.", HEAD_PREFIX)
_HEAD_NAMES: Names = {
    "embedding_norm": "mtp.pre_fc_norm_embedding",
    "state_norm": "mtp.pre_fc_norm_hidden",
    "fc": "mtp.fc",
    "norm": "mtp.norm",
}


def qwen3_5(settings: Settings, stored: Collection[str]) -> tuple[ModelConfig, Layout]:
    settings = settings.with_defaults(hidden_size=4096, num_key_value_heads=4, vocab_size=248320)
    mlp = read_gated_mlp(settings, 12288)
    return _model(settings, [BlockConfig(mlp=mlp) for _ in read_attention_layers(settings, 32)])


def qwen3_5_moe(settings: Settings, stored: Collection[str]) -> tuple[ModelConfig, Layout]:
    settings = settings.with_defaults(vocab_size=248320, num_experts=256, num_experts_per_tok=8)
    block = BlockConfig(experts=_experts(settings, normalize=True))
    return _model(settings, [block for _ in read_attention_layers(settings, 40)])


def qwen3_next(settings: Settings, stored: Collection[str]) -> tuple[ModelConfig, Layout]:
    blocks = [BlockConfig(mlp=read_gated_mlp(settings, 5632))]
    blocks *= len(read_attention_layers(settings, 48))
    if settings.size("num_experts", default=512, least=0):
        experts = _experts(settings, normalize=settings.flag("norm_topk_prob", default=True))
        step = settings.size("decoder_sparse_step", default=1)
        for layer in set(range(step - 1, len(blocks), step)) - settings.indices("mlp_only_layers"):
            blocks[layer] = BlockConfig(experts=experts)
    return _model(settings, blocks, by_key_head=True)


def _experts(settings: Settings, *, normalize: bool) -> ExpertsConfig:
    return ExpertsConfig(
        count=settings.size("num_experts", default=512),
        top_k=settings.size("num_experts_per_tok", default=10),
        width=settings.size("moe_intermediate_size", default=512),
        activation="silu",
        normalize=normalize,
        shared_width=settings.size("shared_expert_intermediate_size", default=512),
    )


def _model(
    settings: Settings, feed_forwards: list[BlockConfig], *, by_key_head: bool = False
) -> tuple[ModelConfig, Layout]:
    """Adds a mixer to each of `feed_forwards`."""
    settings = settings.with_defaults(num_attention_heads=16, head_dim=256)
    if not settings.flag("attn_output_gate", default=True):
        settings.refuse("attn_output_gate", "this family's attention always has that gate")
    d_model = settings.size("hidden_size", default=2048)
    norm = NormConfig(eps=settings.number("rms_norm_eps", default=1e-6), unit_offset=True)
    delta = read_delta(settings, eps=norm.eps)
    attention = read_attention(settings, d_model=d_model, default_kv_heads=2)
    # A text's three kinds of position are equal, so mrope_section changes nothing.
    rotated = settings.number("partial_rotary_factor", default=0.25, positive=True)
    rotary = read_rotary(settings, attention.head_dim, rotated)
    attention = replace(attention, rotary=rotary, qk_norm=norm, gated=True)

    attends = read_attention_layers(settings, len(feed_forwards))
    blocks = [
        replace(block, attention=attention) if is_attention else replace(block, delta=delta)
        for block, is_attention in zip(feed_forwards, attends, strict=True)
    ]
    config = read_model(
        settings,
        blocks,
        d_model=d_model,
        eps=norm.eps,
        default_vocabulary=151936,
        default_context=32768,
    )
    names: Names = {
        **_NAMES,
        "attention.q_proj": _q_and_gate(attention),
        "delta.in_proj": _by_key_head(delta) if by_key_head else _in_four_parts(delta),
    }
    layout = Layout({"norm": "norm", **layer_names(range(len(blocks)), names)}, unused=_UNUSED)
    return replace(config, norm=norm), layout


def prediction_head(model: ModelConfig) -> tuple[ModelConfig, Layout] | None:
    """The head is one more layer like the model's last with attention. None for other families."""
    block = next((block for block in reversed(model.blocks) if block.attention), None)
    if not model.family.startswith(("qwen3_5", "qwen3_next")) or not (block and block.attention):
        return None
    names: Names = {**_NAMES, "attention.q_proj": _q_and_gate(block.attention)}
    layout = Layout({**_HEAD_NAMES, **layer_names([0], names, HEAD_PREFIX)})
    return replace(model, blocks=(block,)), layout


def _q_and_gate(attention: AttentionConfig) -> Joined:
    return Joined((Rows("self_attn.q_proj", (attention.head_dim,) * 2, groups=attention.heads),))


def _in_four_parts(delta: DeltaConfig) -> Joined:
    qkv, heads = delta.qkv_widths, delta.heads
    widths = {"qkv": sum(qkv), "z": qkv[-1], "b": heads, "a": heads}
    return Joined(tuple(Rows(f"linear_attn.in_proj_{n}", (rows,)) for n, rows in widths.items()))


def _by_key_head(delta: DeltaConfig) -> Joined:
    """Qwen3-Next stores each key head's rows of q, k, v and z together, and likewise b and a."""
    heads = delta.heads // delta.key_heads
    key, value = delta.key_dim, heads * delta.value_dim
    qkvz = Rows("linear_attn.in_proj_qkvz", (key, key, value, value), groups=delta.key_heads)
    return Joined((qkvz, Rows("linear_attn.in_proj_ba", (heads, heads), groups=delta.key_heads)))
