"""What a language model is made of, in the same terms for every checkpoint family."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

from ssmrt.models.errors import CheckpointError

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]
Mamba3Decay = Literal["heavy_tail", "softplus"]

MAX_CONTEXT = 2**31 - 1  # positions are int32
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
class RotaryConfig:
    frequencies: tuple[float, ...]  # radians per position, one for each rotated pair
    interleaved: bool = False
    scale: float = 1.0  # multiplies the cosine and the sine
    scaled_context: int = 0  # the context length that linear or YaRN scaling gives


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
    """`h += mamba(u) + attention(u)`, then `h += mlp(u) + experts(u)`, each on `u = norm(h)`.

    Any part may be absent.
    """

    mamba: Mamba1Config | Mamba2Config | Mamba3Config | None = None
    attention: AttentionConfig | None = None
    mlp: MLPConfig | None = None
    experts: ExpertsConfig | None = None
    side: SideConfig | None = None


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

    def with_note(self, note: str) -> Self:
        return replace(self, notes=(*self.notes, note))
