"""What an ONNX file declares, read without its side files and without the onnx package."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from ssmrt.runtime.errors import ModelError, printable
from ssmrt.runtime.format.checksums import Checksums, read_checksums
from ssmrt.runtime.format.locating import (
    FoundFile,
    find_beside,
    find_model,
    find_side_file,
    follow_links,
)
from ssmrt.runtime.format.metadata import TOKENIZER_FILE, LanguageMetadata, read_metadata
from ssmrt.runtime.format.module_metadata import ModuleMetadata, read_module_metadata
from ssmrt.runtime.format.prediction_head import HeadMetadata, read_head_metadata
from ssmrt.runtime.format.protobuf import MAX_MESSAGE_BYTES, Message, bytes_field
from ssmrt.runtime.format.stored_tensors import StoredTensor, stored_tensors
from ssmrt.runtime.format.task import Task, read_task
from ssmrt.runtime.types.tensors import Dimension, TensorSpec

DOMAIN = "ai.ssmrt"
DOMAIN_VERSION = 1
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

_DTYPES: dict[int, np.dtype[Any]] = {
    1: np.dtype(np.float32),
    2: np.dtype(np.uint8),
    3: np.dtype(np.int8),
    4: np.dtype(np.uint16),
    5: np.dtype(np.int16),
    6: np.dtype(np.int32),
    7: np.dtype(np.int64),
    8: np.dtype(object),
    9: np.dtype(np.bool_),
    10: np.dtype(np.float16),
    11: np.dtype(np.float64),
    12: np.dtype(np.uint32),
    13: np.dtype(np.uint64),
    16: BFLOAT16,
}
ONNX_TYPES = {dtype: code for code, dtype in _DTYPES.items()}

# Field numbers from onnx.proto.
_MODEL_GRAPH, _MODEL_OPSETS, MODEL_METADATA = 7, 8, 14
_GRAPH_NODES, _GRAPH_WEIGHTS, _GRAPH_INPUTS, _GRAPH_OUTPUTS = 1, 5, 11, 12
_NODE_OP, _NODE_DOMAIN, _NODE_OVERLOAD = 4, 7, 8
_FUNCTION_NAME, _FUNCTION_DOMAIN, _FUNCTION_OVERLOAD = 1, 10, 13
_WEIGHT_TYPE, _WEIGHT_NAME = 2, 8
_OPSET_DOMAIN, _OPSET_VERSION = 1, 2
_VALUE_NAME, _VALUE_TYPE = 1, 2
_TYPE_TENSOR, _TENSOR_ELEMENT, _TENSOR_SHAPE, _SHAPE_DIMS = 1, 1, 2, 1
_DIM_SIZE, _DIM_NAME = 1, 2


@dataclass(frozen=True)
class ModelFile:
    """The outline of a model. `contents.read_contents` reads its weights."""

    path: Path
    size: int
    """Bytes on disk, with the weights in side files."""
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    ops: Mapping[tuple[str, str], int]
    """The main graph's nodes, counted by domain and op."""
    uses_our_ops: bool
    has_bf16: bool
    language: LanguageMetadata | None
    head: HeadMetadata | None
    module: ModuleMetadata
    task: Task | None
    checksums: Checksums | None
    graph_file: FoundFile
    side_files: Mapping[str, FoundFile]
    tokenizer_file: FoundFile | None
    tensors: tuple[StoredTensor, ...]
    """Those that are in a side file or have a checksum."""


def read_model_file(model: str | os.PathLike[str]) -> ModelFile:
    """Reads an ONNX file, or the one in an exported folder, and checks that it is whole."""
    path = find_model(Path(model).expanduser())
    chain = follow_links(path)
    found = FoundFile.at(chain[0])
    try:
        if found.size > MAX_MESSAGE_BYTES:
            raise ValueError("too large")
        return _outline(path, chain, found)
    except ValueError:
        raise ModelError(
            f"{path} is not an ONNX file, or is truncated; give what 'ssmrt export' wrote"
        ) from None


