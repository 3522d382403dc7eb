"""`SelectiveScan`: the Mamba-1 scan."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmrt.custom_ops.autograd.segments import Scan
from ssmrt.custom_ops.core.op import Op, widen
from ssmrt.custom_ops.core.sequences import new_state, over_sequences, starting_state
from ssmrt.custom_ops.ops.step_size import step_size


def reference(
    x: Tensor,  # (..., channels); "..." is (batch, length), or (tokens) when packed
    dt: Tensor,  # like x
    A: Tensor,  # (channels, d_state)
    B: Tensor,  # (..., groups, d_state)
    C: Tensor,  # (..., groups, d_state)
    D: Tensor | None = None,  # (channels)
    z: Tensor | None = None,  # like x
    dt_bias: Tensor | None = None,  # (channels)
    state: Tensor | None = None,  # (slots, channels, d_state)
    offsets: Tensor | None = None,
    slots: Tensor | None = None,
    past_lengths: Tensor | None = None,
    *,
    dt_softplus: bool = True,
    reverse: bool = False,
) -> tuple[Tensor, Tensor]:
    """The Mamba-1 scan. Returns the output, shaped like `x`, and the new state.

    With `reverse`, each sequence is read from its last token to its first.
    """
    channels, d_state = A.shape
    per_group = channels // B.shape[-2]
    delta = step_size(x, dt, dt_bias, dt_softplus)

    def dense(cut: Callable[[Tensor], Tensor], states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        (S,) = states
        u, step = widen(cut(x), x), cut(delta)
        outputs = []
        for t in range(u.shape[1])[:: -1 if reverse else 1]:
            b, c = (widen(cut(m)[:, t], x).repeat_interleave(per_group, -2) for m in (B, C))
            S = torch.exp(step[:, t, :, None] * A) * S + (step[:, t] * u[:, t])[..., None] * b
            outputs.append((S * c).sum(-1))
        y = torch.stack(outputs[::-1] if reverse else outputs, dim=1)
        if D is not None:
            y = y + D * u
        if z is not None:
            y = y * F.silu(widen(cut(z), x))
        return y, [S]

    start = starting_state(x, state, offsets, channels, d_state)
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
    reverse: bool,
    **_: object,
) -> tuple[Tensor, Tensor]:
    """The same for a few dense tokens, with all but one operation a token done for all at once."""
    groups = B.shape[-2]
    delta = step_size(x, dt, dt_bias, dt_softplus)
    u = widen(x, x)
    decays = torch.exp(delta[..., None] * A)
    added = (delta * u).unflatten(-1, (groups, -1))[..., None] * widen(B, x)[..., None, :]
    order = slice(None, None, -1 if reverse else 1)
    states = []
    for decay, more in zip(
        decays.unbind(1)[order], added.flatten(2, 3).unbind(1)[order], strict=True
    ):
        states.append(state := torch.addcmul(more, decay, state))
    seen = torch.stack(states[order], 1).unflatten(2, (groups, -1))
    y = (seen @ widen(C, x)[..., None]).flatten(2)
    y = y if D is None else torch.addcmul(y, D, u)
    return (y if z is None else y * F.silu(widen(z, x))).to(x.dtype), state


def _outputs(
    x: Tensor, A: Tensor, state: Tensor | None, offsets: Tensor | None, **_: object
) -> list[Tensor]:
    return [x.new_empty(x.shape), new_state(x, state, offsets, *A.shape)]


selective_scan = Op(
    "SelectiveScan",
    "selective_scan",
    reference,
    outputs=_outputs,
    row_axes={"x": 1, "dt": 1, "B": 2, "C": 2, "z": 1},
    states={"state": "ssm"},
    sensitive_inputs=["dt"],
    scan=Scan(chunked, length=32, native_backward=lambda _: True),
)
