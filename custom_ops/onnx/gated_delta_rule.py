"""The portable body of `GatedDeltaRule`."""

from ssmrt.custom_ops.onnx.activations import biased, sigmoid, softplus
from ssmrt.custom_ops.onnx.builder.tensor import FLOAT, KEEP, Size, Tensor, node, vector
from ssmrt.custom_ops.onnx.chunks import chunks_of
from ssmrt.custom_ops.onnx.delta_core import CHUNK_ROWS, delta_core
from ssmrt.custom_ops.onnx.sequences import sequences_of, slots_of
from ssmrt.custom_ops.ops.gated_delta_rule import NORM_EPS


def body(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A: Tensor | None,
    dt_bias: Tensor | None,
    state: Tensor | None,
    offsets: Tensor | None,
    slots: Tensor | None,
    past_lengths: Tensor | None,
    *,
    scale: float | None,
    normalize: bool,
    beta_sigmoid: bool,
    beta_scale: float,
) -> list[Tensor]:
    if A is None and dt_bias is not None:
        raise ValueError("GatedDeltaRule: dt_bias needs A")
    heads, value_dim, key_heads, key_dim = v.size(-2), v.size(-1), k.size(-2), k.size(-1)
    per_key, by_channel = heads // key_heads, g.rank == q.rank
    sequences = sequences_of(q, offsets)
    pool = slots_of(sequences, slots, past_lengths)
    chunks = chunks_of(sequences, CHUNK_ROWS)

    q, k, g, beta = (u.to(FLOAT) for u in (q, k, g, beta))
    if normalize:
        q, k = (u / node("Sqrt", (u * u).sum(-1, keep=True) + NORM_EPS) for u in (q, k))
    q = q / node("Sqrt", vector([key_dim]).to(FLOAT)) if scale is None else q * scale
    if A is not None:
        g = softplus(biased(g, dt_bias)) * (A.unsqueeze(1) if by_channel else A)
    beta = (sigmoid(beta) if beta_sigmoid else beta) * beta_scale

    def by_head(u: Tensor, sharing: Size, width: Size) -> Tensor:
        """Tokens to (chunks, key_heads, sharing, rows, width)."""
        return chunks.split(u).reshape(KEEP, KEEP, key_heads, sharing, width).permute(0, 2, 3, 1, 4)

    initial = pool.read(state, heads, value_dim, key_dim)
    y, final = delta_core(
        chunks,
        initial.reshape(KEEP, key_heads, per_key, value_dim, key_dim),
        by_head(q, 1, key_dim),
        by_head(k, 1, key_dim),
        by_head(v.to(FLOAT), per_key, value_dim),
        by_head(g, per_key, key_dim if by_channel else 1),
        by_head(beta, per_key, 1),
        by_channel=by_channel,
    )
    y = chunks.join(y.permute(0, 3, 1, 2, 4).reshape(KEEP, KEEP, heads, value_dim))
    return [y.to(v.dtype), pool.write(state, final.reshape(KEEP, heads, value_dim, key_dim))]
