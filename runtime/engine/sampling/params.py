"""Everything that decides one sampled token, apart from the logits and the token's position."""

import functools
import secrets
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from ssmrt.runtime.format.metadata import GenerationDefaults
from ssmrt.runtime.native.binding import SsmrtSampling
from ssmrt.runtime.types.sampling import Sampling

GOLDEN_RATIO = 0x9E3779B97F4A7C15
"""SplitMix64's increment, which spreads consecutive numbers over all 64 bits."""


def only(token: int, token_count: int) -> bytes:
    """The mask that allows no other token."""
    return (1 << token).to_bytes(max(token, token_count) // 8 + 1, "little")


@dataclass(eq=False, kw_only=True)
class SamplingParams:
    """The fields of `SsmrtSampling` in csrc/include/ssmrt/ssmrt.h.

    Only two may change once it is in use: `history` grows, and `allowed` is set for each token.
    """

    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logprobs: int | None
    history: "array[int]" = field(default_factory=lambda: array("i"))
    prompt_length: int = 0
    bias: Mapping[int, float] = field(default_factory=dict)
    allowed: bytes | None = None
    """A bit for each token, from the lowest of the first byte."""
    position_offset: int = 0

    @classmethod
    def of(cls, sampling: Sampling, defaults: GenerationDefaults, index: int) -> Self:
        """For reply number `index` of a request, with the model's defaults where it is silent."""

        def setting(name: str) -> float:
            value = getattr(sampling, name)
            return float(getattr(defaults, name) if value is None else value)

        seed = secrets.randbits(64) if sampling.seed is None else int(sampling.seed)
        return cls(
            seed=(seed + index * GOLDEN_RATIO) % (1 << 64),
            temperature=setting("temperature"),
            top_k=min(defaults.top_k if sampling.top_k is None else sampling.top_k, (1 << 31) - 1),
            top_p=setting("top_p"),
            min_p=setting("min_p"),
            repetition_penalty=setting("repetition_penalty"),
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            logprobs=sampling.logprobs,
            bias=sampling.logit_bias,
        )

    def after_drafts(self, drafts: Sequence[int]) -> list[Self | None]:
        """For the token after each draft. None under a mask, which holds for one token only."""
        if self.allowed is not None:
            return [None] * len(drafts)
        if not self.penalises:
            return [self] * len(drafts)
        histories = (self.history + array("i", drafts[: 1 + at]) for at in range(len(drafts)))
        return [replace(self, history=history) for history in histories]

    @functools.cached_property
    def penalises(self) -> bool:
        """Whether it needs the `history`."""
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @functools.cached_property
    def bias_arrays(self) -> "tuple[array[int], array[float]]":
        return array("i", self.bias), array("f", self.bias.values())

    @property
    def struct(self) -> SsmrtSampling:
        """It points into this object, and holds until `history` next grows."""
        struct = self._struct
        struct.allowed = self.allowed
        if self.penalises:
            struct.history, struct.history_length = self.history.buffer_info()
        return struct

    @functools.cached_property
    def _struct(self) -> SsmrtSampling:
        tokens, values = self.bias_arrays
        return SsmrtSampling(
            seed=self.seed,
            temperature=self.temperature,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            top_k=self.top_k,
            logprobs=-1 if self.logprobs is None else self.logprobs,
            prompt_length=self.prompt_length,
            bias_tokens=tokens.buffer_info()[0],
            bias_values=values.buffer_info()[0],
            bias_count=len(tokens),
            position_offset=self.position_offset,
        )
