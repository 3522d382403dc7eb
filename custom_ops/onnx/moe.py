"""The portable body of `MoE`.

Sorted by expert, the (token, choice) pairs are packed sequences with one sequence for each expert.
Each chunk of those goes through its expert, and an expert that nobody chose has no chunk.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ssmrt.custom_ops.onnx.activations import ACTIVATIONS, biased
from ssmrt.custom_ops.onnx.builder.control_flow import branch, scan
from ssmrt.custom_ops.onnx.builder.tensor import (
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
from ssmrt.custom_ops.onnx.chunks import packed_chunks
from ssmrt.custom_ops.onnx.sequences import Packed

_CHUNK = 256  # each chunk copies its expert's weights out of the stack


@dataclass(frozen=True)
class Routing:
    top_k: int
    scoring: str
    normalize: bool
    scale: float
    groups: int
    top_groups: int


@dataclass(frozen=True)
class Experts:
    count: int
    width: int
    hidden: int
    gated: bool
    activation: str
    weights: Callable[[Tensor], Sequence[Tensor]]  # one expert's two matrices, in fp32

    def apply(self, rows: Tensor, index: Tensor) -> list[Tensor]:
        w_in, w_out = self.weights(index)
        inner = node("Gemm", rows, w_in, transB=1)
        active = ACTIVATIONS[self.activation](inner[..., : self.hidden] if self.gated else inner)
        if self.gated:
            active *= inner[..., self.hidden :]
        return [node("Gemm", active, w_out, transB=1)]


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
    count, width, hidden = (w_out.fixed_size(axis) for axis in range(3))
    experts = Experts(
        count,
        width,
        hidden,
        w_in.fixed_size(1) != hidden,
        activation,
        lambda index: [stack.take(index).to(FLOAT) for stack in (w_in, w_out)],
    )
    routing = Routing(top_k, scoring, normalize, scale, groups, top_groups)
    return [mix(x, router_logits, score_bias, routing, experts)]


def mix(
    x: Tensor, logits: Tensor, score_bias: Tensor | None, routing: Routing, experts: Experts
) -> Tensor:
    tokens = x.to(FLOAT).reshape(-1, experts.width)

    def mixture() -> list[Tensor]:
        chosen, weights = _route(logits, score_bias, routing, experts.count)
        hits = _marks(chosen, experts.count)
        loads = hits.sum(0)
        ends = loads.cumsum(0)
        places = _pick(hits.cumsum(0, exclusive=True) + (ends - loads), chosen)
        pairs = Packed(ends.measure(0), ends[-1:], ends - loads, ends)
        chunks = packed_chunks(pairs, _CHUNK, skip_empty=True)
        by_expert = tokens.take(inverse(places.reshape(-1)) // routing.top_k)
        (results,) = scan(experts.apply, [], [chunks.split(by_expert), chunks.owners])
        return [(weights.unsqueeze(1) @ chunks.join(results).take(places)).squeeze(1)]

    (y,) = branch(tokens.measure(0) > 0, mixture, lambda: [tokens])
    return y.reshape_like(x).to(x.dtype)


def _route(
    logits: Tensor, score_bias: Tensor | None, routing: Routing, experts: int
) -> tuple[Tensor, Tensor]:
    """Each token's chosen experts, and their weights."""
    logits = logits.reshape(-1, experts)
    if routing.scoring == "softmax":
        scores = node("Softmax", logits, axis=-1)
    else:  # onnxruntime's Sigmoid rounds small scores to zero, and they would tie.
        scores = 1 / (node("Exp", -logits) + 1)
    ranks = biased(scores, score_bias)
    ranks = where(node("IsNaN", ranks, dtype=BOOL), -math.inf, ranks)
    if routing.groups > 1:
        size = experts // routing.groups
        grouped = ranks.reshape(KEEP, routing.groups, size)
        strength = _pick(grouped, top_indices(grouped, min(2, size))).sum(2)
        kept = _marks(top_indices(strength, routing.top_groups), routing.groups) > 0
        ranks = where(kept.unsqueeze(2), grouped, -math.inf).reshape(KEEP, experts)
    chosen = top_indices(ranks, routing.top_k)
    weights = _pick(scores, chosen)
    if routing.normalize:
        weights /= weights.sum(1, keep=True) + 1e-20
    return chosen, weights * routing.scale


def _pick(values: Tensor, indices: Tensor) -> Tensor:
    return node("GatherElements", values, indices, axis=-1)


def _marks(indices: Tensor, columns: Size) -> Tensor:
    """(tokens, columns) of zeros, with ones at `indices`."""
    blank = constant(0, INT64).expand(indices.measure(0), columns)
    return node("ScatterElements", blank, indices, indices * 0 + 1, axis=1)
