"""A scan's forward and backward passes, a segment of tokens at a time.

Nothing but the inputs is saved for the backward pass. It first reruns the scan for the state that
enters each segment. It then walks the segments from last to first, differentiating one at a time
and handing the state's gradient on. So its memory is that of one segment, whatever the length.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

Arguments = Mapping[str, Any]
Span = tuple[slice | None, slice]  # cuts (batch, length, ...) out of a per-token tensor
Gradients = Callable[[Arguments, Sequence[Tensor]], dict[str, Tensor]]

_PACKING = ("offsets", "slots", "past_lengths")


@dataclass(frozen=True)
class Shortcut:
    """A quicker way than autograd to the gradients of one segment, for some arguments."""

    takes: Callable[[Arguments], bool]
    gradients: Gradients
    """Those of every real input, given the segment's arguments and its outputs' gradients."""
    length: Callable[[Arguments], int]
    """The tokens in its segments."""


@dataclass(frozen=True)
class Scan:
    """What an op must offer to be run in segments."""

    segment: Callable[..., Sequence[Tensor]]
    """The op on dense input with every state given, in differentiable PyTorch."""
    length: int
    """The tokens in a segment."""
    native_backward: Callable[[Arguments], bool] = lambda _: False
    """Whether a kernel takes the place of a call's backward pass here, on the CPU and CUDA."""
    shortcut: Shortcut | None = None


@dataclass(frozen=True)
class _Sequence:
    spans: list[Span]  # in the order that the scan meets them
    rows: slice  # of the states
    fresh: bool


class Segments:
    def __init__(
        self, scan: Scan, states: Iterable[str], per_token: Iterable[str], arguments: Arguments
    ) -> None:
        self._scan = scan
        self._states = list(states)
        self._arguments = arguments
        self._per_token = [name for name in per_token if arguments[name] is not None]

    def forward(self, outputs: Sequence[Tensor]) -> None:
        y, *pools = outputs
        for name, pool in zip(self._states, pools, strict=True):
            if self._arguments[name] is not None:
                pool.copy_(self._arguments[name])
        for sequence in self._sequences(self._scan.length):
            states = self._start(sequence, pools)
            for span in sequence.spans:
                y[span], *states = self._scan.segment(**self._cut(span, states))
            for pool, state in zip(pools, states, strict=True):
                pool[sequence.rows] = state

    def backward(
        self,
        run: Callable[..., Sequence[Tensor]],
        upstream: Sequence[Tensor],
        wanted: Sequence[str],
    ) -> list[Tensor]:
        """The gradients of the inputs `wanted`. `run` is the quickest way to the op's outputs."""
        y_gradient, *pool_gradients = upstream
        states = self._states
        gradients = {name: self._zeros(name) for name in wanted if name not in states}
        gradients |= {name: g.clone() for name, g in zip(states, pool_gradients, strict=True)}
        differentiate: Gradients = partial(pull_back, self._scan.segment, wanted=list(gradients))
        length, shortcut = self._scan.length, self._scan.shortcut
        if shortcut and shortcut.takes(self._arguments):
            differentiate, length = shortcut.gradients, shortcut.length(self._arguments)
        for sequence in self._sequences(length):
            entering = [self._start(sequence, pool_gradients)]
            for span in sequence.spans[:-1]:
                entering.append(list(run(**self._cut(span, entering[-1]))[1:]))
            leaving = [gradient[sequence.rows] for gradient in pool_gradients]
            for span in reversed(sequence.spans):
                found = differentiate(self._cut(span, entering.pop()), [y_gradient[span], *leaving])
                leaving = [found.pop(name) for name in states]
                for name in found.keys() & gradients.keys():
                    gradients[name][span if name in self._per_token else ...].add_(found[name])
            for name, gradient in zip(states, leaving, strict=True):
                gradients[name][sequence.rows] = 0 if sequence.fresh else gradient
        return [gradients[name].to(self._arguments[name].dtype) for name in wanted]

    def _zeros(self, name: str) -> Tensor:
        return torch.zeros_like(self._arguments[name], memory_format=torch.contiguous_format)

    def _sequences(self, length: int) -> Iterator[_Sequence]:
        offsets, slots, past_lengths = (self._arguments[name] for name in _PACKING)
        if offsets is None:
            end = self._arguments[self._per_token[0]].shape[1]
            yield _Sequence(self._spans(slice(None), 0, end, length), slice(None), fresh=False)
            return
        for b, (begin, end) in enumerate(pairwise(offsets.tolist())):
            slot = b if slots is None else int(slots[b])
            fresh = past_lengths is not None and int(past_lengths[b]) == 0
            yield _Sequence(self._spans(None, begin, end, length), slice(slot, slot + 1), fresh)

    def _spans(self, batch: slice | None, begin: int, end: int, length: int) -> list[Span]:
        borders = pairwise([*range(begin, end, length), end])
        spans = [(batch, slice(*border)) for border in borders]
        return spans[::-1] if self._arguments.get("reverse") else spans

    def _start(self, sequence: _Sequence, like: Sequence[Tensor]) -> list[Tensor]:
        given = (self._arguments[name] for name in self._states)
        return [
            torch.zeros_like(other[sequence.rows])
            if pool is None or sequence.fresh
            else pool[sequence.rows].to(other.dtype)
            for pool, other in zip(given, like, strict=True)
        ]

    def _cut(self, span: Span, states: Sequence[Tensor]) -> dict[str, Any]:
        return {
            **self._arguments,
            **dict.fromkeys(_PACKING),
            **{name: self._arguments[name][span] for name in self._per_token},
            **dict(zip(self._states, states, strict=True)),
        }


def pull_back(
    function: Callable[..., Any],
    arguments: Arguments,
    upstream: Sequence[Tensor],
    wanted: Sequence[str],
) -> dict[str, Tensor]:
    """The gradients of the arguments `wanted`, given those of the function's outputs."""

    def outputs(varied: dict[str, Tensor]) -> list[Tensor]:
        results = function(**{**arguments, **varied})
        return [results] if isinstance(results, Tensor) else list(results)

    # Autograd itself is switched off inside a torch.library op; torch.func is not.
    pull = torch.func.vjp(outputs, {name: arguments[name] for name in wanted})[1]
    gradients: dict[str, Tensor] = pull(list(upstream), retain_graph=False)[0]
    return gradients
