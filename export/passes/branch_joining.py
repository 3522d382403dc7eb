"""Join the graphs of several ways through a model, with `If` nodes that test the inputs' sizes."""

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from ssmrt.export.passes.size_guard import SizeArithmetic
from ssmrt.runtime.format.conditions import Expression


def join_branches(model: ir.Model, others: Sequence[tuple[Expression, ir.Model]]) -> None:
    """Each of `others` runs where its test holds, and `model` where none does. Their inputs are
    alike, and a weight that several have is stored once."""
    graph = model.graph
    arithmetic = SizeArithmetic({value.name or "": value for value in graph.inputs})
    tests = [arithmetic.value(test) for test, _ in others]
    rest = _emptied(graph, "path0")
    for number, (test, (_, other)) in enumerate(zip(tests, others, strict=True), 1):
        branch = _emptied(other.graph, f"path{number}")
        ir.convenience.replace_all_uses_with(other.graph.inputs, graph.inputs)
        for name in list(other.graph.initializers):
            weight = other.graph.initializers.pop(name)
            weight.name = f"path{number}.{name}"
            graph.register_initializer(weight)
        model.opset_imports.update(other.opset_imports)
        outputs = [_either(*pair) for pair in zip(branch.outputs, rest.outputs, strict=True)]
        choice = ir.node(
            "If", [test], {"then_branch": branch, "else_branch": rest}, outputs=outputs
        )
        rest = ir.Graph([], outputs, nodes=[choice], name=f"paths0to{number}")
    nodes, results = _taken_apart(rest)
    graph.extend([*arithmetic.nodes, *nodes])
    graph.outputs.extend(results)
    ir.passes.Sequential(common.NameFixPass(), common.DeduplicateHashedInitializersPass())(model)


def _taken_apart(graph: ir.Graph) -> tuple[list[ir.Node], list[ir.Value]]:
    nodes, outputs = list(graph), list(graph.outputs)
    graph.outputs.clear()
    graph.remove(nodes)
    return nodes, outputs


def _emptied(graph: ir.Graph, name: str) -> ir.Graph:
    """A subgraph that has taken over the nodes and outputs of `graph`."""
    nodes, outputs = _taken_apart(graph)
    for value in (value for node in nodes for value in node.outputs if value.name):
        value.name = f"{name}.{value.name}"
    return ir.Graph([], outputs, nodes=nodes, name=name)


def _either(first: ir.Value, second: ir.Value) -> ir.Value:
    sizes = zip(first.shape or (), second.shape or (), strict=True)
    return ir.Value(type=first.type, shape=ir.Shape([a if a == b else None for a, b in sizes]))
