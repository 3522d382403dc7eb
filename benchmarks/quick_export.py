"""Exports of large random checkpoints in seconds, for timing.

python -m benchmarks.quick_export FOLDER NAME...

The graph is `export_checkpoint`'s, but it is traced once and kept as FOLDER/NAME.onnx without its
weights. Nothing is verified, and quantised weights are rounded to the nearest, since speed does not
depend on how they were rounded. This command only traces, which needs no GPU.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnx_ir.tensor_adapters import TorchTensor

from benchmarks.family_shapes import FAMILIES, random_model
from benchmarks.shapes import write_checkpoint
from ssmrt.custom_ops.core.quant_layout import TILE, pack
from ssmrt.export.checkpoint.description import describe
from ssmrt.export.checkpoint.generation import read_generation_settings
from ssmrt.export.checkpoint.graph import packed_graph
from ssmrt.export.checkpoint.narrowing import narrow_weights
from ssmrt.export.io.saving import write
from ssmrt.export.passes.widening import widen
from ssmrt.export.quantization import find_matrices, rewrite
from ssmrt.models import load
from ssmrt.models.checkpoint.weights import Storage
from ssmrt.runtime.format.metadata import read_metadata, write_metadata

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IN_FP32 = ("default", "fp32")
LARGEST_READ = 1 << 18  # elements: tracing folds no larger weight into a constant


def weights_of(model, graph):
    """The graph keeps only one of several equal weights, such as the norms' ones."""
    named = {f"model.{name}": weight.detach() for name, weight in model.named_parameters()}
    return {name: weight for name, weight in named.items() if name in graph.graph.initializers}


def trace(model, path):
    graph = packed_graph(model)
    for name in weights_of(model, graph):
        value = graph.graph.initializers[name]
        value.const_value = ir.ExternalTensor(
            "absent", 0, 0, value.dtype, shape=value.shape, name=name
        )
    for weight in model.parameters():  # hashing all of them for the fingerprint would be slow
        weight.data = weight.data.flatten()[:1]
    metadata = describe(model, "bf16", read_generation_settings(None, [], model), None)
    graph.metadata_props.update(write_metadata(metadata))
    path.write_bytes(ir.to_proto(graph).SerializeToString())


def nearest(matrix, bits):
    matrix = F.pad(matrix.to(DEVICE).float(), (0, 0, 0, -len(matrix) % TILE))
    blocks = matrix.unflatten(1, (-1, TILE))
    scales = (blocks.abs().amax(-1) / (2 ** (bits - 1) - 1)).half().float()
    integers = (blocks / scales[..., None]).nan_to_num().round()
    return pack(integers.flatten(1), scales, bits).cpu()


def trace_family(name, path):
    trace(random_model(name, largest=LARGEST_READ), path)


def to_fp32(graph, *, keeps_weights):
    """The default export of a bf16 checkpoint, or else that of an fp32 one."""
    stored = {value: value.const_value for value in graph.graph.initializers.values()}
    widen(graph)
    metadata = replace(read_metadata(graph.metadata_props), dtype="fp32")
    graph.metadata_props.update(write_metadata(metadata))
    if keeps_weights:
        narrow_weights(graph, Storage(frozenset({torch.bfloat16})))
        return
    for value, tensor in stored.items():
        if tensor.dtype == ir.DataType.BFLOAT16:  # tensor cores would run faster on its zero bits
            wide = torch.from_numpy(value.const_value.numpy())
            value.const_value = TorchTensor(wide * (1 + 2**-12 / 3), name=value.name)


def write_export(traced, model, quantize, export):
    graph = ir.load(traced)
    weights = weights_of(model, graph)
    for key, weight in weights.items():
        graph.graph.initializers[key].const_value = TorchTensor(weight, name=key)
    if quantize in IN_FP32:
        to_fp32(graph, keeps_weights=quantize == "default")
    elif quantize:
        matrices, bits = find_matrices(graph), int(quantize.removeprefix("int"))
        tiles = {m.name: nearest(weights[m.name][: m.rows], bits) for m in matrices}
        rewrite(graph, tiles, matrices)
    export.mkdir(parents=True, exist_ok=True)
    write(graph, export / "model.onnx", external_data=True)


def prepare(folder, model):
    """The checkpoint and the bf16 export of NAME, NAME:int8 or NAME:int4.

    NAME:default and NAME:fp32 have fp32 activations, on bf16 and fp32 weights.

    One of `FAMILIES` has no checkpoint.
    """
    name, _, quantize = model.partition(":")
    traced, export = folder / f"{name}.onnx", folder / name / f"bf16{quantize}"
    if quantize in IN_FP32:
        export = export.with_name(quantize)
    if name in FAMILIES:
        folder.mkdir(parents=True, exist_ok=True)
        if not traced.exists():
            trace_family(name, traced)
        if not (export / "model.onnx").exists():
            with torch.device(DEVICE):
                drawn = random_model(name)
            write_export(traced, drawn, quantize, export)
        return None, export
    checkpoint = folder / name / "checkpoint"
    if not checkpoint.exists():
        with torch.device(DEVICE):
            write_checkpoint(name, checkpoint, torch.bfloat16)
    if not traced.exists():
        trace(load(checkpoint, dtype=torch.bfloat16), traced)
    if not (export / "model.onnx").exists():
        write_export(traced, load(checkpoint, dtype=torch.bfloat16), quantize, export)
    return checkpoint, export


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for shape in options.names:
        if shape in FAMILIES:
            trace_family(shape, options.folder / f"{shape}.onnx")
            continue
        with tempfile.TemporaryDirectory() as scratch:
            write_checkpoint(shape, Path(scratch), torch.bfloat16)
            trace(load(scratch, dtype=torch.bfloat16), options.folder / f"{shape}.onnx")
