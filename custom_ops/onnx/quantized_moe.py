"""The portable body of `QuantizedMoE`: that of `MoE`, dequantising only the chosen experts."""

from ssmrt.custom_ops.core.quant_layout import TILE
from ssmrt.custom_ops.onnx.builder.tensor import Tensor
from ssmrt.custom_ops.onnx.moe import Experts, Routing, mix
from ssmrt.custom_ops.onnx.tiles import tile_sizes, unpacked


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
    (inner, width, _), (_, hidden, _) = tile_sizes(w_in), tile_sizes(w_out)
    stacks = unpacked(w_in), unpacked(w_out)
    experts = Experts(
        w_in.fixed_size(0),
        width * TILE,
        hidden * TILE,
        inner != hidden,
        activation,
        lambda index: [stack.dequantized(index) for stack in stacks],
    )
    routing = Routing(top_k, scoring, normalize, scale, groups, top_groups)
    return [mix(x, router_logits, score_bias, routing, experts)]
