"""Fold constants and tidy the graph, leaving large weights where they are."""

import onnx_ir as ir
import onnxscript.optimizer
from onnx_ir.passes.common import IdentityEliminationPass

# Enough for A = -exp(A_log) in the widest Mamba-1 layer, 8192 x 16, and far below a projection.
_LARGEST_FOLDED = 1 << 18


def fold_constants(model: ir.Model) -> None:
    """Run onnxscript's optimiser. It inlines functions, so it must come before `attach_bodies`."""
    onnxscript.optimizer.optimize_ir(model, input_size_limit=_LARGEST_FOLDED, should_fold=_is_view)
    IdentityEliminationPass()(model)  # those of its last round, which would hide patterns


def _is_view(node: ir.Node) -> bool | None:
    """Reshaping a weight copies nothing, whatever its size. None leaves it to the size."""
    weight = node.inputs[0] if node.op_type in ("Reshape", "Squeeze", "Unsqueeze") else None
    return True if weight is not None and len(weight.uses()) == 1 else None
