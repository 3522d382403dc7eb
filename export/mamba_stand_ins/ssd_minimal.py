"""The teaching form of the Mamba-2 scan, which takes inputs that are discretised already."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmrt.custom_ops import mamba3_scan
from ssmrt.export.mamba_stand_ins.arguments import cast, common_type, wide

_SATURATED = 40.0  # its sigmoid is 1, even in float64


def segsum(x: Tensor) -> Tensor:
    """Entry (i, j) is the sum of x[..., j + 1 : i + 1], and -inf above the diagonal."""
    index = torch.arange(x.shape[-1], device=x.device)
    sums = torch.where(index[:, None] > index, x[..., None], 0).cumsum(-2)
    return torch.where(index[:, None] >= index, sums, -math.inf)


def ssd_minimal_discrete(
    X: Tensor,  # (batch, length, heads, head_dim), times dt
    A: Tensor,  # (batch, length, heads), the log of each token's decay
    B: Tensor,  # (batch, length, heads or 1, d_state)
    C: Tensor,
    block_len: int,
    initial_states: Tensor | None = None,  # (batch, 1, heads, head_dim, d_state)
) -> tuple[Tensor, Tensor]:
    """Only Mamba-3's scan takes a decay per token. With no rotation or trapezoid, it is this."""
    dtype = common_type(X, A, B, C)
    x, A = cast(X, dtype), cast(A, dtype)
    (batch, _, heads, head_dim), d_state = x.shape, B.shape[-1]

    def paired(m: Tensor) -> Tensor:
        return F.pad(m, (0, 1)) if d_state % 2 else m

    def zeros(*shape: int) -> Tensor:
        return x.new_zeros(shape, dtype=wide(dtype))

    B, C = (paired(cast(m, dtype))[:, :, None] for m in (B, C))
    given = initial_states is not None
    y, _, state, _, _ = mamba3_scan(
        x,
        torch.ones_like(A),
        A,
        torch.full_like(A, _SATURATED),
        torch.zeros_like(A)[..., None],
        B,
        C,
        zeros(heads, 1, B.shape[-1]),
        zeros(heads, 1, B.shape[-1]),
        angle_state=zeros(batch, heads, 1) if given else None,
        state=None if initial_states is None else paired(cast(initial_states[:, 0], wide(dtype))),
        k_state=zeros(batch, 1, heads, B.shape[-1]) if given else None,
        x_state=zeros(batch, heads, head_dim) if given else None,
        decay="none",
    )
    return y, cast(state[..., :d_state], dtype)
