"""Everything that decides one sampled token, apart from the logits and the token's position."""

import functools
import secrets
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ssmrt.runtime.format.metadata import GenerationDefaults
from ssmrt.runtime.native.binding import SsmrtSampling
from ssmrt.runtime.types.sampling import Sampling

GOLDEN_RATIO = 0x9E3779B97F4A7C15
"""SplitMix64's increment, which spreads consecutive numbers over all 64 bits."""


@dataclass(frozen=True, eq=False, kw_only=True)
class SamplingParams:
    """The fields of `SsmrtSampling` in csrc/include/ssmrt/ssmrt.h."""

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
    forbidden: NDArray[np.bool_] | None = None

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

    @functools.cached_property
    def penalises(self) -> bool:
        """Whether it needs the `history`."""
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @functools.cached_property
    def bias_arrays(self) -> "tuple[array[int], array[float]]":
        return array("i", self.bias), array("f", self.bias.values())

    @functools.cached_property
    def struct(self) -> SsmrtSampling:
        """It points into this object."""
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
            history=self.history.buffer_info()[0],
            history_length=len(self.history),
            prompt_length=self.prompt_length,
            bias_tokens=tokens.buffer_info()[0],
            bias_values=values.buffer_info()[0],
            bias_count=len(tokens),
            forbidden=None if self.forbidden is None else self.forbidden.ctypes.data,
        )
