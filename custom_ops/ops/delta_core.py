"""The chunked form of the gated delta rule, in plain PyTorch.

A token writes u_t k_t^T into the state, where u_t = beta_t (v_t - S k_t) reads the state after its
decay. Within a chunk, each u depends on the earlier ones through a triangular system. Once that is
solved, the outputs and the next state are matrix products.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmrt.custom_ops.ops.ssd_core import decay_of

_CHUNK_ROWS = 64
_LOWEST_LOG_DECAY = -100.0  # forgets everything, as -inf does, but can be multiplied by zero


def delta_core(
    q: Tensor,  # (batch, length, key_heads, key_dim), already normalised and scaled
    k: Tensor,  # like q
    v: Tensor,  # (batch, length, heads, value_dim)
    g: Tensor,  # (batch, length, heads, 1 or key_dim): the log decay
    beta: Tensor,  # (batch, length, heads)
    S: Tensor,  # (batch, heads, value_dim, key_dim)
) -> tuple[Tensor, Tensor]:
    """Returns y, shaped like `v`, and the last state."""
    length, key_heads = q.shape[1:3]
    size = min(_CHUNK_ROWS, length)

    def chunks(u: Tensor) -> Tensor:
        """To (chunks, batch, key_heads, the heads that share one, rows, width)."""
        padded = F.pad(u, [0, 0, 0, 0, 0, -length % size])
        split = torch.unflatten(torch.unflatten(padded, 2, (key_heads, -1)), 1, (-1, size))
        return split.permute(1, 0, 3, 4, 2, 5)

    q, k, v, g, beta = map(chunks, (q, k, v, g.clamp(min=_LOWEST_LOG_DECAY), beta[..., None]))
    reads, overlaps = _scores(q, k, g) if g.shape[-1] == 1 else _scores_by_channel(q, k, g)
    identity = torch.eye(size, dtype=q.dtype, device=q.device)
    solution = torch.linalg.solve_triangular(
        identity + beta * overlaps, identity * beta, upper=False, unitriangular=True
    )

    from_start = decay_of(g.cumsum(-2))
    to_end = decay_of(identity.new_ones(size, size).triu(1) @ g)
    S, outputs = torch.unflatten(S, 1, (key_heads, -1)), []
    for c in range(len(q)):
        u = solution[c] @ (v[c] - (k[c] * from_start[c]) @ S.mT)
        outputs.append((q[c] * from_start[c]) @ S.mT + reads[c] @ u)
        S = S * from_start[c][..., -1:, :] + u.mT @ (k[c] * to_end[c])
    y = torch.cat(outputs, dim=-2).flatten(1, 2).transpose(1, 2)
    return y[:, :length], S.flatten(1, 2)


def _scores(q: Tensor, k: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """q_i . k_j for j <= i, and k_i . k_j for j < i, where k_j has decayed until token i."""
    between = decay_of(g.expand(*g.shape[:-1], g.shape[-2]).tril(-1).cumsum(-2))
    return (q @ k.mT).tril() * between, (k @ k.mT).tril(-1) * between


def _scores_by_channel(q: Tensor, k: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The same when each key channel has its own decay, which must then go into the operands.

    Two tokens lie in opposite halves of exactly one aligned block of 2, 4, 8... tokens. Their decay
    is split at its middle, so that neither factor exceeds one, however strong the gates are.
    """
    row = torch.arange(q.shape[-2], device=q.device)
    reads = torch.diag_embed((q * k).sum(-1))
    overlaps = torch.zeros_like(reads)
    for level in range((len(row) - 1).bit_length()):
        middle = ((row >> level | 1) << level)[:, None]
        spans = (row <= row[:, None]) == (row >= middle)
        crossing = (middle == middle.mT) & (row[:, None] >= middle) & (row < middle)
        decay = decay_of(spans.to(g.dtype) @ g)
        keys = k * decay
        reads = reads + (q * decay) @ keys.mT * crossing
        overlaps = overlaps + keys @ keys.mT * crossing
    return reads, overlaps
