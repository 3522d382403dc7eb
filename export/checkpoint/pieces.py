"""A 16-bit graph widened to fp32 and cut at blocks, so that a CPU can run it in little memory."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

from ssmrt.custom_ops import DOMAIN, rms_norm
from ssmrt.export.passes.widening import widen

# Small enough to be no burden beside a large model, large enough that a small one stays whole.
PIECE_BYTES = 256 << 20


def widened_pieces(path: Path) -> Iterator[Path]:
    """Yield each piece as a file that lasts until the next one is asked for.

    A piece's inputs are inputs of the graph or outputs of earlier pieces, by the same names.
    """
    model = ir.load(path)
    widen(model)
    for nodes in _runs_of_blocks(model.graph):
        piece = ir.Model(
            _graph_of(nodes, model.graph),
            ir_version=model.ir_version,
            functions=list(model.functions.values()),
        )
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            file = Path(folder, "piece.onnx")
            ir.save(piece, file, external_data="piece.onnx.data", size_threshold_bytes=1024)
            yield file


def _runs_of_blocks(graph: ir.Graph) -> Iterator[list[ir.Node]]:
    nodes: list[ir.Node] = []
    size = 0
    for node in graph:
        if size >= PIECE_BYTES and (node.domain, node.op_type) == (DOMAIN, rms_norm.op_type):
            yield nodes
            nodes, size = [], 0
        nodes.append(node)
        size += sum(v.const_value.nbytes for v in node.inputs if v and v.const_value is not None)
    yield nodes


def _graph_of(nodes: Sequence[ir.Node], whole: ir.Graph) -> ir.Graph:
    inside = set(nodes)
    needed = dict.fromkeys(
        value for node in nodes for value in node.inputs if value and value.producer() not in inside
    )
    wanted = [
        value
        for node in nodes
        for value in node.outputs
        if value.is_graph_output() or not inside.issuperset(value.consumers())
    ]
    return ir.GraphView(
        [value for value in needed if not value.is_initializer()],
        wanted,
        nodes=nodes,
        initializers=[value for value in needed if value.is_initializer()],
        opset_imports=whole.opset_imports,
        name=whole.name,
    ).clone()
