"""Respell the ops on integers and booleans that ONNX lacks or onnxruntime gets wrong."""

import numpy as np
import onnx_ir as ir

from ssmrt.export.passes.editing import insert, insert_constant, kind, operand, replace, source

_BOOL, _INT64 = ir.DataType.BOOL, ir.DataType.INT64


def respell_integer_ops(model: ir.Model) -> None:
    for node in list(model.graph.all_nodes()):
        result = node.outputs[0]
        if result.dtype == _BOOL and kind(node) == "Add":
            node.op_type = "Or"
        if kind(node) in ("GatherND", "ScatterND") and source(node, 1).dtype != _INT64:
            wide = insert(node, "Cast", [source(node, 1)], {"to": _INT64}, shape=None, dtype=_INT64)
            node.replace_input_with(1, wide)
        if result.dtype is None or not result.dtype.is_integer():
            continue
        if kind(node) in ("Round", "Floor", "Ceil"):
            node.op_type = "Identity"
        # On x86, onnxruntime's own are wrong for values from 2**31 on. Scalars here are sizes.
        elif result.dtype == _INT64 and result.shape != () and (new := _compared(node)):
            new.shape = result.shape
            replace(result, new)


def _compared(node: ir.Node) -> ir.Value | None:
    """The same result from comparisons and `Where`, if `node` is one that needs it."""

    def bounded(x: ir.Value, bound: ir.Value | None, beyond: str) -> ir.Value:
        if bound is None:
            return x
        is_beyond = insert(node, beyond, [x, bound], shape=None, dtype=_BOOL)
        return insert(node, "Where", [is_beyond, bound, x], shape=None, dtype=_INT64)

    def number(value: int) -> ir.Value:
        return insert_constant(node, np.array(value, np.int64))

    match kind(node), len(node.inputs):
        case ("Max" | "Min") as name, 2:
            return bounded(source(node), source(node, 1), "Less" if name == "Max" else "Greater")
        case "Clip", 2 | 3:
            raised = bounded(source(node), operand(node, 1), "Less")
            return bounded(raised, operand(node, 2), "Greater")
        case "Relu", _:
            return bounded(source(node), number(0), "Less")
        case "Sign", _:
            return bounded(bounded(source(node), number(-1), "Less"), number(1), "Greater")
    return None
