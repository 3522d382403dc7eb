"""The native backward kernels of the Mamba-1 and Mamba-2 scans (csrc/ops/scan_backward.h)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ssmrt.custom_ops.core import native

_OUTPUTS = ("x", "state", "dt", "A", "B", "C", "D", "z", "dt_bias")
_IN_ACTIVATIONS_TYPE = ("x", "dt", "z")


def scan_gradients(
    op_type: str,
    inputs: Mapping[str, Tensor | None],
    row_axes: Mapping[str, int],
    attributes: Mapping[str, Any],
    upstream: Sequence[Tensor],
) -> dict[str, Tensor]:
    """The gradient of each real input, given those of the scan's outputs. Most are fp32."""
    y_gradient, state_gradient = upstream
    shapes = {name: tensor.shape for name, tensor in inputs.items() if tensor is not None}
    shapes["state"] = state_gradient.shape
    gradients = {
        name: y_gradient.new_empty(
            shapes.get(name, (0,)), dtype=None if name in _IN_ACTIVATIONS_TYPE else torch.float32
        )
        for name in _OUTPUTS
    }
    given = [(tensor, row_axes.get(name, 0)) for name, tensor in inputs.items()]
    given += [(y_gradient, row_axes["x"]), (state_gradient, 0)]
    native.run(f"{op_type}Backward", given, attributes, list(gradients.values()), borrows=True)
    return gradients
