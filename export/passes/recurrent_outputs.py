"""Drop the size arithmetic with which torch.onnx joins the directions of a GRU or an LSTM.

It is seven nodes for each layer, which is a large share of a small model's frame.
"""

import onnx_ir as ir

from ssmrt.export.passes.editing import (
    discard,
    insert,
    insert_constant,
    kind,
    made_by,
    replace,
    source,
)


def simplify_recurrent_outputs(model: ir.Model) -> None:
    """This must run before other passes merge the layer's Reshape with the model's own."""
    for node in [node for node in model.graph if kind(node) == "Reshape"]:
        transpose = made_by(node.inputs[0], "Transpose")
        layer = transpose and made_by(transpose.inputs[0], "GRU", "LSTM")
        if layer is None:
            continue
        y, sizes = node.outputs[0], source(node, 1)
        if layer.attributes.get_string("direction", "forward") == "bidirectional":
            node.replace_input_with(1, insert_constant(node, [0, 0, -1]))
            discard(sizes)
        else:  # (length, 1, batch, hidden)
            inputs = [layer.outputs[0], insert_constant(node, [1])]
            shape = None if y.shape is None else y.shape.dims
            replace(y, insert(node, "Squeeze", inputs, shape=shape, dtype=y.dtype))
