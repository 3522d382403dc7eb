"""Removing data movement by running a whole region of the graph on rearranged tensors.

Many ops give the same result on transposed or flipped inputs, transposed or flipped alike. From
each node that only moves data, a region grows through such ops. It is rearranged if that leaves
less to move at its edges. Each step is an identity, so the estimate decides speed, not results.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import onnx_ir as ir

from ssmrt.export.passes.editing import constant, discard, has_shapes, replace, shape_of, source
from ssmrt.export.passes.sizes import volume

M = TypeVar("M", bound=Hashable)

ELEMENTWISE = frozenset({
    "Abs", "Add", "And", "Cast", "Ceil", "Clip", "Cos", "Div",
    "Elu", "Equal", "Erf", "Exp", "Floor", "Gelu", "Greater", "GreaterOrEqual",
    "HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max",
    "Min", "Mish", "Mul", "Neg", "Not", "Or", "Pow", "Reciprocal",
    "Relu", "Selu", "Sigmoid", "Sign", "Sin", "Softplus", "Sqrt", "Sub",
    "Tanh", "Where",
})  # fmt: skip
RESHAPES = frozenset({"Reshape", "Squeeze", "Unsqueeze"})


@dataclass(frozen=True)
class Variant(Generic[M]):
    """A way to run a node on moved inputs and get moved outputs, each by its position."""

    inputs: Mapping[int, M]
    outputs: Mapping[int, M]
    adapt: Callable[[], None] = lambda: None
    """Changes the node to suit, once its inputs have been moved."""


class Movement(Protocol[M]):
    """A family of moves, such as all transposes."""

    def made_by(self, node: ir.Node) -> M | None:
        """The move that `node` makes, if that is all it does."""

    def inverse(self, move: M) -> M: ...

    def effect(self, move: M, value: ir.Value) -> Hashable:
        """Equal for moves that leave the same bytes, and None if they are those of `value`."""

    def variant(self, node: ir.Node, value: ir.Value, move: M) -> Variant[M] | None:
        """How `node` can run with `value`, one of its inputs or outputs, moved."""

    def moved_shape(self, move: M, value: ir.Value) -> ir.Shape: ...

    def apply(self, move: M, value: ir.Value, before: ir.Node) -> ir.Value:
        """`value` moved, by adding a node unless its producer's own move undoes this one."""


Region = dict[ir.Node, Variant[M]]


def is_data(node: ir.Node, value: ir.Value) -> bool:
    """Whether `value` is what `node` works on or gives, as opposed to a parameter."""
    return value is node.inputs[0] or value.producer() is node


def minimise(graph: ir.Graph, movement: Movement[M]) -> None:
    """Rearrange every region where that pays."""
    _merge(graph, movement)
    for _ in range(2):  # one region's new edges can make its neighbour worth moving
        tried: set[tuple[ir.Value, M]] = set()
        for node in list(graph):
            for value, move in _seeds(node, movement):
                if (value, move) in tried:
                    continue
                region = _grow(graph, movement, value, move, tried)
                if _saving(region, movement) > 0:
                    _rearrange(graph, region, movement)
                    _merge(graph, movement)
                    break


def _seeds(node: ir.Node, movement: Movement[M]) -> Iterator[tuple[ir.Value, M]]:
    if node.graph is not None and (move := movement.made_by(node)) is not None:
        yield node.outputs[0], movement.inverse(move)
        yield source(node), move


def _grow(
    graph: ir.Graph, movement: Movement[M], seed: ir.Value, move: M, tried: set[tuple[ir.Value, M]]
) -> Region[M]:
    region: Region[M] = {}
    pending = [(seed, move)]
    while pending:
        value, move = pending.pop()
        if constant(value) is not None:
            continue
        tried.add((value, move))
        for node in (value.producer(), *value.consumers()):
            if node is None or node in region or node.graph is not graph or not has_shapes(node):
                continue
            if movement.made_by(node) is None and (found := movement.variant(node, value, move)):
                region[node] = found
                pending += [(source(node, index), m) for index, m in found.inputs.items()]
                pending += [(node.outputs[index], m) for index, m in found.outputs.items()]
    return region


def _saving(region: Region[M], movement: Movement[M]) -> int:
    values = {source(node, index) for node, found in region.items() for index in found.inputs}
    values |= {node.outputs[index] for node, found in region.items() for index in found.outputs}
    return sum(
        volume(shape_of(value)) * (_copies(value, {}, movement) - _copies(value, region, movement))
        for value in values
        if constant(value) is None
    )


def _copies(value: ir.Value, region: Region[M], movement: Movement[M]) -> int:
    """In how many arrangements `value` is wanted, beyond the one that it arrives in."""

    def effect(move: M | None) -> Hashable:
        return None if move is None else movement.effect(move, value)

    producer, arrives = value.producer(), None
    if producer in region:
        arrives = region[producer].outputs.get(value.index() or 0)
    elif producer is not None and (move := movement.made_by(producer)) is not None:
        arrives = movement.inverse(move)
    wanted = {
        effect(region[node].inputs.get(index) if node in region else movement.made_by(node))
        for node, index in value.uses()
    }
    return len((wanted | {None} if value.is_graph_output() else wanted) - {effect(arrives)})


def _rearrange(graph: ir.Graph, region: Region[M], movement: Movement[M]) -> None:
    left_over: list[ir.Value] = []
    for node in [node for node in graph if node in region]:
        found = region[node]
        for index, move in found.inputs.items():
            left_over.append(source(node, index))
            node.replace_input_with(index, movement.apply(move, left_over[-1], node))
        found.adapt()
        node.append(marker := ir.node("Identity", []))
        for index, move in found.outputs.items():
            output = node.outputs[index]
            uses = list(output.uses())
            output.shape = movement.moved_shape(move, output)
            restored = movement.apply(movement.inverse(move), output, marker)
            for reader, position in uses:
                reader.replace_input_with(position, restored)
            for position, result in enumerate(graph.outputs):
                if result is output:
                    graph.outputs[position] = restored
            left_over.append(restored)
        graph.remove(marker)
    for value in left_over:
        discard(value)


def _merge(graph: ir.Graph, movement: Movement[M]) -> None:
    """Join moves that follow one another, and share those that are made twice."""
    made: dict[tuple[ir.Value, M], ir.Value] = {}
    for node in list(graph):
        if node.graph is None or (move := movement.made_by(node)) is None:
            continue
        result, earlier = node.outputs[0], source(node).producer()
        if earlier is not None and movement.made_by(earlier) is not None:
            result = movement.apply(move, source(node), node)
            replace(node.outputs[0], result)
        mover = result.producer()
        if mover is not None and (move := movement.made_by(mover)) is not None:
            first = made.get((source(mover), move))
            if first is None or first.graph is None:
                made[source(mover), move] = result
            elif first is not result:
                replace(result, first)
