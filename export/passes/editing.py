"""Reading and changing nodes: the few moves that every pass makes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ssmrt.custom_ops import DOMAIN, OPS

Size = int | ir.SymbolicDim
Attribute = int | float | str | Sequence[int]

KERNEL_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
OUR = f"{DOMAIN}::"
"""What `kind` puts before the type of one of our nodes."""


def kind(node: ir.Node) -> str:
    """The op's type, after its domain unless it is a standard op."""
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def source(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that the op requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def named_input(node: ir.Node, name: str) -> ir.Value | None:
    """An input of one of our nodes, by its name in the op's reference."""
    return operand(node, OPS[node.op_type].inputs.index(name))


def set_input(node: ir.Node, name: str, value: ir.Value) -> None:
    index = OPS[node.op_type].inputs.index(name)
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


def set_attributes(node: ir.Node, **attributes: Attribute) -> None:
    for attribute in ir.convenience.convert_attributes(attributes):
        node.attributes.add(attribute)


def shape_of(value: ir.Value) -> tuple[Size, ...]:
    """The shape of a value that is known to have one."""
    assert value.shape is not None
    return value.shape.dims


def has_shapes(node: ir.Node) -> bool:
    return all(value.shape is not None for value in (*node.inputs[:1], *node.outputs) if value)


def constant(value: ir.Value | None) -> NDArray[Any] | None:
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def is_folded(value: ir.Value) -> bool:
    """Whether `value` is a constant, or a transpose or cast of one that was too large to fold."""
    while node := made_by(value, "Cast", "Transpose"):
        value = source(node)
    return not value.is_graph_input() and ir.convenience.get_const_tensor(value) is not None


def folded(value: ir.Value | None) -> NDArray[Any] | None:
    """The elements of such a value."""
    node = made_by(value, "Cast", "Transpose")
    array = folded(node.inputs[0]) if node else constant(value)
    if node is None or array is None:
        return array
    if node.op_type == "Cast":
        return array.astype(ir.DataType(node.attributes.get_int("to", 0)).numpy())
    return array.transpose(node.attributes.get_ints("perm"))


def integers(value: ir.Value | None) -> list[int] | None:
    array = constant(value)
    return None if array is None else [int(item) for item in array.flat]


def scalar(value: ir.Value | None) -> float | None:
    """One with several axes does not count: broadcasting would add them to a result."""
    array = constant(value)
    return float(array.item()) if array is not None and array.shape in ((), (1,)) else None


def made_by(value: ir.Value | None, *kinds: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and kind(node) in kinds else None


def readers(value: ir.Value) -> list[ir.Node] | None:
    """The nodes that read `value`, or None if it also leaves its graph."""
    nodes = list(value.consumers())
    leaves = value.is_graph_output() or any(node.graph is not value.graph for node in nodes)
    return None if leaves else nodes


def only_reader(value: ir.Value, *kinds: str) -> ir.Node | None:
    nodes = readers(value) or []
    return nodes[0] if len(nodes) == 1 and kind(nodes[0]) in kinds else None


def insert(
    before: ir.Node,
    op: str,
    inputs: Sequence[ir.Value | None],
    attributes: Mapping[str, Attribute] | None = None,
    *,
    shape: Sequence[Size] | None,
    dtype: ir.DataType | None = None,
) -> ir.Value:
    """Add a node of the `kind` `op`. Its output has the first input's type, unless told."""
    domain, _, op_type = op.rpartition("::")
    node = ir.node(op_type, inputs, attributes, domain=domain)
    node.meta.update(before.meta)
    output = node.outputs[0]
    output.shape = None if shape is None else ir.Shape(shape)
    if (dtype := dtype or source(node).dtype) is not None:
        output.dtype = dtype
    before.prepend(node)
    return output


def add_state_output(y: ir.Value, shape: Sequence[Size]) -> None:
    """Give the node that makes `y` its second output, a state that nothing reads."""
    node = y.producer()
    assert node is not None
    node.resize_outputs(2)
    node.outputs[1].dtype, node.outputs[1].shape = ir.DataType.FLOAT, ir.Shape(shape)


def insert_constant(before: ir.Node, values: NDArray[Any] | Sequence[int]) -> ir.Value:
    tensor = ir.tensor(values if isinstance(values, np.ndarray) else np.array(values, np.int64))
    node = ir.node("Constant", [], {"value": tensor})
    output = node.outputs[0]
    output.const_value, output.dtype, output.shape = (
        tensor,
        tensor.dtype,
        ir.Shape(tensor.shape.numpy()),
    )
    before.prepend(node)
    return output


def replace(old: ir.Value, new: ir.Value) -> None:
    """Make every reader of `old` read `new`, and drop the nodes that this leaves idle."""
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    discard(old)


def discard(value: ir.Value | None) -> None:
    """Remove what makes `value` if nothing reads it, and so on upwards."""
    pending = [value]
    while pending:
        latest = pending.pop()
        node = None if latest is None else latest.producer()
        if node is None or node.graph is None:
            continue
        if not any(output.uses() or output.is_graph_output() for output in node.outputs):
            pending.extend(node.inputs)
            node.graph.remove(node, safe=True)


def nodes_of(model: ir.Model, *kinds: str) -> list[ir.Node]:
    """The main graph's nodes of these kinds whose data has a known shape, first to last."""
    return [node for node in model.graph if kind(node) in kinds and has_shapes(node)]
