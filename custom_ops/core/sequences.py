"""Dense and packed sequences, as the references of the stateful ops see them.

Dense input is `(batch, length, ...)`, with one row of state for each sequence. Packed input is
`(tokens, ...)`: sequence b is the tokens `offsets[b]:offsets[b + 1]`, its state is row `slots[b]`
of a pool (row b without `slots`), and it starts from zeros when `past_lengths[b]` is 0.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ssmrt.custom_ops.core.op import state_like

# Takes a function that cuts the sequences at hand, as `(batch, length, ...)`, out of any
# per-token input, and their states. Returns the output and the new states.
DenseOp = Callable[[Callable[[Tensor], Tensor], list[Tensor]], tuple[Tensor, list[Tensor]]]


def new_state(x: Tensor, state: Tensor | None, offsets: Tensor | None, *shape: int) -> Tensor:
    """An uninitialised state output whose rows have `shape`."""
    if state is not None:
        return state_like(x, *state.shape)
    return state_like(x, x.shape[0] if offsets is None else offsets.shape[0] - 1, *shape)


def starting_state(x: Tensor, state: Tensor | None, offsets: Tensor | None, *shape: int) -> Tensor:
    """`state` in the type that references compute in, or zeros."""
    start = new_state(x, state, offsets, *shape)
    return start.zero_() if state is None else state.to(start.dtype)


def over_sequences(
    dense: DenseOp,
    x: Tensor,
    pools: Sequence[Tensor],
    offsets: Tensor | None,
    slots: Tensor | None,
    past_lengths: Tensor | None,
) -> tuple[Tensor, list[Tensor]]:
    """Apply `dense` to each sequence. Returns an output like `x` and the updated pools."""
    if offsets is None:
        y, states = dense(lambda tensor: tensor, list(pools)) if x.shape[1] else (x, list(pools))
        return y.to(x.dtype), states

    y = torch.empty_like(x)
    pools = [pool.clone() for pool in pools]
    for b, (begin, end) in enumerate(pairwise(offsets.tolist())):
        slot = b if slots is None else int(slots[b])
        fresh = past_lengths is not None and int(past_lengths[b]) == 0
        states = [pool[slot, None].clone() for pool in pools]
        if fresh:
            states = [torch.zeros_like(state) for state in states]
        if end > begin:
            y[None, begin:end], states = dense(_cut(begin, end), states)
        for pool, state in zip(pools, states, strict=True):
            pool[slot] = state[0]
    return y, pools


def _cut(begin: int, end: int) -> Callable[[Tensor], Tensor]:
    return lambda tensor: tensor[None, begin:end]
