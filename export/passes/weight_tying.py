"""Store a weight once when several modules share it."""

from collections.abc import Hashable

import onnx_ir as ir
import torch


def tie_weights(model: ir.Model) -> None:
    """Merge initializers that are the same memory. No values are read."""
    first: dict[Hashable, ir.Value] = {}
    for value in model.graph.initializers.values():
        tensor = getattr(value.const_value, "raw", None)
        if isinstance(tensor, torch.Tensor) and value.uses() and not value.is_graph_output():
            place = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
            if first.setdefault(place, value) is not value:
                value.replace_all_uses_with(first[place])
