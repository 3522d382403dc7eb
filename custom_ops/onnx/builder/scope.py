"""The graph that is being traced: where nodes go, what they are called, and which survive."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import onnx_ir as ir
from onnxscript import TapeBuilder

_current: ContextVar["Scope"] = ContextVar("scope")

# onnxruntime's OpenVINO provider crashes when it compiles a subgraph that reads outer values on its
# own. It leaves subgraphs of this name, and no other, to be compiled with their If or Loop.
_GRAPH_NAME = "tf2onnx"


class Scope:
    """A function body or one of its subgraphs. A node that is asked for twice is made once."""

    def __init__(self, parent: "Scope | None") -> None:
        self._tape = TapeBuilder()
        self._made: dict[Hashable, Sequence[ir.Value]] = {}
        # ONNX wants value names to be unique across a graph and all its subgraphs.
        self._numbers: Iterator[int] = parent._numbers if parent else itertools.count()

    def fresh_name(self) -> str:
        return f"v{next(self._numbers)}"

    def add(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, object],
        *,
        outputs: int = 1,
        name: str | None = None,
        key: Hashable = None,
    ) -> Sequence[ir.Value]:
        """Append a node, unless this scope already has one with the same `key`.

        An op that is not a standard one is written "domain::Op".
        """
        if key is not None and key in self._made:
            return self._made[key]
        names = [self.fresh_name() for _ in range(outputs)]
        domain, _, op_type = op_type.rpartition("::")
        self._tape.call_op(
            op_type, inputs, dict(attributes), domain=domain, outputs=names, name=name or names[0]
        )
        values = self._made[key] = self._tape.nodes[-1].outputs
        return values

    def as_outputs(self, values: Sequence[ir.Value]) -> list[ir.Value]:
        """Each output of a graph must be made by a node of its own, inside that graph."""
        outputs: list[ir.Value] = []
        for value in values:
            usable = value.producer() in self._tape.nodes and value not in outputs
            outputs += [value] if usable else self.add("Identity", [value], {})
        return outputs

    def graph(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Graph:
        """Close the scope, keeping only the nodes that `outputs` need."""
        graph = ir.Graph(inputs, outputs, nodes=self._tape.nodes, name=_GRAPH_NAME)
        for node in reversed(graph):
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                graph.remove(node, safe=True)
        return graph


def current_scope() -> Scope:
    return _current.get()


@contextmanager
def new_scope() -> Iterator[Scope]:
    scope = Scope(_current.get(None))
    token = _current.set(scope)
    try:
        yield scope
    finally:
        _current.reset(token)
