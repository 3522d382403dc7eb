"""Rotary frequencies from a config.

They are computed in fp32, as in training, because multiplying a frequency by a large position
magnifies a difference in its last bit.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ssmrt.models.checkpoint.settings import Settings
from ssmrt.models.config import MAX_CONTEXT, RotaryConfig
from ssmrt.models.errors import CheckpointError

_MAX_ROTATED = 4096


def plain_frequencies(base: float, rotated: int) -> Tensor:
    """An odd width rotates one element more, as in transformers and mamba_ssm."""
    if not 0 < rotated <= _MAX_ROTATED:
        raise CheckpointError(
            f"config.json rotates {rotated} elements of each attention head; the supported "
            f"range is 1 to {_MAX_ROTATED}"
        )
    return 1.0 / base ** (torch.arange(0, rotated, 2, dtype=torch.float32) / rotated)


def read_rotary(settings: Settings, head_dim: int, fraction: float | None = None) -> RotaryConfig:
    """From `rope_parameters`, or the older `rope_theta` and `rope_scaling`.

    `fraction` is the default share of a head that is rotated, in families that rotate a part.
    """
    rope = settings.section("rope_scaling", "rope_parameters")
    base = rope.number(
        "rope_theta", default=settings.number("rope_theta", default=10000.0), positive=True
    )
    if fraction is None:
        for where in (settings, rope):
            if where.number("partial_rotary_factor", default=1.0) != 1:
                where.refuse("partial_rotary_factor", "this family supports only 1.0")
    rotated = int(head_dim * rope.number("partial_rotary_factor", default=fraction or 1.0))
    frequencies = plain_frequencies(base, rotated)
    scaling = rope.choice("rope_type", "type", among=_SCALINGS, default="default")
    frequencies, scale = scaling(frequencies, base, rope, settings)
    context = 0.0
    if scaling is _linear:
        context = rope.number("factor") * settings.number("max_position_embeddings", default=0)
    elif scaling is _yarn:
        context = _yarn_factor(rope, settings) * _trained_length(rope, settings)
    return RotaryConfig(
        frequencies=tuple(frequencies.tolist()),
        scale=scale,
        scaled_context=int(min(context, MAX_CONTEXT)),
    )


def _trained_length(rope: Settings, settings: Settings) -> int:
    """Where both state it, the top level wins, as in transformers."""
    key = "original_max_position_embeddings"
    if rope.has(key) and not settings.has(key):
        return rope.size(key)
    return settings.size(key, "max_position_embeddings")


def _yarn_factor(rope: Settings, settings: Settings) -> float:
    if rope.is_null("factor"):
        return settings.size("max_position_embeddings") / _trained_length(rope, settings)
    return rope.number("factor", positive=True)


def _unchanged(plain: Tensor, base: float, rope: Settings, top: Settings) -> tuple[Tensor, float]:
    return plain, 1.0


def _linear(plain: Tensor, base: float, rope: Settings, top: Settings) -> tuple[Tensor, float]:
    return plain / rope.number("factor", positive=True), 1.0


def _llama3(plain: Tensor, base: float, rope: Settings, top: Settings) -> tuple[Tensor, float]:
    """Divides the low frequencies by the factor, keeps the high ones, and blends those between."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        rope.refuse("high_freq_factor", "it must be at least low_freq_factor")
    turns = _trained_length(rope, top) / (2 * math.pi / plain)
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - kept) * plain / rope.number("factor", positive=True) + kept * plain, 1.0


def _yarn(plain: Tensor, base: float, rope: Settings, top: Settings) -> tuple[Tensor, float]:
    """As `_llama3`, but the blend is linear in the pair's index, and q and k are amplified."""
    trained, pairs = _trained_length(rope, top), len(plain)
    factor = _yarn_factor(rope, top)
    if base <= 1:
        rope.refuse("rope_theta", "it must be above 1")

    def pair_that_turns(key: str, default: float) -> float:
        turns = rope.number(key, default=default) or default
        return pairs * math.log(trained / (2 * math.pi * turns)) / math.log(base)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if rope.flag("truncate", default=True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)
    above, below = rope.number("mscale", default=0), rope.number("mscale_all_dim", default=0)
    scale = gain(above) / gain(below) if above and below else gain(1)
    frequencies = slowed * plain / factor + (1 - slowed) * plain
    return frequencies, rope.number("attention_factor", default=scale, positive=True)


_SCALINGS: dict[str, Callable[[Tensor, float, Settings, Settings], tuple[Tensor, float]]] = {
    "default": _unchanged,
    "dynamic": _unchanged,  # it departs from the default only beyond the context limit
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
