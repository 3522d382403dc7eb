"""`Mamba3Scan`: the Mamba-3 scan, SISO and MIMO."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmrt.custom_ops.autograd.mamba3_backward import THROUGH_SSD
from ssmrt.custom_ops.autograd.segments import Scan
from ssmrt.custom_ops.core.op import Op, widen
from ssmrt.custom_ops.core.rotation import rotate
from ssmrt.custom_ops.core.sequences import new_state, over_sequences, starting_state
from ssmrt.custom_ops.ops.mamba3_steps import steps
from ssmrt.custom_ops.ops.ssd_core import ssd_core


def reference(
    x: Tensor,  # (..., heads, head_dim); "..." is (batch, length), or (tokens) when packed
    dt: Tensor,  # (..., heads)
    A: Tensor,  # (..., heads)
    trap: Tensor,  # (..., heads), before the sigmoid
    angles: Tensor,  # (..., 1 or heads, pairs), before the tanh
    B: Tensor,  # (..., rank, groups, d_state), already normalised
    C: Tensor,  # like B
    B_bias: Tensor,  # (heads, rank, d_state)
    C_bias: Tensor,  # like B_bias
    D: Tensor | None = None,  # (heads)
    z: Tensor | None = None,  # like x
    dt_bias: Tensor | None = None,  # (heads)
    mimo_x: Tensor | None = None,  # (heads, rank, head_dim); ones when absent
    mimo_z: Tensor | None = None,  # like mimo_x
    mimo_o: Tensor | None = None,  # like mimo_x
    norm_weight: Tensor | None = None,  # (heads, head_dim)
    angle_state: Tensor | None = None,  # (slots, heads, pairs), meaningful modulo 2 pi
    state: Tensor | None = None,  # (slots, heads, head_dim, d_state)
    k_state: Tensor | None = None,  # (slots, rank, heads, d_state): the last rotated B
    x_state: Tensor | None = None,  # (slots, heads, head_dim): the last x
    offsets: Tensor | None = None,
    slots: Tensor | None = None,
    past_lengths: Tensor | None = None,
    *,
    decay: str = "heavy_tail",
    A_floor: float = 1e-4,
    interleaved: bool = True,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The Mamba-3 scan. Returns the output, shaped like `x`, and the four new states.

    `decay` says how `A` becomes a rate: "heavy_tail" or "softplus". With "none", `dt` is the step
    and `A` the log-decay as they are. SISO models rotate `interleaved` pairs; MIMO models pair
    element j with j + d_state / 2. The four states are given together or not at all.
    """
    heads = x.shape[-2]
    rank, groups, d_state = B.shape[-3:]
    delta, log_decay, turn, own = steps(x, dt, A, trap, angles, dt_bias, decay, A_floor)

    def per_rank(u: Tensor, weight: Tensor | None) -> Tensor:
        """(batch, heads, head_dim) to (batch, heads, rank, head_dim)."""
        u = widen(u, x)[:, :, None].expand(-1, -1, rank, -1)
        return u if weight is None else u * weight

    def rotated(m: Tensor, bias: Tensor, theta: Tensor) -> Tensor:
        """(batch, rank, groups, d_state) to (batch, heads, rank, d_state)."""
        m = widen(m, x).repeat_interleave(heads // groups, -2).transpose(1, 2) + bias
        cos, sin = theta.cos()[:, :, None], theta.sin()[:, :, None]
        return rotate(m, cos, sin, interleaved=interleaved, distance=d_state // 2)

    def dense(cut: Callable[[Tensor], Tensor], states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        theta, S, k, last_x = states
        k = k.transpose(1, 2)
        U = per_rank(last_x, mimo_x).mT @ k
        outputs = []
        for t in range(cut(x).shape[1]):
            theta = torch.remainder(theta + cut(turn)[:, t], 2 * math.pi)
            k, q = rotated(cut(B)[:, t], B_bias, theta), rotated(cut(C)[:, t], C_bias, theta)
            v = per_rank(cut(x)[:, t], mimo_x)
            a, step, g = (cut(u)[:, t, :, None, None] for u in (log_decay, delta, own))
            U_before, U = U, v.mT @ k
            S = a.exp() * (S + (step - g) * U_before) + g * U
            o = q @ S.mT
            if D is not None:
                o = o + D[:, None, None] * v
            if norm_weight is not None:
                o = o * torch.rsqrt(o.square().mean(-1, keepdim=True) + eps) * norm_weight[:, None]
            if z is not None:
                o = o * F.silu(per_rank(cut(z)[:, t], mimo_z))
            outputs.append((o if mimo_o is None else o * mimo_o).sum(2))
        return torch.stack(outputs, dim=1), [theta, S, k.transpose(1, 2), widen(cut(x)[:, -1], x)]

    starts = [
        starting_state(x, given, offsets, *shape)
        for given, shape in zip(
            (angle_state, state, k_state, x_state), _state_shapes(x, angles, B), strict=True
        )
    ]
    y, (theta, S, k, last_x) = over_sequences(dense, x, starts, offsets, slots, past_lengths)
    return y, theta, S, k, last_x


def chunked(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    trap: Tensor,
    angles: Tensor,
    B: Tensor,
    C: Tensor,
    B_bias: Tensor,
    C_bias: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    mimo_x: Tensor | None,
    mimo_z: Tensor | None,
    mimo_o: Tensor | None,
    norm_weight: Tensor | None,
    angle_state: Tensor,
    state: Tensor,
    k_state: Tensor,
    x_state: Tensor,
    decay: str,
    A_floor: float,
    interleaved: bool,
    eps: float,
    **_: object,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The same for dense input, on the chunked core. Ranks come before heads here."""
    heads = x.shape[-2]
    rank, groups, d_state = B.shape[-3:]
    delta, log_decay, turn, own = steps(x, dt, A, trap, angles, dt_bias, decay, A_floor)
    theta = torch.remainder(angle_state[:, None] + turn.cumsum(1), 2 * math.pi)
    cos, sin = theta.cos()[:, :, None], theta.sin()[:, :, None]

    def per_rank(u: Tensor, weight: Tensor | None) -> Tensor:
        u = widen(u, x).unsqueeze(-3).expand(*u.shape[:-2], rank, -1, -1)
        return u if weight is None else u * weight.transpose(0, 1)

    def rotated(m: Tensor, bias: Tensor) -> Tensor:
        m = widen(m, x).repeat_interleave(heads // groups, -2) + bias.transpose(0, 1)
        return rotate(m, cos, sin, interleaved=interleaved, distance=d_state // 2)

    # A token enters the state twice: with `own` at its step, and with the rest of the next step.
    rest = delta - own
    carry = own + F.pad(rest[:, 1:], (0, 0, 0, 1))
    last = torch.einsum("brhp,brhn->bhpn", per_rank(x_state, mimo_x), k_state)
    v, k, q = per_rank(x, mimo_x), rotated(B, B_bias), rotated(C, C_bias)
    o, state = ssd_core(v, log_decay, carry, own, k, q, state + rest[:, 0, :, None, None] * last)
    if D is not None:
        o = o + D[:, None] * v
    if norm_weight is not None:
        o = o * torch.rsqrt(o.square().mean(-1, keepdim=True) + eps) * norm_weight
    if z is not None:
        o = o * F.silu(per_rank(z, mimo_z))
    y = (o if mimo_o is None else o * mimo_o.transpose(0, 1)).sum(2)
    return y.to(x.dtype), theta[:, -1], state, k[:, -1], widen(x[:, -1], x)


def _state_shapes(x: Tensor, angles: Tensor, B: Tensor) -> list[tuple[int, ...]]:
    heads, head_dim = x.shape[-2:]
    rank, _, d_state = B.shape[-3:]
    return [
        (heads, angles.shape[-1]),
        (heads, head_dim, d_state),
        (rank, heads, d_state),
        (heads, head_dim),
    ]


def _outputs(
    x: Tensor,
    angles: Tensor,
    B: Tensor,
    angle_state: Tensor | None,
    state: Tensor | None,
    k_state: Tensor | None,
    x_state: Tensor | None,
    offsets: Tensor | None,
    **_: object,
) -> list[Tensor]:
    states = zip((angle_state, state, k_state, x_state), _state_shapes(x, angles, B), strict=True)
    return [x.new_empty(x.shape), *(new_state(x, s, offsets, *shape) for s, shape in states)]


mamba3_scan = Op(
    "Mamba3Scan",
    "mamba3_scan",
    reference,
    outputs=_outputs,
    row_axes={"x": 2, "dt": 1, "A": 1, "trap": 1, "angles": 2, "B": 3, "C": 3, "z": 2},
    states={"angle_state": "angle", "state": "ssm", "k_state": "k", "x_state": "x"},
    sensitive_inputs=["dt", "A", "trap", "angles"],
    scan=Scan(chunked, length=128, shortcut=THROUGH_SSD),
)
