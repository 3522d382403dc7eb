"""`GatedDeltaRule`: the recurrence of Gated DeltaNet and of Kimi Delta Attention (KDA)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ssmrt.custom_ops.autograd.segments import Scan
from ssmrt.custom_ops.core.op import Op, widen
from ssmrt.custom_ops.core.sequences import new_state, over_sequences, starting_state
from ssmrt.custom_ops.ops.delta_core import delta_core
from ssmrt.custom_ops.ops.step_size import step_size

NORM_EPS = 1e-6
"""Added to the sum of squares in the L2 norm of q and k."""


def reference(
    q: Tensor,  # (..., key_heads, key_dim); "..." is (batch, length), or (tokens) when packed
    k: Tensor,  # like q
    v: Tensor,  # (..., heads, value_dim)
    g: Tensor,  # (..., heads), or (..., heads, key_dim) for a decay of each key channel
    beta: Tensor,  # (..., heads)
    A: Tensor | None = None,  # (heads), not positive
    dt_bias: Tensor | None = None,  # like one token of g
    state: Tensor | None = None,  # (slots, heads, value_dim, key_dim)
    offsets: Tensor | None = None,
    slots: Tensor | None = None,
    past_lengths: Tensor | None = None,
    *,
    scale: float | None = None,
    normalize: bool = True,
    beta_sigmoid: bool = False,
    beta_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The gated delta rule. Returns the output, shaped like `v`, and the new state.

    The log decay is `g`, or `A * softplus(g + dt_bias)` if there is an `A`. `scale` multiplies q,
    and defaults to 1 / sqrt(key_dim). With `normalize`, q and k first get an L2 norm of one.
    """
    heads, value_dim = v.shape[-2:]
    key_heads, key_dim = k.shape[-2:]
    q, k, g, beta = _prepared(q, k, g, beta, A, dt_bias, scale, normalize, beta_sigmoid, beta_scale)

    def dense(cut: Callable[[Tensor], Tensor], states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        (S,) = states
        queries, keys = (cut(u).repeat_interleave(heads // key_heads, -2) for u in (q, k))
        values, decays, rates = widen(cut(v), v), cut(g).exp(), cut(beta)
        outputs = []
        for t in range(values.shape[1]):
            S = S * decays[:, t, :, None, :]
            error = values[:, t, :, :, None] - S @ keys[:, t, :, :, None]
            S = S + rates[:, t, :, None, None] * error * keys[:, t, :, None, :]
            outputs.append((S @ queries[:, t, :, :, None]).squeeze(-1))
        return torch.stack(outputs, dim=1), [S]

    start = starting_state(v, state, offsets, heads, value_dim, key_dim)
    y, (final,) = over_sequences(dense, v, [start], offsets, slots, past_lengths)
    return y, final


def chunked(
    v: Tensor, state: Tensor, offsets: None, slots: None, past_lengths: None, **others: Any
) -> tuple[Tensor, Tensor]:
    """The same for dense input, as matrix products over chunks of tokens."""
    q, k, g, beta = _prepared(**others)
    y, state = delta_core(q, k, widen(v, v), g, beta, state)
    return y.to(v.dtype), state


def _prepared(
    q: Tensor,
    k: Tensor,
    g: Tensor,
    beta: Tensor,
    A: Tensor | None,
    dt_bias: Tensor | None,
    scale: float | None,
    normalize: bool,
    beta_sigmoid: bool,
    beta_scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """q, k, the log decay as (..., heads, 1 or key_dim) and beta, as the recurrence takes them."""
    if A is None and dt_bias is not None:
        raise ValueError("GatedDeltaRule: dt_bias needs A")
    g = step_size(q, g, dt_bias, softplus=A is not None)
    g = g if g.dim() == q.dim() else g[..., None]
    q, k, beta = (widen(u, q) for u in (q, k, beta))
    if normalize:
        q, k = (u * torch.rsqrt(u.square().sum(-1, keepdim=True) + NORM_EPS) for u in (q, k))
    return (
        q * (q.shape[-1] ** -0.5 if scale is None else scale),
        k,
        g if A is None else g * A[:, None],
        (beta.sigmoid() if beta_sigmoid else beta) * beta_scale,
    )


def _outputs(
    k: Tensor, v: Tensor, state: Tensor | None, offsets: Tensor | None, **_: object
) -> list[Tensor]:
    return [v.new_empty(v.shape), new_state(v, state, offsets, *v.shape[-2:], k.shape[-1])]


gated_delta_rule = Op(
    "GatedDeltaRule",
    "gated_delta_rule",
    reference,
    outputs=_outputs,
    row_axes={"q": 2, "k": 2, "v": 2, "g": 1, "beta": 1},
    states={"state": "ssm"},
    sensitive_inputs=["g", "beta"],
    scan=Scan(chunked, length=256),
)
