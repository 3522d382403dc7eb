"""The portable bodies of `QuantizedMoE`: that of `MoE`, with other matrix products."""

import functools
from collections.abc import Callable

from ssmrt.custom_ops.core.quant_layout import TILE
from ssmrt.custom_ops.onnx.builder.tensor import Projection, Tensor, concat, split
from ssmrt.custom_ops.onnx.moe import Experts, Mlp, Routing, mix, one_at_a_time
from ssmrt.custom_ops.onnx.nbits import Repacked, repacked
from ssmrt.custom_ops.onnx.tiles import tile_sizes, unpacked


def _repacked_experts(mlp: Mlp, w_in: Tensor, w_out: Tensor) -> Experts:
    """Each expert has nodes of its own, and one that nobody chose gets no rows.

    `MatMulNBits` is fast only on a constant of its own graph or of the next one out, which rules
    out both a Gather from the stack and a tree of Ifs.
    """
    stacks = [repacked(w, [w.fixed_size(1)] * w.fixed_size(0)) for w in (w_in, w_out)]
    return lambda rows, loads: mlp(rows, *(_grouped(stack, loads) for stack in stacks))


def _grouped(stack: Repacked, loads: Tensor) -> Projection:
    def project(rows: Tensor) -> Tensor:
        groups = split(stack.arranged(rows), loads, len(stack.parts))
        return concat([part(group) for part, group in zip(stack.parts, groups, strict=True)])

    return project


def _dequantized_experts(mlp: Mlp, w_in: Tensor, w_out: Tensor) -> Experts:
    stacks = unpacked(w_in), unpacked(w_out)
    return one_at_a_time(mlp, lambda index: (stack.dequantized(index) for stack in stacks))


def _body(
    make_experts: Callable[[Mlp, Tensor, Tensor], Experts],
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
    (inner, width, _), (_, hidden, _) = tile_sizes(w_in), tile_sizes(w_out)
    experts = make_experts(Mlp(hidden * TILE, inner != hidden, activation), w_in, w_out)
    routing = Routing(w_in.fixed_size(0), top_k, scoring, normalize, scale, groups, top_groups)
    return [mix(x, width * TILE, router_logits, score_bias, routing, experts)]


body = functools.partial(_body, _repacked_experts)
standard_body = functools.partial(_body, _dequantized_experts)
