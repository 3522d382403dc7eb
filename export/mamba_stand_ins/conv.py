"""The functions of the causal_conv1d package. Theirs are channels first, and ours last."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssmrt.custom_ops import causal_conv1d
from ssmrt.export.mamba_stand_ins.arguments import cast, wide
from ssmrt.export.mamba_stand_ins.runs import Runs, runs_of

_ACTIVATIONS = {None: "none", "silu": "silu", "swish": "silu"}


def convolve(
    x: Tensor,  # (batch, length, channels)
    weight: Tensor,  # (channels, width) or (channels, 1, width)
    bias: Tensor | None,
    activation: str | None,
    state: Tensor | None = None,  # (batch, width - 1, channels)
    runs: Runs | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, and the state of each sequence."""
    if activation not in _ACTIVATIONS:
        raise NotImplementedError(f"activation must be None, 'silu' or 'swish', not {activation!r}")
    runs, small = runs or Runs(), wide(x.dtype)
    y, state = causal_conv1d(
        runs.pack(x),
        cast(weight.flatten(1), small),
        cast(bias, small),
        runs.starting(cast(state, small)),
        runs.offsets,
        activation=_ACTIVATIONS[activation],
    )
    return runs.unpack(y, x), state


def convolve_cached(
    conv1d: nn.Conv1d, x: Tensor, activation: str | None, conv_state: Tensor | None
) -> Tensor:
    """Apply a module's convolution to x: (batch, length, channels), advancing its cache if any."""
    if conv_state is None:
        return convolve(x, conv1d.weight, conv1d.bias, activation)[0]
    return causal_conv1d_update(x.mT, conv_state, conv1d.weight, conv1d.bias, activation).mT


def causal_conv1d_fn(
    x: Tensor,  # (batch, channels, length)
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | str | None = None,
    initial_states: Tensor | None = None,  # (batch, channels, width - 1)
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    if isinstance(seq_idx, str):  # version 1.0 had the activation in this place
        seq_idx, activation = None, seq_idx
    runs = runs_of(seq_idx)
    state = None if initial_states is None else initial_states.mT
    y, state = convolve(x.mT, weight, bias, activation, state, runs)
    y = y.mT.contiguous() if x.stride(-1) == 1 else y.mT  # upstream keeps the input's layout
    if not return_final_states:
        return y
    final = cast(runs.final(state).mT, x.dtype)
    return y, final if final_states_out is None else final_states_out.copy_(final)


def causal_conv1d_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    return causal_conv1d_fn(
        x, weight, bias, None, initial_states, return_final_states, final_states_out, activation
    )


def causal_conv1d_update(
    x: Tensor,  # (batch, channels) or (batch, channels, length)
    conv_state: Tensor,  # (batch, channels, width - 1 or more), changed in place
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,  # (batch): makes conv_state a ring, written from here
    conv_state_indices: Tensor | None = None,  # (batch): each sequence's row of conv_state
) -> Tensor:
    tokens = x if x.dim() == 3 else x[..., None]
    held = conv_state if conv_state_indices is None else conv_state[conv_state_indices]
    size, columns = held.shape[-1], torch.arange(held.shape[-1], device=x.device)
    if cache_seqlens is not None:
        oldest = cache_seqlens[:, None, None]
        held = held.gather(-1, ((columns + oldest) % size).expand_as(held))
    seen = held[..., size - (weight.shape[-1] - 1) :].mT.clone()
    y, _ = convolve(tokens.mT, weight, bias, activation, seen)
    held = torch.cat([held, cast(tokens, held.dtype)], -1)[..., tokens.shape[-1] :]
    if cache_seqlens is not None:
        held = held.gather(-1, ((columns - oldest - tokens.shape[-1]) % size).expand_as(held))
    if conv_state_indices is None:
        conv_state.copy_(held)
    else:
        conv_state[conv_state_indices] = held
    return y.mT if x.dim() == 3 else y[:, 0]


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """The tail of each sequence of x: (tokens, channels), as (sequences, channels, state_len)."""
    tokens = cu_seqlens[1:, None] + torch.arange(-state_len, 0, device=x.device)
    rows = torch.where(tokens >= cu_seqlens[:-1, None], tokens + 1, 0)
    return F.pad(x, (0, 0, 1, 0))[rows].mT
