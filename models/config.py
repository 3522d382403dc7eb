"""What a language model is made of, in the same terms for every checkpoint family."""

import math
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Literal, Self

from ssmrt.models.errors import CheckpointError

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]
Mamba3Decay = Literal["heavy_tail", "softplus"]

MAX_CONTEXT = 2**31 - 1  # positions are int32
_ADDED = {"added": True}  # marks a field that release 0.1 did not have


def stable_repr(value: object) -> str:
    """`repr` without the added fields that have their defaults.

    A model's fingerprint is made from it, so a saved state also fits a later release's export.
    """
    if type(value) is tuple:
        return f"({', '.join(map(stable_repr, value))}{',' if len(value) == 1 else ''})"
    if not is_dataclass(value):
        return repr(value)
    shown = [
        f"{each.name}={stable_repr(getattr(value, each.name))}"
        for each in fields(value)
        if not (each.metadata.get("added") and getattr(value, each.name) == each.default)
    ]
    return f"{type(value).__name__}({', '.join(shown)})"


_MAX_HEAD_DIM = 256  # of the attention ops


def divide(total: int, parts: int, total_name: str, parts_name: str) -> int:
    """`total / parts`, for sizes from a config that must divide evenly."""
    if parts < 1 or total % parts:
        raise CheckpointError(
            f"config.json is inconsistent: {total_name} ({total}) is not a multiple of "
            f"{parts_name} ({parts}); use the config that was saved with the weights"
        )
    return total // parts


@dataclass(frozen=True, kw_only=True)
class NormConfig:
    """RMSNorm, or LayerNorm with a bias."""

    eps: float
    layer_norm: bool = False
    weighted: bool = True
    unit_offset: bool = field(default=False, metadata=_ADDED)
    """It multiplies by 1 + weight."""


@dataclass(frozen=True, kw_only=True)
class Mamba1Config:
    d_inner: int
    d_state: int
    d_conv: int
    dt_rank: int
    bias: bool
    conv_bias: bool
    selection_norm: NormConfig | None = None  # on each of dt, B and C


@dataclass(frozen=True, kw_only=True)
class Mamba2Config:
    heads: int
    head_dim: int
    d_state: int
    groups: int
    d_conv: int
    in_bias: bool
    out_bias: bool
    conv_bias: bool
    norm: NormConfig | None  # None: the output is only gated
    norm_before_gate: bool = False
    dt_limit: tuple[float, float] = (0.0, math.inf)
    d_mlp: int = 0  # channels that bypass the scan as a gated MLP
    D_per_channel: bool = False

    def __post_init__(self) -> None:
        divide(self.heads, self.groups, "the number of Mamba heads", "their groups")


@dataclass(frozen=True, kw_only=True)
class Mamba3Config:
    heads: int
    head_dim: int
    d_state: int
    groups: int
    angles: int
    mimo_rank: int | None  # None: SISO, which differs from rank 1 in how it pairs for rotation
    out_norm: bool
    decay: Mamba3Decay
    A_floor: float

    def __post_init__(self) -> None:
        divide(self.heads, self.groups, "the number of Mamba heads", "their groups")
        divide(self.d_state, 2, "d_state", "the size of a rotated pair")


@dataclass(frozen=True, kw_only=True)
class DeltaConfig:
    """A Gated DeltaNet layer."""

    key_heads: int
    heads: int  # of values
    key_dim: int
    value_dim: int
    d_conv: int
    norm: NormConfig  # on each head's output, before its gate
    beta_scale: float = 1.0  # 2 lets the state's transition have negative eigenvalues

    def __post_init__(self) -> None:
        divide(self.heads, self.key_heads, "the number of value heads", "the key heads")

    @property
    def qkv_widths(self) -> list[int]:
        d_key = self.key_heads * self.key_dim
        return [d_key, d_key, self.heads * self.value_dim]


@dataclass(frozen=True, kw_only=True)
class ShortConvConfig:
    """LFM2's causal convolution between two multiplicative gates."""

    d_conv: int
    bias: bool


