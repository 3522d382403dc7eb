"""`SSDScan`: the Mamba-2 scan."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmrt.custom_ops.autograd.segments import Scan
from ssmrt.custom_ops.core.op import Op, widen
from ssmrt.custom_ops.core.sequences import new_state, over_sequences, starting_state
from ssmrt.custom_ops.ops.ssd_core import ssd_core
from ssmrt.custom_ops.ops.step_size import step_size


def reference(
    x: Tensor,  # (..., heads, head_dim); "..." is (batch, length), or (tokens) when packed
    dt: Tensor,  # (..., heads)
    A: Tensor,  # (heads), not positive
    B: Tensor,  # (..., groups, d_state)
    C: Tensor,  # (..., groups, d_state)
    D: Tensor | None = None,  # (heads) or (heads, head_dim)
    z: Tensor | None = None,  # like x
    dt_bias: Tensor | None = None,  # (heads)
    state: Tensor | None = None,  # (slots, heads, head_dim, d_state)
    offsets: Tensor | None = None,
    slots: Tensor | None = None,
    past_lengths: Tensor | None = None,
    *,
    dt_softplus: bool = True,
    dt_min: float = 0.0,
    dt_max: float = math.inf,
    reverse: bool = False,
) -> tuple[Tensor, Tensor]:
    """The Mamba-2 scan. Returns the output, shaped like `x`, and the new state.

    With `reverse`, each sequence is read from its last token to its first.
    """
    heads, head_dim = x.shape[-2:]
    groups, d_state = B.shape[-2:]
    delta = step_size(x, dt, dt_bias, dt_softplus).clamp(dt_min, dt_max)

    def dense(cut: Callable[[Tensor], Tensor], states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        (S,) = states
        u, step = widen(cut(x), x), cut(delta)
        b, c = (widen(cut(m), x).repeat_interleave(heads // groups, -2) for m in (B, C))
        decay, weighted = torch.exp(step * A), step[..., None] * u
        outputs = []
        for t in range(u.shape[1])[:: -1 if reverse else 1]:
            S = decay[:, t, :, None, None] * S + weighted[:, t, :, :, None] * b[:, t, :, None, :]
            outputs.append((S @ c[:, t, :, :, None]).squeeze(-1))
        y = torch.stack(outputs[::-1] if reverse else outputs, dim=1)
        if D is not None:
            y = y + D.reshape(heads, -1) * u
        if z is not None:
            y = y * F.silu(widen(cut(z), x))
        return y, [S]

    start = starting_state(x, state, offsets, heads, head_dim, d_state)
    y, (final,) = over_sequences(dense, x, [start], offsets, slots, past_lengths)
    return y, final


def chunked(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    state: Tensor,
    dt_softplus: bool,
    dt_min: float,
    dt_max: float,
    reverse: bool,
    **_: object,
) -> tuple[Tensor, Tensor]:
    """The same for dense input, as matrix products over chunks of tokens."""
    delta = step_size(x, dt, dt_bias, dt_softplus).clamp(dt_min, dt_max)
    u, b, c = (widen(m, x)[:, :, None] for m in (x, B, C))
    v, delta, b, c = (m.flip(1) if reverse else m for m in (u, delta, b, c))
    y, state = ssd_core(v, delta * A, delta, delta, b, c, state)
    y = y.flip(1) if reverse else y
    y = (y if D is None else torch.addcmul(y, D.reshape(len(A), -1), u))[:, :, 0]
    return (y if z is None else y * F.silu(widen(z, x))).to(x.dtype), state


def _outputs(
    x: Tensor, B: Tensor, state: Tensor | None, offsets: Tensor | None, **_: object
) -> list[Tensor]:
    return [x.new_empty(x.shape), new_state(x, state, offsets, *x.shape[-2:], B.shape[-1])]


ssd_scan = Op(
    "SSDScan",
    "ssd_scan",
    reference,
    outputs=_outputs,
    row_axes={"x": 2, "dt": 1, "B": 2, "C": 2, "z": 2},
    states={"state": "ssm"},
    sensitive_inputs=["dt"],
    scan=Scan(chunked, length=256, native_backward=lambda arguments: not arguments["reverse"]),
)
