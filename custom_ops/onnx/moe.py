"""The portable body of `MoE`.

Sorted by expert, the (token, choice) pairs are packed sequences with one sequence for each expert.
Each chunk of those goes through its expert, and an expert that nobody chose has no chunk.
"""

import math

from ssmrt.custom_ops.onnx.activations import ACTIVATIONS, biased
from ssmrt.custom_ops.onnx.chunks import packed_chunks
from ssmrt.custom_ops.onnx.control_flow import branch, scan
from ssmrt.custom_ops.onnx.sequences import Packed
from ssmrt.custom_ops.onnx.tensor import (
    BOOL,
    FLOAT,
    INT64,
    KEEP,
    Size,
    Tensor,
    constant,
    inverse,
    node,
    top_indices,
    where,
)

_CHUNK = 256  # each chunk copies its expert's weights out of the stack


def body(
    x: Tensor,
    router_logits: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    score_bias: Tensor | None,
    *,
    top_k: int,
    scoring: str,
    normalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
    activation: str,
) -> list[Tensor]:
    experts, width, hidden = w_out.shape
    if experts is None or width is None or hidden is None or w_in.shape[1] is None:
        raise ValueError("MoE needs expert weights of a fixed shape")
    gated = w_in.shape[1] != hidden
    tokens = x.to(FLOAT).reshape(-1, width)

    def expert(rows: Tensor, index: Tensor) -> list[Tensor]:
        inner = node("Gemm", rows, w_in.take(index).to(FLOAT), transB=1)
        active = ACTIVATIONS[activation](inner[..., :hidden] if gated else inner)
        if gated:
            active *= inner[..., hidden:]
        return [node("Gemm", active, w_out.take(index).to(FLOAT), transB=1)]

    def mixture() -> list[Tensor]:
        logits = router_logits.reshape(-1, experts)
        if scoring == "softmax":
            scores = node("Softmax", logits, axis=-1)
        else:  # onnxruntime's Sigmoid rounds small scores to zero, and they would tie.
            scores = 1 / (node("Exp", -logits) + 1)
        chosen = _choose(biased(scores, score_bias), experts, top_k, groups, top_groups)
        weights = _pick(scores, chosen)
        if normalize:
            weights /= weights.sum(1, keep=True) + 1e-20

        hits = _marks(chosen, experts)
        loads = hits.sum(0)
        ends = loads.cumsum(0)
        places = _pick(hits.cumsum(0, exclusive=True) + (ends - loads), chosen)
        pairs = Packed(ends.measure(0), ends[-1:], ends - loads, ends)
        chunks = packed_chunks(pairs, _CHUNK, skip_empty=True)
        by_expert = tokens.take(inverse(places.reshape(-1)) // top_k)
        (results,) = scan(expert, [], [chunks.split(by_expert), chunks.owners])
        return [((weights * scale).unsqueeze(1) @ chunks.join(results).take(places)).squeeze(1)]

    (y,) = branch(tokens.measure(0) > 0, mixture, lambda: [tokens])
    return [y.reshape_like(x).to(x.dtype)]


def _choose(ranks: Tensor, experts: int, top_k: int, groups: int, top_groups: int) -> Tensor:
    ranks = where(node("IsNaN", ranks, dtype=BOOL), -math.inf, ranks)
    if groups > 1:
        grouped = ranks.reshape(KEEP, groups, experts // groups)
        strength = _pick(grouped, top_indices(grouped, min(2, experts // groups))).sum(2)
        kept = _marks(top_indices(strength, top_groups), groups) > 0
        ranks = where(kept.unsqueeze(2), grouped, -math.inf).reshape(KEEP, experts)
    return top_indices(ranks, top_k)


def _pick(values: Tensor, indices: Tensor) -> Tensor:
    return node("GatherElements", values, indices, axis=-1)


def _marks(indices: Tensor, columns: Size) -> Tensor:
    """(tokens, columns) of zeros, with ones at `indices`."""
    blank = constant(0, INT64).expand(indices.measure(0), columns)
    return node("ScatterElements", blank, indices, indices * 0 + 1, axis=1)