@dataclass(frozen=True, kw_only=True)
class RotaryConfig:
    frequencies: tuple[float, ...]  # radians per position, one for each rotated pair
    interleaved: bool = False
    scale: float = 1.0  # multiplies the cosine and the sine
    scaled_context: int = field(default=0, metadata=_ADDED)
    """The context length that linear or YaRN scaling gives."""


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """Causal self-attention."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rotary: RotaryConfig | None
    in_bias: bool = False
    out_bias: bool = False
    fused: bool = False  # one projection gives q, k and v, then the MLP's up and gate
    d_conv: int = 0  # with `fused`: taps of a causal convolution over q, k and v
    d_mlp: int = 0  # with `fused`: channels that bypass attention as a gated MLP
    adapter_rank: int = 0
    qk_norm: NormConfig | None = field(default=None, metadata=_ADDED)
    """On q and k, before the rotation."""
    qk_norm_per_head: bool = field(default=True, metadata=_ADDED)
    """Or else over all heads together."""
    gated: bool = field(default=False, metadata=_ADDED)
    """q's projection also gives a sigmoid gate for the output."""

    def __post_init__(self) -> None:
        divide(self.heads, self.kv_heads, "the number of attention heads", "the key/value heads")
        if self.head_dim > _MAX_HEAD_DIM:
            raise CheckpointError(
                f"config.json has attention heads of {self.head_dim} elements, which is not "
                f"supported; the supported sizes are 1 to {_MAX_HEAD_DIM}"
            )
        if self.rotary and 2 * len(self.rotary.frequencies) > self.head_dim:
            raise CheckpointError(
                f"config.json is inconsistent: it rotates {2 * len(self.rotary.frequencies)} "
                f"elements of attention heads that have {self.head_dim}; use the config that was "
                "saved with the weights"
            )


@dataclass(frozen=True, kw_only=True)
class MLPConfig:
    width: int
    activation: Activation
    # Two projections, one whose halves come in the order named, or no gate at all.
    gating: Literal["separate", "gate_up", "up_gate", "none"] = "separate"
    bias: bool = False
    adapter_rank: int = 0


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    count: int
    top_k: int
    width: int
    activation: Activation
    gated: bool = True
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = False
    scale: float = 1.0
    score_bias: bool = False
    groups: int = 1
    top_groups: int = 1
    d_latent: int | None = None  # the experts work in a narrower space, between two projections
    latent_bias: bool = False
    shared_width: int = field(default=0, metadata=_ADDED)
    """Of one more expert that every token uses, under a sigmoid gate."""

    def __post_init__(self) -> None:
        if self.activation == "gelu_tanh":
            raise CheckpointError(
                "config.json gives the experts the tanh form of GELU, which is not supported; the "
                "supported activations are silu, gelu, relu and relu2"
            )
        per_group = divide(self.count, self.groups, "the number of experts", "their groups")
        if self.top_groups > self.groups or self.top_k > per_group * self.top_groups:
            raise CheckpointError(
                f"config.json is inconsistent: it picks {self.top_k} of {self.count} experts from "
                f"{self.top_groups} of {self.groups} groups; use the config that was saved with "
                "the weights"
            )


@dataclass(frozen=True, kw_only=True)
class SideConfig:
    """Zamba2's shared transformer. It reads `[residual | embedded tokens]`, and its output is
    added to a mixer's input."""

    attention: AttentionConfig
    mlp: MLPConfig


@dataclass(frozen=True, kw_only=True)
class BlockConfig:
    """`h += mixer(u) + attention(u)`, then `h += mlp(u) + experts(u)`, each on `u = norm(h)`.

    The mixer is `mamba`, `delta` or `short_conv`. Any part may be absent.
    """

    mamba: Mamba1Config | Mamba2Config | Mamba3Config | None = None
    delta: DeltaConfig | None = field(default=None, metadata=_ADDED)
    short_conv: ShortConvConfig | None = field(default=None, metadata=_ADDED)
    attention: AttentionConfig | None = None
    mlp: MLPConfig | None = None
    experts: ExpertsConfig | None = None
    side: SideConfig | None = None
    post_norm: bool = field(default=False, metadata=_ADDED)
    """Each branch reads h itself, and its output is normalised."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    family: str
    d_model: int
    vocab_size: int  # the width of the logits
    token_count: int  # real tokens; the rest of the vocabulary is padding
    blocks: tuple[BlockConfig, ...]
    norm: NormConfig
    tie_embeddings: bool
    embedding_scale: float = 1.0
    context_limit: int | None = None
    notes: tuple[str, ...] = ()  # what was assumed or merged, to show to the user

    @staticmethod
    def from_pretrained(source: str) -> "ModelConfig":
        """A checkpoint's config. PEFT calls this as it saves an adapter, by transformers' name."""
        from ssmrt.models.loading import read_config

        return read_config(source)

    def with_note(self, note: str) -> Self:
        return replace(self, notes=(*self.notes, note))
