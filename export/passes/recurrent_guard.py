"""Make a graph fail before a GRU or an LSTM gets an empty input, which aborts onnxruntime.

PyTorch refuses such a length too. The layer's input is reshaped to its own sizes, each raised to 1.
"""

import onnx_ir as ir

from ssmrt.export.passes.editing import insert, insert_constant, kind, source
from ssmrt.export.passes.size_guard import MESSAGE_START

_INT64 = ir.DataType.INT64


def guard_recurrent_layers(model: ir.Model) -> None:
    layers = [node for node in model.graph.all_nodes() if kind(node) in ("GRU", "LSTM")]
    for number, layer in enumerate(layers, 1):
        x = source(layer)
        if x.shape is not None and x.shape.is_static():
            continue
        sizes = insert(layer, "Shape", [x], shape=[3], dtype=_INT64)
        raised = insert(layer, "Max", [sizes, insert_constant(layer, [1])], shape=[3])
        guarded = insert(layer, "Reshape", [x, raised], shape=None)
        guarded.shape = x.shape
        reshape = guarded.producer()
        assert reshape is not None
        reshape.name = f"{MESSAGE_START}an input that is not empty, for recurrent layer {number}"
        layer.replace_input_with(0, guarded)
