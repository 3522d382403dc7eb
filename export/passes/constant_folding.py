"""Fold constants and tidy the graph, leaving large weights where they are."""

import onnx_ir as ir
import onnxscript.optimizer

# Enough for A = -exp(A_log) in the widest Mamba-1 layer, 8192 x 16, and far below a projection.
_LARGEST_FOLDED = 1 << 18


def fold_constants(model: ir.Model) -> None:
    """Run onnxscript's optimiser. It inlines functions, so it must come before `attach_bodies`."""
    onnxscript.optimizer.optimize_ir(model, input_size_limit=_LARGEST_FOLDED)
