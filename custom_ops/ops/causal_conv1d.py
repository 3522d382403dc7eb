"""`CausalConv1d`: a depthwise causal convolution that carries its last inputs."""

from collections.abc import Callable

import torch
from torch import Tensor

from ssmrt.custom_ops.core.activations import ACTIVATIONS
from ssmrt.custom_ops.core.op import Op, widen
from ssmrt.custom_ops.core.sequences import new_state, over_sequences, starting_state


def reference(
    x: Tensor,  # (..., channels); "..." is (batch, length), or (tokens) when packed
    weight: Tensor,  # (channels, width); the last tap meets the current token
    bias: Tensor | None = None,  # (channels)
    state: Tensor | None = None,  # (slots, width - 1, channels): the last inputs, oldest first
    offsets: Tensor | None = None,
    slots: Tensor | None = None,
    past_lengths: Tensor | None = None,
    *,
    activation: str = "none",  # or "silu"
) -> tuple[Tensor, Tensor]:
    """A depthwise causal convolution. Returns the output, shaped like `x`, and the new state."""
    channels, width = weight.shape

    def dense(cut: Callable[[Tensor], Tensor], states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        length = cut(x).shape[1]
        seen = torch.cat([states[0], widen(cut(x), x)], dim=1)
        y = (seen.unfold(1, width, 1) * weight).sum(-1)
        return ACTIVATIONS[activation](y if bias is None else y + bias), [seen[:, length:]]

    start = starting_state(x, state, offsets, width - 1, channels)
    y, (final,) = over_sequences(dense, x, [start], offsets, slots, past_lengths)
    return y, final


def _outputs(
    x: Tensor, weight: Tensor, state: Tensor | None, offsets: Tensor | None, **_: object
) -> list[Tensor]:
    return [x.new_empty(x.shape), new_state(x, state, offsets, weight.shape[-1] - 1, x.shape[-1])]


causal_conv1d = Op(
    "CausalConv1d",
    "causal_conv1d",
    reference,
    outputs=_outputs,
    row_axes={"x": 1},
    states={"state": "conv"},
    sensitive_inputs=[],
)
