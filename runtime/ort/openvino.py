"""Keeping a model's own control flow clear of two faults in OpenVINO 2025.4.

A graph with an If gives wrong values, and no error, on the run after the branch changes or a tensor
grows. And its provider crashes on a subgraph that reads outer values. Our function bodies are
written to avoid both; this does the same for the rest of the model, as it is opened.
"""

from collections.abc import Iterator

from ssmrt.runtime.format.model_file import DOMAIN
from ssmrt.runtime.format.protobuf import Message, Span, append_fields, bytes_field, number_field

PROVIDER = "OpenVINOExecutionProvider"

# The provider compiles a subgraph of this name only together with its If or Loop.
_SAFE_NAME = b"tf2onnx"

# Field numbers from onnx.proto.
_MODEL_GRAPH, _MODEL_FUNCTIONS, _FUNCTION_NODES, _FUNCTION_DOMAIN = 7, 25, 7, 10
_GRAPH_NODES, _GRAPH_NAME, _GRAPH_OUTPUTS = 1, 2, 12
_NODE_OUTPUTS, _NODE_OP, _NODE_ATTRIBUTES = 2, 4, 5
_ATTRIBUTE_NAME, _ATTRIBUTE_TENSOR, _ATTRIBUTE_GRAPH, _ATTRIBUTE_TYPE = 1, 5, 6, 20
_TENSOR_DIMS, _TENSOR_TYPE, _VALUE_NAME = 1, 2, 1
_FLOAT, _IS_TENSOR = 1, 4


def with_safe_control_flow(model: bytes) -> bytes:
    whole = Message(model)
    nodes = [span for graph in whole.each(_MODEL_GRAPH) for span in graph.spans(_GRAPH_NODES)]
    for function in whole.each(_MODEL_FUNCTIONS):
        if function.text(_FUNCTION_DOMAIN) != DOMAIN:
            nodes += function.spans(_FUNCTION_NODES)
    return append_fields(model, dict(item for node in nodes for item in _additions(model, node)))


def _additions(model: bytes, span: Span) -> Iterator[tuple[Span, bytes]]:
    """The provider leaves an If to onnxruntime when one of its results is empty."""
    node = Message(model, [span])
    subgraphs = [s for each in node.each(_NODE_ATTRIBUTES) for s in each.spans(_ATTRIBUTE_GRAPH)]
    is_if = node.text(_NODE_OP) == "If" and len(subgraphs) == 2
    if is_if:
        yield span, bytes_field(_NODE_OUTPUTS, _unique_name(span))
    for graph in subgraphs:
        extra = _empty_output(_unique_name(graph)) if is_if else b""
        yield graph, bytes_field(_GRAPH_NAME, _SAFE_NAME) + extra
        for inner in Message(model, [graph]).spans(_GRAPH_NODES):
            yield from _additions(model, inner)


def _unique_name(span: Span) -> bytes:
    return f"ssmrt.unused.{span[0]}".encode()


def _empty_output(name: bytes) -> bytes:
    """The fields that give a graph one more output: a constant with no elements."""
    tensor = number_field(_TENSOR_DIMS, 0) + number_field(_TENSOR_TYPE, _FLOAT)
    value = bytes_field(_ATTRIBUTE_NAME, b"value") + number_field(_ATTRIBUTE_TYPE, _IS_TENSOR)
    value += bytes_field(_ATTRIBUTE_TENSOR, tensor)
    constant = bytes_field(_NODE_OP, b"Constant") + bytes_field(_NODE_OUTPUTS, name)
    constant += bytes_field(_NODE_ATTRIBUTES, value)
    output = bytes_field(_VALUE_NAME, name)
    return bytes_field(_GRAPH_NODES, constant) + bytes_field(_GRAPH_OUTPUTS, output)
