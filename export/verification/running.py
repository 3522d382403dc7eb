"""The file's side of the check."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from ssmrt.export.errors import UnusableGraphError, first_line
from ssmrt.export.io.saving import save
from ssmrt.export.module.call import Call
from ssmrt.export.module.eager import to_array
from ssmrt.export.passes.widening import widen
from ssmrt.export.tracing.source_lines import at, node_line
from ssmrt.export.verification.shared_noise import samples, share_noise
from ssmrt.runtime.errors import ModelError
from ssmrt.runtime.format.model_file import read_model_file
from ssmrt.runtime.ort.loaded_model import LoadedModel
from ssmrt.runtime.session import Session, session_over
from ssmrt.runtime.types.tensors import Array

DEVICES = ("portable", "cpu")
"""The file's two speeds: in stock onnxruntime, and compiled by our provider."""


def has_bf16(model: ir.Model) -> bool:
    values = (value for node in model.graph.all_nodes() for value in (*node.inputs, *node.outputs))
    return any(value is not None and value.dtype == ir.DataType.BFLOAT16 for value in values)


@contextmanager
def runnable(model: ir.Model, path: Path) -> Iterator[Path]:
    """`path`, which holds `model`, or a copy of it that a CPU can run and that can be compared:
    in fp32 for bf16, and with PyTorch's noise for its own."""
    if not has_bf16(model) and not samples(model):
        yield path
        return
    copy = ir.load(path)
    share_noise(copy)
    if has_bf16(model):
        widen(copy)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        save(copy, Path(folder) / path.name, external_data=True)
        yield Path(folder) / path.name


def open_session(model: ir.Model, path: Path, device: str) -> Session:
    return session_over(load(model, path, device))


def load(model: ir.Model, path: Path, device: str) -> LoadedModel:
    try:
        return LoadedModel(read_model_file(path), device, None)
    except ModelError as error:
        text = str(error)
        nodes = (
            node for node in model.graph if f"'{node.name}'" in text or f"({node.name})" in text
        )
        node = next(nodes, None)
        what = f"{node.op_type}{at(node_line(node))}" if node else "the exported graph"
        reason = first_line(error).rpartition(f"{path.name}: ")[2]  # the path is a temporary one
        raise UnusableGraphError(
            f"onnxruntime cannot load {what}: {reason}",
            "use another op or type there, or pass verify=False if the file is for another runtime",
        ) from error


def feeds_for(session: Session, call: Call) -> dict[str, Array]:
    pairs = zip(session.inputs, call.tensors, strict=False)
    return {spec.name: to_array(tensor) for spec, tensor in pairs}


def run_file(session: Session, call: Call) -> Sequence[Array]:
    """The outputs that the model itself has, without the state that streaming adds."""
    added = len(session.inputs) - len(call.tensors)
    own = [spec.name for spec in session.outputs[: len(session.outputs) - added]]
    return list(session.run(feeds_for(session, call), own).values())
