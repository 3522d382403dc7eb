"""The portable body of `SelectiveScan`.

Every element of the state has its own decay, so there is no matrix form: this goes token by token,
and holds one state for each sequence, never one for each token.
"""

from ssmrt.custom_ops.onnx.activations import biased, decay_of, gated
from ssmrt.custom_ops.onnx.builder.control_flow import scan
from ssmrt.custom_ops.onnx.builder.tensor import FLOAT, KEEP, Size, Tensor, node
from ssmrt.custom_ops.onnx.chunks import Chunks, dense_chunks, packed_chunks
from ssmrt.custom_ops.onnx.sequences import Dense, sequences_of, slots_of

_PACKED_CHUNK = 128  # a packed call keeps one state for each chunk


def body(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    state: Tensor | None,
    offsets: Tensor | None,
    slots: Tensor | None,
    past_lengths: Tensor | None,
    *,
    dt_softplus: bool,
    reverse: bool,
) -> list[Tensor]:
    channels, d_state, groups = A.size(0), A.size(1), B.size(-2)
    per_group = channels // groups
    sequences = sequences_of(x, offsets)
    pool = slots_of(sequences, slots, past_lengths)
    chunks: Chunks = (
        dense_chunks(sequences, None)
        if isinstance(sequences, Dense)
        else packed_chunks(sequences, _PACKED_CHUNK)
    )
    u, delta = x.to(FLOAT), biased(dt.to(FLOAT), dt_bias)
    if dt_softplus:
        delta = _softplus(delta)

    # The state is (groups, d_state, channels of a group): elementwise ops want the long axis last.
    rates = A.reshape(groups, per_group, d_state).swap()

    def token(S: Tensor, step: Tensor, weighted: Tensor, b: Tensor, c: Tensor) -> list[Tensor]:
        S = S * decay_of(step * rates) + b * weighted
        return [S, c @ S]

    def chunk(S: Tensor, *tokens: Tensor) -> list[Tensor]:
        return scan(token, [S], tokens, axis=S.rank - rates.rank, reverse=reverse)

    def by_group(tokens: Tensor, rows: Size, columns: Size) -> Tensor:
        by_chunk = chunks.split(tokens.to(FLOAT))
        return by_chunk.reshape(KEEP, KEEP, groups, rows, columns)

    initial = pool.read(state, channels, d_state).reshape(KEEP, groups, per_group, d_state).swap()
    inputs = [by_group(v, 1, per_group) for v in (delta, delta * u)]
    inputs += [by_group(B, d_state, 1), by_group(C, 1, d_state)]
    final, y = chunks.carry(chunk, initial, inputs, reverse=reverse)
    y = chunks.join(y.reshape(KEEP, KEEP, channels))
    if D is not None:
        y += u * D
    final = final.swap().reshape(KEEP, channels, d_state)
    return [gated(y, z).to(x.dtype), pool.write(state, final)]


def _softplus(x: Tensor) -> Tensor:
    """max(x, 0) + log1p(e^-|x|), which onnxruntime runs 3x as fast as its own scalar Softplus."""
    small = decay_of(-node("Abs", x))
    rounded = small + 1
    return node("Relu", x) + node("Log", rounded) + (small - (rounded - 1)) / rounded
