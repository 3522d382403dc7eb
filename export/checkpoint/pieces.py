"""A graph widened to fp32 and cut at blocks, so that a CPU can run it in little memory."""

import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ssmrt.custom_ops import DOMAIN, rms_norm
from ssmrt.export.checkpoint.sample import Sample
from ssmrt.export.io.saving import write
from ssmrt.export.passes.widening import widen
from ssmrt.runtime import Session
from ssmrt.runtime.types.tensors import Array

# Small enough to be no burden beside a large model, large enough that a small one stays whole.
PIECE_BYTES = 256 << 20


@dataclass(frozen=True)
class Piece:
    """Its inputs are inputs of the graph or outputs of earlier pieces, by the same names."""

    path: Path
    handed_on: frozenset[str] = frozenset()
    """The values that later pieces read."""


class Passage:
    """A sample on its way through the pieces, on one device."""

    def __init__(self, sample: Sample, device: str, *, wide: bool = True) -> None:
        self._device = device
        self._pools = sample.pools(wide=wide)
        self._steps = [_arrays(feeds) for feeds in sample.steps]

    def through(self, piece: Piece) -> Iterator[dict[str, Array]]:
        """Each step's outputs. A pool is read and written by one node, so it stays in its piece."""
        with Session(piece.path, device=self._device) as session:
            names = {spec.name for spec in session.inputs}
            pools = _arrays({name: self._pools[name] for name in names & self._pools.keys()})
            for index, known in enumerate(self._steps):
                results = session.run({name: known[name] for name in names & known.keys()} | pools)
                pools = {state.past: results.pop(state.present) for state in session.states}
                known = known | results
                self._steps[index] = {name: known[name] for name in piece.handed_on & known.keys()}
                yield results


def run_pieces(
    pieces: Iterable[Piece], sample: Sample, devices: Sequence[str], *, wide: bool = True
) -> dict[str, Array]:
    """Each device's logits for every step, joined."""
    passages = {device: Passage(sample, device, wide=wide) for device in devices}
    logits: dict[str, list[Array]] = {device: [] for device in devices}
    for piece in pieces:
        for device, passage in passages.items():
            logits[device] += [
                step["logits"] for step in passage.through(piece) if "logits" in step
            ]
    return {device: np.concatenate(parts) for device, parts in logits.items()}


def widened_pieces(path: Path, exposed: Collection[str] = ()) -> Iterator[Piece]:
    """Each piece's file lasts until the next is asked for. Values in `exposed` become outputs."""
    model = ir.load(path)
    widen(model)
    runs = list(_runs_of_blocks(model.graph))
    for index, nodes in enumerate(runs):
        later = (value for run in runs[index + 1 :] for node in run for value in node.inputs)
        handed_on = frozenset(value.name for value in later if value and value.name)
        piece = ir.Model(
            _graph_of(nodes, model.graph, {*handed_on, *exposed}),
            ir_version=model.ir_version,
            functions=list(model.functions.values()),
        )
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            file = Path(folder, "piece.onnx")
            write(piece, file, external_data=True)
            yield Piece(file, handed_on)


def _runs_of_blocks(graph: ir.Graph) -> Iterator[list[ir.Node]]:
    nodes: list[ir.Node] = []
    size = 0
    for node in graph:
        if size >= PIECE_BYTES and (node.domain, node.op_type) == (DOMAIN, rms_norm.op_type):
            yield nodes
            nodes, size = [], 0
        nodes.append(node)
        size += sum(
            _widened_bytes(v.const_value) for v in node.inputs if v and v.const_value is not None
        )
    yield nodes


def _widened_bytes(tensor: ir.TensorProtocol) -> int:
    """The portable bodies expand quantised weights, a byte of which may hold two."""
    return tensor.nbytes * (8 if tensor.dtype == ir.DataType.UINT8 else 1)


def _graph_of(nodes: Sequence[ir.Node], whole: ir.Graph, wanted: Collection[str]) -> ir.Graph:
    inside = set(nodes)
    needed = dict.fromkeys(
        value for node in nodes for value in node.inputs if value and value.producer() not in inside
    )
    return ir.GraphView(
        [value for value in needed if not value.is_initializer()],
        [v for node in nodes for v in node.outputs if v.is_graph_output() or v.name in wanted],
        nodes=nodes,
        initializers=[value for value in needed if value.is_initializer()],
        opset_imports=whole.opset_imports,
        name=whole.name,
    ).clone()


def _arrays(tensors: dict[str, Tensor]) -> dict[str, Array]:
    return {
        name: tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        if tensor.dtype == torch.bfloat16
        else tensor.numpy()
        for name, tensor in tensors.items()
    }
