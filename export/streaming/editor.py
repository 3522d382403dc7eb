"""Adding nodes to an existing graph with the builder that the ops' bodies are written in."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from ssmrt.custom_ops.onnx.builder.scope import new_scope
from ssmrt.custom_ops.onnx.builder.tensor import Operand, Tensor, where

_TYPES_THAT_WHERE_LACKS = (ir.DataType.BOOL, ir.DataType.INT8, ir.DataType.INT16)


@contextmanager
def editing(model: ir.Model) -> Iterator[None]:
    """The nodes that the builder makes within the block join the graph, if anything reads them."""
    with new_scope() as scope:
        yield
        added = scope.graph([], [])
    nodes = list(added)
    added.remove(nodes)
    model.graph.extend(nodes)
    model.graph.sort()
    NameFixPass()(model)


def tensor(value: ir.Value) -> Tensor:
    """A value of the graph that has a type and a shape."""
    assert value.dtype is not None and value.shape is not None
    return Tensor(value, value.dtype, (None,) * len(value.shape))


def typed(x: Tensor, shape: Sequence[int | str | ir.SymbolicDim | None]) -> Tensor:
    """`x`, with its type and `shape` declared in the graph."""
    x.value.dtype, x.value.shape = x.dtype, ir.Shape(shape)
    return x


def new_input(
    graph: ir.Graph, name: str, dtype: ir.DataType, shape: Sequence[int | str | ir.SymbolicDim]
) -> Tensor:
    graph.inputs.append(ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape)))
    return tensor(graph.inputs[-1])


def choose(condition: Tensor, if_true: Operand, if_false: Tensor) -> Tensor:
    """`where`, for every type that onnxruntime has."""
    if if_false.dtype not in _TYPES_THAT_WHERE_LACKS:
        return where(condition, if_true, if_false)
    wide = if_true.to(ir.DataType.INT32) if isinstance(if_true, Tensor) else if_true
    return where(condition, wide, if_false.to(ir.DataType.INT32)).to(if_false.dtype)
