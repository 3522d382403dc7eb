"""The portable body of `MoE`.

Sorted by expert, the (token, choice) pairs are packed sequences with one sequence for each expert.
Each chunk of those goes through its expert, and an expert that nobody chose has no chunk.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ssmrt.custom_ops.onnx.activations import ACTIVATIONS, biased
from ssmrt.custom_ops.onnx.builder.control_flow import branch, scan
from ssmrt.custom_ops.onnx.builder.tensor import (
    BOOL,
    FLOAT,
    INT64,
    KEEP,
    Projection,
    Size,
    Tensor,
    constant,
    inverse,
    node,
    projection,
    top_indices,
    where,
)
from ssmrt.custom_ops.onnx.chunks import packed_chunks
from ssmrt.custom_ops.onnx.sequences import Packed

_CHUNK = 256  # each chunk copies its expert's weights out of the stack

Experts = Callable[[Tensor, Tensor], Tensor]
"""From the rows sorted by expert, and how many each expert has, to the rows' results."""


@dataclass(frozen=True)
class Routing:
    experts: int
    top_k: int
    scoring: str
    normalize: bool
    scale: float
    groups: int
    top_groups: int


@dataclass(frozen=True)
class Mlp:
    hidden: int
    gated: bool
    activation: str

    def __call__(self, rows: Tensor, w_in: Projection, w_out: Projection) -> Tensor:
        inner = w_in(rows)
        active = ACTIVATIONS[self.activation](inner[..., : self.hidden] if self.gated else inner)
        if self.gated:
            active *= inner[..., self.hidden :]
        return w_out(active)


def one_at_a_time(mlp: Mlp, weights: Callable[[Tensor], Iterable[Tensor]]) -> Experts:
    """`weights` gives the two matrices of the expert at an index, in fp32."""

    def expert(rows: Tensor, index: Tensor) -> list[Tensor]:
        return [mlp(rows, *map(projection, weights(index)))]

    def experts(rows: Tensor, loads: Tensor) -> Tensor:
        ends = loads.cumsum(0)
        pairs = Packed(ends.measure(0), ends[-1:], ends - loads, ends)
        chunks = packed_chunks(pairs, _CHUNK, skip_empty=True)
        (results,) = scan(expert, [], [chunks.split(rows), chunks.owners])
        return chunks.join(results)

    return experts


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
    mlp = Mlp(hidden, w_in.fixed_size(1) != hidden, activation)
    experts = one_at_a_time(mlp, lambda index: (w.take(index).to(FLOAT) for w in (w_in, w_out)))
    routing = Routing(count, top_k, scoring, normalize, scale, groups, top_groups)
    return [mix(x, width, router_logits, score_bias, routing, experts)]


def mix(
    x: Tensor,
    width: int,
    logits: Tensor,
    score_bias: Tensor | None,
    routing: Routing,
    experts: Experts,
) -> Tensor:
    tokens = x.to(FLOAT).reshape(-1, width)

    def mixture() -> list[Tensor]:
        chosen, weights = _route(logits, score_bias, routing)
        hits = _marks(chosen, routing.experts)
        loads = hits.sum(0)
        places = _pick(hits.cumsum(0, exclusive=True) + (loads.cumsum(0) - loads), chosen)
        by_expert = tokens.take(inverse(places.reshape(-1)) // routing.top_k)
        return [(weights.unsqueeze(1) @ experts(by_expert, loads).take(places)).squeeze(1)]

    (y,) = branch(tokens.measure(0) > 0, mixture, lambda: [tokens])
    return y.reshape_like(x).to(x.dtype)


def _route(logits: Tensor, score_bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each token's chosen experts, and their weights."""
    experts = routing.experts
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