def without_overloads(graph: bytes) -> bytes:
    """The model with each overload of our functions made a function of that name.

    An overload is written right after its domain, and in protobuf a field's last value wins. So
    it is enough to relabel the overload as a second name.
    """

    def tag(field: int) -> bytes:
        return bytes([field << 3 | 2])

    for domain, overload, name in (
        (_NODE_DOMAIN, _NODE_OVERLOAD, _NODE_OP),
        (_FUNCTION_DOMAIN, _FUNCTION_OVERLOAD, _FUNCTION_NAME),
    ):
        ours = bytes_field(domain, DOMAIN.encode())
        graph = graph.replace(ours + tag(overload), ours + tag(name))
    return graph


def _outline(path: Path, chain: list[Path], found: FoundFile) -> ModelFile:
    data = found.path.read_bytes()
    model = Message(data)
    metadata = model.entries(MODEL_METADATA)
    language, checksums = read_metadata(metadata), read_checksums(metadata)
    opsets = {o.text(_OPSET_DOMAIN): o.number(_OPSET_VERSION) for o in model.each(_MODEL_OPSETS)}
    if opsets.get(DOMAIN, 0) > DOMAIN_VERSION:
        raise ModelError(
            f"{path} uses version {opsets[DOMAIN]} of the {DOMAIN} ops and this ssmrt has "
            f"{DOMAIN_VERSION}; upgrade ssmrt"
        )
    if (graph := model.one(_MODEL_GRAPH)) is None:
        raise ValueError("no graph")
    weight_names, weight_types = set(), set()
    for weight in graph.each(_GRAPH_WEIGHTS):
        weight_names.add(weight.text(_WEIGHT_NAME))
        weight_types.add(weight.number(_WEIGHT_TYPE))
    inputs = tuple(s for s in map(_spec, graph.each(_GRAPH_INPUTS)) if s.name not in weight_names)
    outputs = tuple(map(_spec, graph.each(_GRAPH_OUTPUTS)))
    tensors = tuple(stored_tensors(data))
    side_files = _side_files(chain, tensors, has_checksums=checksums is not None)
    has_tokenizer = language is not None and language.tokenizer == "file"
    return ModelFile(
        path=path,
        size=found.size + sum(side.size for side in side_files.values()),
        inputs=inputs,
        outputs=outputs,
        ops=Counter((n.text(_NODE_DOMAIN), n.text(_NODE_OP)) for n in graph.each(_GRAPH_NODES)),
        uses_our_ops=DOMAIN in opsets,
        has_bf16=ONNX_TYPES[BFLOAT16] in weight_types
        or any(spec.dtype == BFLOAT16 for spec in inputs),
        language=language,
        head=read_head_metadata(metadata),
        module=read_module_metadata(metadata, inputs),
        task=read_task(metadata, inputs, outputs),
        checksums=checksums,
        graph_file=found,
        side_files=side_files,
        tokenizer_file=find_beside(chain, TOKENIZER_FILE) if has_tokenizer else None,
        tensors=tensors,
    )


def _side_files(
    chain: list[Path], tensors: Sequence[StoredTensor], *, has_checksums: bool
) -> dict[str, FoundFile]:
    held: dict[str, list[StoredTensor]] = defaultdict(list)
    for tensor in tensors:
        if tensor.side_file is not None:
            held[tensor.side_file].append(tensor)
    side_files = {}
    for name, group in held.items():
        is_verified = has_checksums and all(tensor.checksum for tensor in group)
        found = side_files[name] = find_side_file(chain, name, is_verified=is_verified)
        if found.size < max(tensor.end or tensor.start for tensor in group):
            shown = printable(str(found.path), 1000)
            raise ModelError(f"{shown} is truncated; copy or export the model again")
    return side_files


def _spec(value: Message) -> TensorSpec:
    name, kind = value.text(_VALUE_NAME), value.one(_VALUE_TYPE)
    if kind is None or (tensor := kind.one(_TYPE_TENSOR)) is None:
        return TensorSpec(name, None, None)
    axes = tensor.one(_TENSOR_SHAPE)
    shape = None if axes is None else tuple(map(_dimension, axes.each(_SHAPE_DIMS)))
    return TensorSpec(name, _DTYPES.get(tensor.number(_TENSOR_ELEMENT)), shape)


def _dimension(dim: Message) -> Dimension:
    size = dim.number(_DIM_SIZE, default=-1)
    return size if 0 <= size < 1 << 63 else dim.text(_DIM_NAME) or None
