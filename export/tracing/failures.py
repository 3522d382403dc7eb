"""Turning a failure of torch.onnx.export, pages long, into one line."""

import traceback

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ssmrt.export.errors import ExportError, TraceError, crash, first_line
from ssmrt.export.tracing.source_lines import at, is_raised_by_us, node_line, raising_line


def explain(error: BaseException) -> ExportError:
    """Name the op, the user's line and what to do."""
    causes = [error]
    while causes[-1].__cause__ is not None:
        causes.append(causes[-1].__cause__)
    root = causes[-1]
    if isinstance(root, ExportError):
        return root
    is_undecidable = any(isinstance(cause, GuardOnDataDependentSymNode) for cause in causes)
    if is_raised_by_us(root) and not is_undecidable:
        return crash(root)
    line = next(filter(None, map(raising_line, reversed(causes[1:]))), None)
    node = next(filter(None, map(_node_in_hand, causes)), None)
    if line is None and node is not None:
        missing = type(root).__name__ == "DispatchError"
        failed = f"PyTorch's translation of it to ONNX failed ({first_line(root)})"
        reason = "ONNX has no such op" if missing else failed
        return ExportError(
            f"cannot export {node.target}{at(node_line(node))}: {reason}; write it with other "
            "ops, move it out of the model, or give it a custom_translation_table entry"
        )
    if is_undecidable:
        return ExportError(
            f"the model decides what to do from the values in a tensor{at(line)}, which a graph "
            "cannot follow; use torch.where or torch.cond, or decide outside the model"
        )
    if line is None and type(error).__name__ != "TorchExportError":
        return ExportError(
            f"PyTorch traced the model, and then failed to convert it ({first_line(root)}); "
            "the model is not at fault: try fewer free sizes, or another version of torch"
        )
    return TraceError(
        f"cannot trace the model{at(line)}: {first_line(root)}; the model must compute with "
        "PyTorch ops alone, take tensors in tuples, lists or dicts, and return them in those or in "
        "dataclasses"
    )


def _node_in_hand(error: BaseException) -> torch.fx.Node | None:
    """The graph node that was being converted. PyTorch's errors carry only its text."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        for name in ("node", "n"):
            node = frame.f_locals.get(name)
            if isinstance(node, torch.fx.Node) and node.op == "call_function":
                return node
    return None
