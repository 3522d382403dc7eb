"""Which ONNX nodes and values torch.onnx made of each node of PyTorch's graph."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import onnx_ir as ir
from torch.export import ExportedProgram
from torch.fx import Node

from ssmrt.export.analysis.calls import op_name, user_inputs


class Translation:
    """To be made before any pass has run."""

    def __init__(self, graph: ir.Graph, program: ExportedProgram) -> None:
        self.nodes: dict[Node, list[ir.Node]] = defaultdict(list)
        for made in graph:
            if "node" in made.meta:
                self.nodes[made.meta["node"]].append(made)
        named = ir.convenience.create_value_mapping(graph)
        order = list(program.graph.nodes)
        self.values = {node: named[node.name] for node in order if node.name in named}
        self.values |= dict(zip(user_inputs(program), graph.inputs, strict=True))
        for node in order:  # a node with several results stands for its first
            if op_name(node) == "getitem" and node.args[1] == 0 and node in self.values:
                self.values.setdefault(node.all_input_nodes[0], self.values[node])
            elif f"{node.name}__0" in named:
                self.values[node] = named[f"{node.name}__0"]
        # A translation that returns its input renames that input.
        aliases = [
            (node, node.all_input_nodes[0])
            for node in order
            if node.op == "call_function" and node.all_input_nodes and not self.nodes[node]
            if op_name(node) != "getitem"
        ]
        for alias, original in reversed(aliases):
            if alias in self.values:
                self.values.setdefault(original, self.values[alias])
        for alias, original in aliases:
            if original in self.values:
                self.values.setdefault(alias, self.values[original])

    def is_alias(self, node: Node) -> bool:
        inputs = node.all_input_nodes
        return bool(inputs) and self.values.get(node) is self.values.get(inputs[0], node)

    def feed(self, node: Node, values: Mapping[Node, ir.Value]) -> None:
        """Make the translation of `node` read `values` for some of its inputs."""
        new = {self.values[each]: value for each, value in values.items() if each in self.values}
        for made in _with_subgraphs(self.nodes[node]):
            for index, old in enumerate(made.inputs):
                if old in new:
                    made.replace_input_with(index, new[old])

    def made(self, node: Node, *op_types: str) -> list[ir.Node]:
        return [made for made in self.nodes[node] if made.op_type in op_types]


def _with_subgraphs(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    for node in nodes:
        yield node
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                yield from attribute.as_graph().all_nodes()
