"""A graph upcast to fp32 and cut at blocks, so that a CPU can run it in little memory."""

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

# The weights of one subgraph: little beside a large model, and enough that a small one stays whole.
SUBGRAPH_BYTES = 256 << 20


@dataclass(frozen=True)
class Subgraph:
    """Its inputs are inputs of the graph or outputs of earlier subgraphs, by the same names."""

    path: Path
    live_out: frozenset[str] = frozenset()
    """The values that later subgraphs read."""


class SampleRun:
    """Runs a sample through one subgraph after another on one device."""

    def __init__(self, sample: Sample, device: str, *, fp32: bool = True) -> None:
        self._device = device
        self._pools = sample.pools(fp32=fp32)
        self._steps = [_arrays(feeds) for feeds in sample.steps]

    def through(self, subgraph: Subgraph) -> Iterator[dict[str, Array]]:
        """Each step's outputs. One node reads and writes a pool, so it stays in its subgraph."""
        with Session(subgraph.path, device=self._device) as session:
            names = {spec.name for spec in session.inputs}
            pools = _arrays({name: self._pools[name] for name in names & self._pools.keys()})
            for index, known in enumerate(self._steps):
                results = session.run({name: known[name] for name in names & known.keys()} | pools)
                pools = {state.past: results.pop(state.present) for state in session.states}
                known = known | results
                self._steps[index] = {
                    name: known[name] for name in subgraph.live_out & known.keys()
                }
                yield results


def run_subgraphs(
    subgraphs: Iterable[Subgraph], sample: Sample, devices: Sequence[str], *, fp32: bool = True
) -> dict[str, Array]:
    """Each device's logits for every step, joined."""
    sample_runs = {device: SampleRun(sample, device, fp32=fp32) for device in devices}
    logits: dict[str, list[Array]] = {device: [] for device in devices}
    for subgraph in subgraphs:
        for device, sample_run in sample_runs.items():
            logits[device] += [
                step["logits"] for step in sample_run.through(subgraph) if "logits" in step
            ]
    return {device: np.concatenate(parts) for device, parts in logits.items()}


def fp32_subgraphs(path: Path, exposed: Collection[str] = ()) -> Iterator[Subgraph]:
    """Each file lasts until the next is asked for. Values in `exposed` become outputs."""
    model = ir.load(path)
    widen(model)
    runs = list(_cut_at_blocks(model.graph))
    for index, nodes in enumerate(runs):
        later = (value for run in runs[index + 1 :] for node in run for value in node.inputs)
        live_out = frozenset(value.name for value in later if value and value.name)
        subgraph = ir.Model(
            _graph_of(nodes, model.graph, {*live_out, *exposed}),
            ir_version=model.ir_version,
            functions=list(model.functions.values()),
        )
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            file = Path(folder, "subgraph.onnx")
            write(subgraph, file, external_data=True)
            yield Subgraph(file, live_out)


def _cut_at_blocks(graph: ir.Graph) -> Iterator[list[ir.Node]]:
    nodes: list[ir.Node] = []
    size = 0
    for node in graph:
        if size >= SUBGRAPH_BYTES and (node.domain, node.op_type) == (DOMAIN, rms_norm.op_type):
            yield nodes
            nodes, size = [], 0
        nodes.append(node)
        size += sum(
            _bytes_in_memory(v.const_value) for v in node.inputs if v and v.const_value is not None
        )
    yield nodes


def _bytes_in_memory(tensor: ir.TensorProtocol) -> int:
    """onnxruntime holds several copies of quantised weights while it folds their repacking."""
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
