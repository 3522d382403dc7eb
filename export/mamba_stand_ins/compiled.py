"""The entry points of the compiled modules, which code calls from its own autograd Functions."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmrt.export.mamba_stand_ins.arguments import cast, wide
from ssmrt.export.mamba_stand_ins.conv import causal_conv1d_fn, causal_conv1d_update
from ssmrt.export.mamba_stand_ins.selective_scan import channels_first_scan

_CHUNK = 2048


def _gradients(
    forward: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    output_gradients: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Differentiate the reference. An input that is None has None for its gradient."""
    leaves = [None if x is None else x.detach().requires_grad_() for x in inputs]
    with torch.enable_grad():
        pairs = zip(forward(*leaves), output_gradients, strict=False)
        torch.stack([(y * dy).sum() for y, dy in pairs if dy is not None]).sum().backward()
    return [None if leaf is None else leaf.grad for leaf in leaves]


def scan_fwd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
) -> list[Tensor]:
    """[ungated output, chunk states], and then the gated output if there is a `z`.

    Of the chunk states only the final state is given, in the odd entries of the last chunk. The
    rest served the compiled backward pass, and is NaN so that no model uses it unnoticed.
    """
    y, state = channels_first_scan(u, delta, A, B, C, D, None, delta_bias, delta_softplus)
    count = 1 if torch.compiler.is_exporting() else -(-u.shape[-1] // _CHUNK)
    last = torch.stack([torch.full_like(state, math.nan), state], -1).flatten(-2)[:, :, None]
    chunks = F.pad(last, (0, 0, count - 1, 0), value=math.nan)
    return [y, chunks] if z is None else [y, chunks, y * F.silu(z)]


def scan_bwd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    dout: Tensor,
    x: Tensor | None,
    out: Tensor | None,
    dz: Tensor | None,
    delta_softplus: bool,
    recompute_out_z: bool,
) -> list[Tensor | None]:
    """The gradients of u, delta, A, B, C, D and the bias, then of z, then the gated output."""
    inputs = u, delta, A, B, C, D, z, delta_bias
    forward = partial(channels_first_scan, delta_softplus=delta_softplus)
    gradients = _gradients(forward, inputs, [dout])
    if (z_gradient := gradients.pop(6)) is not None:
        gradients.append(z_gradient if dz is None else dz.copy_(z_gradient))
        if recompute_out_z:
            gradients.append(forward(*inputs)[0])
    return gradients


def oflex_fwd(
    u: Tensor,
    delta: Tensor,  # its channels, and the bias's, may be any divisor of u's
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
    nrows: int = 1,
    out_float: bool = False,
) -> list[Tensor]:
    """Also `selective_scan_cuda_core.fwd`, which is this without the last argument."""
    if (sharing := len(A) // delta.shape[1]) > 1:
        delta = delta.repeat_interleave(sharing, 1)
        delta_bias = None if delta_bias is None else delta_bias.repeat_interleave(sharing)
    u = cast(u, wide(u.dtype)) if out_float else u
    return scan_fwd(u, delta, A, B, C, D, None, delta_bias, delta_softplus)


def oflex_bwd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    delta_bias: Tensor | None,
    dout: Tensor,
    x: Tensor | None,
    delta_softplus: bool,
    nrows: int = 1,
) -> list[Tensor | None]:
    forward = partial(oflex_fwd, delta_softplus=delta_softplus, out_float=True)
    return _gradients(forward, (u, delta, A, B, C, D, delta_bias), [dout])


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
    silu: bool,
) -> list[Tensor]:
    activation = "silu" if silu else None
    y, final = causal_conv1d_fn(x, weight, bias, seq_idx, initial_states, True, None, activation)
    return [y, final]


def conv_fwd(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    """`rest` grew with the versions, and always ends in `silu`.

    Before that come nothing; seq_idx; seq_idx, initial_states and final_states_out; or those three
    with `out` in the third place.
    """
    *optional, silu = rest
    out = optional.pop(2) if len(optional) == 4 else None
    seq_idx, initial_states, final_states_out = [*optional, None, None, None][:3]
    y, final = _conv(x, weight, bias, initial_states, seq_idx, silu)
    if final_states_out is not None:
        final_states_out.copy_(final)
    return y if out is None else out.copy_(y)


def conv_bwd(
    x: Tensor, weight: Tensor, bias: Tensor | None, dout: Tensor, *rest: Any
) -> list[Tensor | None]:
    """The gradients of x, weight and bias, and in the longest form of the initial states.

    `rest` is (dx, silu), (seq_idx, dx, silu), or (seq_idx, initial_states, dfinal_states, dx,
    return_dinitial_states, silu).
    """
    if len(rest) <= 3:
        seq_idx, dx, silu = [None, *rest][-3:]
        return conv_bwd(x, weight, bias, dout, seq_idx, None, None, dx, False, silu)[:3]
    seq_idx, initial_states, dfinal_states, dx, _, silu = rest
    forward = partial(_conv, seq_idx=seq_idx, silu=silu)
    gradients = _gradients(forward, (x, weight, bias, initial_states), [dout, dfinal_states])
    return gradients if dx is None else [dx.copy_(gradients[0]), *gradients[1:]]


def conv_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    activation = "silu" if silu else None
    return causal_conv1d_update(
        x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices
    )
