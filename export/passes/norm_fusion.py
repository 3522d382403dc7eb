"""Turn an RMS norm that was written out op by op into one `RMSNorm`."""

import numpy as np
import onnx_ir as ir

from ssmrt.export.passes.editing import (
    KERNEL_TYPES,
    OUR,
    constant,
    insert,
    insert_constant,
    integers,
    made_by,
    nodes_of,
    only_reader,
    operand,
    replace,
    scalar,
    shape_of,
    source,
)


def fuse_norms(model: ir.Model) -> None:
    for mean in nodes_of(model, "ReduceMean"):
        x = _squared(source(mean))
        if x is None or x.shape is None or x.dtype not in KERNEL_TYPES:
            continue
        is_last = integers(operand(mean, 1)) in ([-1], [len(x.shape) - 1])
        if not is_last or not mean.attributes.get_int("keepdims", 1):
            continue
        add = only_reader(mean.outputs[0], "Add")
        eps = scalar(add.inputs[1]) if add else None
        scaling = _scaling(add.outputs[0], x) if add else None
        if eps is None or eps < 0 or scaling is None or not isinstance(x.shape[-1], int):
            continue
        inputs, result = [x], scaling.outputs[0]
        if product := only_reader(result, "Mul"):
            weight = constant(product.inputs[int(product.inputs[0] is result)])
            if weight is not None and weight.shape == (x.shape[-1],):
                inputs.append(insert_constant(scaling, weight.astype(np.float32)))
                result = product.outputs[0]
        replace(result, insert(scaling, OUR + "RMSNorm", inputs, {"eps": eps}, shape=shape_of(x)))


def _squared(value: ir.Value) -> ir.Value | None:
    if (power := made_by(value, "Pow")) and scalar(power.inputs[1]) == 2:
        return source(power)
    product = made_by(value, "Mul")
    return source(product) if product and product.inputs[0] is product.inputs[1] else None


def _scaling(mean_square: ir.Value, x: ir.Value) -> ir.Node | None:
    """The node that gives `x / sqrt(mean_square)`."""
    root = only_reader(mean_square, "Sqrt")
    step = only_reader(root.outputs[0], "Div", "Reciprocal") if root else None
    if step is None or step.op_type == "Div":
        return step if step and step.inputs[0] is x else None
    product = only_reader(step.outputs[0], "Mul")
    return product if product and any(value is x for value in product.inputs) else None
