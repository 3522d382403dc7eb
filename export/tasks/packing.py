"""Running an encoder on its real tokens alone, end to end, with no work spent on padding.

The graph keeps its inputs and outputs. Between the embeddings and the last layer, every value of
(batch, length, ...) becomes (tokens, ...), and attention gets offsets in place of its mask. A value
that leaves that region has zeros where the padding was.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ssmrt.custom_ops.onnx import attach_bodies
from ssmrt.export.passes.editing import (
    OUR,
    insert_constant,
    kind,
    named_input,
    set_attributes,
    set_input,
    shape_of,
    source,
)
from ssmrt.runtime.format.task import MASK

_ATTENTION = f"{OUR}Attention"
_ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Cast", "Identity"),
    *("Gelu", "Erf", "Tanh", "Sigmoid", "Relu"),
)
_WITH_WEIGHTS = ("MatMul", "LayerNormalization", f"{OUR}RMSNorm", f"{OUR}QuantizedLinear")
_LOOKUPS = ("Gather", f"{OUR}QuantizedEmbedding")
_TOKENS = ir.SymbolicDim("tokens")
_INT64 = ir.DataType.INT64


def pack_tokens(model: ir.Model, max_length: int) -> bool:
    """Returns False, and changes nothing, unless all the layers treat each token by itself, apart
    from attention in which a token sees just the real tokens of its own text."""
    graph = model.graph
    mask = next((value for value in graph.inputs if value.name == MASK), None)
    attentions = [node for node in graph if kind(node) == _ATTENTION]
    if mask is None or not attentions or any(kind(node) in ("If", "Loop") for node in graph):
        return False
    region = _Region(graph, mask, attentions)
    masks = {named_input(node, "mask") for node in attentions}
    if not region.is_closed() or not all(_hides_only_padding(model, m, max_length) for m in masks):
        return False
    region.rewrite()
    graph.sort()
    RemoveUnusedNodesPass()(model)
    attach_bodies(model)
    return True


class _Region:
    """The nodes that treat each token by itself."""

    def __init__(self, graph: ir.Graph, mask: ir.Value, attentions: Sequence[ir.Node]) -> None:
        self._graph, self._mask, self._attentions = graph, mask, attentions
        self._upstream = _ancestors(attentions)
        self._nodes: dict[ir.Node, None] = {}
        for node in graph:
            # After the last attention, a new input such as the mask may give padding a meaning.
            is_continued = all(value.producer() in self._nodes for value in _data(node))
            if self._is_tokenwise(node) and (is_continued or node in self._upstream):
                self._nodes[node] = None

    def is_closed(self) -> bool:
        """Whether it holds every attention, and nothing leaves it on the way to one."""
        return all(node in self._nodes for node in self._attentions) and not any(
            reader in self._upstream and reader not in self._nodes and kind(reader) != "Shape"
            for node in self._nodes
            for reader in node.successors()
        )

    def _is_tokens(self, value: ir.Value) -> bool:
        dims = value.shape.dims if value.shape is not None else ()
        return dims[:2] == shape_of(self._mask) and all(isinstance(n, int) for n in dims[2:])

    def _is_positions(self, value: ir.Value, like: ir.Value) -> bool:
        """Whether it has a row for each position, which the texts of a batch share."""
        dims = value.shape.dims if value.shape is not None else ()
        is_shared = dims[:1] == (1,) and dims[2:] == shape_of(like)[2:]
        return is_shared and len(dims) > 2 and not isinstance(dims[1], int)

    def _is_tokenwise(self, node: ir.Node) -> bool:
        result, data, op = node.outputs[0], _data(node), kind(node)
        if not (data and self._is_tokens(result) and len(shape_of(result)) > 2):
            return False
        if any(output.uses() and not self._is_tokens(output) for output in node.outputs):
            return False
        if op in _ELEMENTWISE:
            weights = [value for value in node.inputs if value and value not in data]
            return all(self._is_tokens(v) or self._is_positions(v, result) for v in data) and all(
                value.shape is not None and len(value.shape) < len(shape_of(result))
                for value in weights
            )
        if not all(map(self._is_tokens, data)):
            return False
        if op == _ATTENTION:
            return named_input(node, "bias") is None and len(data) == 3
        if op in _LOOKUPS:
            has_table = op != "Gather" or source(node) not in data
            return has_table and node.attributes.get_int("axis", 0) == 0
        is_last_axis = node.attributes.get_int("axis", -1) == -1
        has_matrix = op != "MatMul" or (
            data == [source(node)] and len(shape_of(source(node, 1))) == 2
        )
        return op == "Reshape" or (op in _WITH_WEIGHTS and is_last_axis and has_matrix)

    def rewrite(self) -> None:
        first = self._graph[0]

        def add(op: str, *inputs: ir.Value | Sequence[int] | int, **attributes: int) -> ir.Value:
            values = [
                v if isinstance(v, ir.Value) else insert_constant(first, np.array(v, np.int64))
                for v in inputs
            ]
            node = ir.node(op, values, attributes)
            first.prepend(node)
            return node.outputs[0]

        def flat(value: ir.Value) -> ir.Value:
            return add("Reshape", value, [-1, *shape_of(value)[2:]])  # type: ignore[list-item]

        is_real = add("Cast", self._mask, to=ir.DataType.BOOL)
        real = add("Cast", is_real, to=_INT64)
        places = add("Reshape", add("NonZero", add("Reshape", is_real, [-1])), [-1])
        positions = add("Mod", places, add("Shape", self._mask, start=1))
        ends = add("CumSum", add("ReduceSum", real, [1], keepdims=0), 0)
        offsets = add("Cast", add("Pad", ends, [1, 0]), to=ir.DataType.INT32)
        offsets.dtype, offsets.shape = ir.DataType.INT32, ir.Shape([None])
        counted = add("Reshape", add("CumSum", add("Reshape", real, [-1]), 0), add("Shape", real))
        rows = add("Mul", counted, real)  # from 1, with 0 for padding

        entries: dict[ir.Value, ir.Value] = {}
        for node in self._nodes:
            for index, value in enumerate(node.inputs):
                if value is None or value not in _data(node) or value.producer() in self._nodes:
                    continue
                if value not in entries:
                    chosen = places if self._is_tokens(value) else positions
                    entry = entries[value] = add("Gather", flat(value), chosen)
                    entry.type, entry.shape = value.type, _packed_shape(value)
                node.replace_input_with(index, entries[value])
            if kind(node) == "Reshape":
                sizes = [-1, *shape_of(node.outputs[0])[2:]]
                node.replace_input_with(1, insert_constant(first, np.array(sizes, np.int64)))
                set_attributes(node, allowzero=0)
            elif kind(node) == _ATTENTION:
                node.replace_input_with(3, None)
                set_input(node, "offsets", offsets)

        for value in (value for node in self._nodes for value in node.outputs):
            if not self._is_tokens(value):
                continue
            outside = [use for use in value.uses() if use.node not in self._nodes]
            if outside or value.is_graph_output():
                rank = len(shape_of(value)) - 1
                padded = add("Gather", add("Pad", value, [1] + [0] * (2 * rank - 1)), rows)
                padded.type, padded.shape = value.type, value.shape
                for reader, index in outside:
                    reader.replace_input_with(index, padded)
                if value.is_graph_output():
                    name, value.name = value.name, f"{value.name}.packed"
                    padded.name = name
                    self._graph.outputs[self._graph.outputs.index(value)] = padded
            value.shape = _packed_shape(value)


def _packed_shape(value: ir.Value) -> ir.Shape:
    return ir.Shape([_TOKENS, *shape_of(value)[2:]])


def _data(node: ir.Node) -> list[ir.Value]:
    """The inputs that carry values: not weights, a new shape or attention's mask."""
    inputs = node.inputs[: {"Reshape": 1, _ATTENTION: 3}.get(kind(node))]
    return [
        value
        for value in inputs
        if value is not None and ir.convenience.get_const_tensor(value) is None
    ]


def _ancestors(nodes: Iterable[ir.Node]) -> set[ir.Node]:
    found, pending = set[ir.Node](), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.predecessors()
    return found


def _hides_only_padding(model: ir.Model, seen: ir.Value | None, length: int) -> bool:
    """Computes attention's mask at the greatest length, where any window would show."""
    if seen is None or (last := seen.producer()) is None:
        return False
    if any(node.domain or kind(node) == "MatMul" for node in _ancestors([last])):
        return False
    inputs = list(model.graph.inputs)
    part = ir.convenience.extract(model.graph, inputs, [seen])
    real = np.arange(length) < np.array([[length], [length // 2]])
    feeds = {value.name or "": real.astype(np.int64) for value in inputs}
    evaluator = ReferenceEvaluator(ir.to_proto(ir.Model(part, ir_version=model.ir_version)))
    (found,) = evaluator.run(None, feeds)
    return bool(np.all(np.asarray(found) == real[:, None, None]))
