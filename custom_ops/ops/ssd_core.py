"""The chunked form that the Mamba-2 and Mamba-3 scans share, in plain PyTorch.

With a log-decay a, a carry weight w and a self weight g for each token and head:

    y_t = exp(a_t) S_{t-1} C_t + g_t (B_t . C_t) x_t        S_t = exp(a_t) S_{t-1} + w_t x_t B_t^T
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK_ROWS = 64
_VANISHED = -60.0  # below this exponent a decay is zero, so that no product with it is denormal


def ssd_core(
    x: Tensor,  # (batch, length, rank, heads, head_dim); all ranks write into one state
    a: Tensor,  # (batch, length, heads)
    w: Tensor,  # like a
    g: Tensor,  # like a
    B: Tensor,  # (batch, length, rank, groups, d_state)
    C: Tensor,  # like B
    S: Tensor,  # (batch, heads, head_dim, d_state)
) -> tuple[Tensor, Tensor]:
    """Returns y, shaped like `x`, and the last state."""
    length, rank, _, _ = x.shape[1:]
    groups = B.shape[-2]
    size = min(max(_CHUNK_ROWS // rank, 1), length)

    def chunks(u: Tensor) -> Tensor:
        padded = F.pad(u, [0, 0] * (u.dim() - 2) + [0, -length % size])
        return torch.unflatten(padded, 1, (-1, size))

    # Axes: b batch, c chunk, g group, h head in it, i and j tokens, r and s ranks, p x n state.
    x, B, C = chunks(x).unflatten(4, (groups, -1)), chunks(B), chunks(C)
    a, w, g = (chunks(u).unflatten(3, (groups, -1)).movedim(2, -1) for u in (a, w, g))

    # Each exponent is summed from its own terms: a difference of two running sums would lose slow
    # decays after a strong one.
    between = decay_of(a[..., :, None].expand(*a.shape, size).tril(-1).cumsum(-2))
    from_start, to_end = decay_of(a.cumsum(-1)), between[..., -1, :] * w
    kernel = between.tril(-1) * w[..., None, :] + torch.diag_embed(g)

    scores = torch.einsum("bcirgn,bcjsgn->bcgirjs", C, B)[:, :, :, None]
    y = torch.einsum("bcghirjs,bcjsghp->bcirghp", scores * kernel[..., None, :, None], x)

    def per_token(u: Tensor) -> Tensor:
        return u.movedim(-1, 2)[:, :, :, None, :, :, None]

    added = torch.einsum("bcjsghp,bcjsgn->bcghpn", x * per_token(to_end), B)
    states = [S.unflatten(1, (groups, -1))]
    for decay, more in zip(from_start[..., -1].unbind(1), added.unbind(1), strict=True):
        states.append(torch.addcmul(more, decay[..., None, None], states[-1]))
    read = torch.einsum("bcirgn,bcghpn->bcirghp", C, torch.stack(states[:-1], 1))
    y = torch.addcmul(y, read, per_token(from_start))
    return y.flatten(4, 5).flatten(1, 2)[:, :length], states[-1].flatten(1, 2)


def decay_of(exponent: Tensor) -> Tensor:
    return exponent.clamp(min=_VANISHED).exp() * (exponent > _VANISHED)
