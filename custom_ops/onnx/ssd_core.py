"""The chunked form of the recurrence that Mamba-2 and Mamba-3 share.

    y_t = e^{a_t} S_{t-1} C_t + g_t (B_t . C_t) x_t        S_t = e^{a_t} S_{t-1} + w_t x_t B_t^T

Inside a chunk this is two matrix products; only the passing of S between chunks is sequential.
"""

from ssmrt.custom_ops.onnx.activations import decay_of
from ssmrt.custom_ops.onnx.builder.tensor import FLOAT, Size, Tensor, arange
from ssmrt.custom_ops.onnx.chunks import Chunks

CHUNK_ROWS = 64


def ssd_core(
    chunks: Chunks,
    initial: Tensor,  # (sequences, ..., head_dim, d_state); "..." are the axes of the heads
    x: Tensor,  # (chunks, ..., rows, head_dim)
    B: Tensor,  # (chunks, ..., rows, d_state), broadcast over the heads
    C: Tensor,  # like B
    a: Tensor,  # (chunks, ..., rows, 1); a token's log-decay is on its first row
    w: Tensor,  # like a
    g: Tensor | None = None,  # like a; w when absent
    rank: Size = 1,  # the rows of one token
) -> tuple[Tensor, Tensor]:
    """Returns y, shaped like `x`, and the final states."""
    row = arange(x.measure(-2))
    token = row if rank == 1 else row // rank
    # Summing each span on its own, not subtracting running sums, keeps a slow decay exact when it
    # follows a fast one.
    spans = (a * (row.unsqueeze(1) > row).to(FLOAT)).cumsum(-2)
    distance = token.unsqueeze(1) - token
    scores = C @ B.swap()
    if g is None:
        scores = scores * (distance >= 0).to(FLOAT) * w.swap()
    else:
        scores *= w.swap() * (distance > 0).to(FLOAT) + g.swap() * distance.equals(0).to(FLOAT)
    within = (scores * decay_of(spans)) @ x

    def step(S: Tensor, across: Tensor, x_at_end: Tensor, B: Tensor, C: Tensor) -> list[Tensor]:
        return [S * across + x_at_end.swap() @ B, C @ S.swap()]

    from_start = decay_of(a.cumsum(-2))
    to_end = decay_of(a.cumsum(-2, exclusive=True, reverse=True))
    across = from_start.narrow(-2, -1, None)
    final, earlier = chunks.carry(step, initial, [across, x * (to_end * w), B, C])
    return within + earlier * from_start, final
