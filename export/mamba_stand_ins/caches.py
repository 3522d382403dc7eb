"""The state that mamba_ssm's modules keep between calls while generating."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

Cache = TypeVar("Cache")


@dataclass
class InferenceParams:
    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[int, Any] = field(default_factory=dict)
    lengths_per_sample: Tensor | None = None

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()


def cache_of(
    params: InferenceParams, layer_idx: int | None, allocate: Callable[[], Cache]
) -> Cache:
    """A layer's cache, made on first use."""
    if layer_idx is None:
        raise ValueError("inference_params keeps state by layer; give the layer a layer_idx")
    if layer_idx not in params.key_value_memory_dict:
        params.key_value_memory_dict[layer_idx] = allocate()
    cache: Cache = params.key_value_memory_dict[layer_idx]
    return cache


class Recurrent(nn.Module, ABC):
    """A mixer whose cache is a few tensors of fixed size, changed in place."""

    layer_idx: int | None

    @abstractmethod
    def allocate_inference_cache(self, batch_size: int, max_seqlen: int) -> tuple[Tensor, ...]: ...

    def _get_states_from_cache(
        self, inference_params: InferenceParams, batch_size: int, initialize_states: bool = False
    ) -> tuple[Tensor, ...]:
        allocate = partial(self.allocate_inference_cache, batch_size, inference_params.max_seqlen)
        states = cache_of(inference_params, self.layer_idx, allocate)
        if initialize_states:
            for state in states:
                state.zero_()
        return states

    def _states(self, params: InferenceParams, batch_size: int) -> tuple[Tensor, ...]:
        """The states to carry on from: zeros at the start of a sequence."""
        return self._get_states_from_cache(params, batch_size, params.seqlen_offset == 0)
