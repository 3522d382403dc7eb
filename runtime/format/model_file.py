"""What an ONNX file declares, read without loading its weights and without the onnx package."""

import mmap
import os
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from ssmrt.runtime.errors import ModelError, printable
from ssmrt.runtime.format.metadata import MODEL_FILE, LanguageMetadata, read_metadata
from ssmrt.runtime.format.module_metadata import ModuleMetadata, read_module_metadata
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
_MODEL_GRAPH, _MODEL_OPSETS, _MODEL_METADATA = 7, 8, 14
_GRAPH_NODES, _GRAPH_WEIGHTS, _GRAPH_INPUTS, _GRAPH_OUTPUTS = 1, 5, 11, 12
_NODE_OP, _NODE_DOMAIN, _NODE_OVERLOAD = 4, 7, 8
_FUNCTION_NAME, _FUNCTION_DOMAIN, _FUNCTION_OVERLOAD = 1, 10, 13
_WEIGHT_TYPE, _WEIGHT_NAME, _WEIGHT_EXTERNAL = 2, 8, 13
_OPSET_DOMAIN, _OPSET_VERSION = 1, 2
_ENTRY_KEY, _ENTRY_VALUE = 1, 2
_VALUE_NAME, _VALUE_TYPE = 1, 2
_TYPE_TENSOR, _TENSOR_ELEMENT, _TENSOR_SHAPE, _SHAPE_DIMS = 1, 1, 2, 1
_DIM_SIZE, _DIM_NAME = 1, 2


@dataclass(frozen=True)
class ModelFile:
    """The outline of a model."""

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
    module: ModuleMetadata


def read_model_file(model: str | os.PathLike[str]) -> ModelFile:
    """Reads an ONNX file, or the one in an exported folder, and checks that it is whole."""
    path = _locate(Path(model).expanduser())
    with path.open("rb") as file:
        try:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _outline(path, _Message(data, [(0, len(data))]))
        except ValueError:
            raise ModelError(
                f"{path} is not an ONNX file, or is truncated; give what 'ssmrt export' wrote"
            ) from None


def without_overloads(file: ModelFile) -> bytes:
    """The file with each overload of our functions made a function of that name.

    An overload is written right after its domain, and in protobuf a field's last value wins. So
    it is enough to relabel the overload as a second name.
    """

    def tag(field: int) -> bytes:
        return bytes([field << 3 | 2])

    data = file.path.read_bytes()
    for domain, overload, name in (
        (_NODE_DOMAIN, _NODE_OVERLOAD, _NODE_OP),
        (_FUNCTION_DOMAIN, _FUNCTION_OVERLOAD, _FUNCTION_NAME),
    ):
        ours = tag(domain) + bytes([len(DOMAIN)]) + DOMAIN.encode()
        data = data.replace(ours + tag(overload), ours + tag(name))
    return data


def _locate(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise ModelError(f"{path} does not exist; give an ONNX file or an exported folder")
    if (path / MODEL_FILE).is_file():
        return path / MODEL_FILE
    if (path / "config.json").is_file():
        raise ModelError(f"{path} is a checkpoint; run 'ssmrt export {path} -o OUT' and use OUT")
    raise ModelError(f"{path} holds no {MODEL_FILE}; give an ONNX file or an exported folder")


def _outline(path: Path, model: "_Message") -> ModelFile:
    language = read_metadata(model.entries(_MODEL_METADATA))
    opsets = {o.text(_OPSET_DOMAIN): o.number(_OPSET_VERSION) for o in model.each(_MODEL_OPSETS)}
    if opsets.get(DOMAIN, 0) > DOMAIN_VERSION:
        raise ModelError(
            f"{path} uses version {opsets[DOMAIN]} of the {DOMAIN} ops and this ssmrt has "
            f"{DOMAIN_VERSION}; upgrade ssmrt"
        )
    if (graph := model.one(_MODEL_GRAPH)) is None:
        raise ValueError("no graph")
    weight_names, weight_types, side_files = set(), set(), defaultdict[str, int](int)
    for weight in graph.each(_GRAPH_WEIGHTS):
        weight_names.add(weight.text(_WEIGHT_NAME))
        weight_types.add(weight.number(_WEIGHT_TYPE))
        if "location" in (place := weight.entries(_WEIGHT_EXTERNAL)):
            end = sum(_byte_count(place.get(key, "0")) for key in ("offset", "length"))
            side_files[place["location"]] = max(side_files[place["location"]], end)
    for name, size in side_files.items():
        _check_side_file(path, name, size)
    inputs = tuple(s for s in map(_spec, graph.each(_GRAPH_INPUTS)) if s.name not in weight_names)
    return ModelFile(
        path=path,
        size=path.stat().st_size + sum(side_files.values()),
        inputs=inputs,
        outputs=tuple(map(_spec, graph.each(_GRAPH_OUTPUTS))),
        ops=Counter((n.text(_NODE_DOMAIN), n.text(_NODE_OP)) for n in graph.each(_GRAPH_NODES)),
        uses_our_ops=DOMAIN in opsets,
        has_bf16=ONNX_TYPES[BFLOAT16] in weight_types
        or any(spec.dtype == BFLOAT16 for spec in inputs),
        language=language,
        module=read_module_metadata(model.entries(_MODEL_METADATA), inputs),
    )


def _byte_count(text: str) -> int:
    if not 0 <= (count := int(text)) < 1 << 63:
        raise ValueError("malformed offset or length")
    return count


def _check_side_file(path: Path, name: str, size: int) -> None:
    shown = printable(name)
    if Path(name).anchor or ".." in Path(name).parts:
        raise ModelError(f"{path} names weights outside its folder, in {shown}; export it again")
    side = path.parent / name
    if not os.path.isfile(side):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        raise ModelError(
            f"{path.parent / shown} is missing; it holds the weights, so keep it with {path.name}"
        )
    if side.stat().st_size < size:
        raise ModelError(f"{path.parent / shown} is truncated; copy or export the model again")


def _spec(value: "_Message") -> TensorSpec:
    name, kind = value.text(_VALUE_NAME), value.one(_VALUE_TYPE)
    if kind is None or (tensor := kind.one(_TYPE_TENSOR)) is None:
        return TensorSpec(name, None, None)
    axes = tensor.one(_TENSOR_SHAPE)
    shape = None if axes is None else tuple(map(_dimension, axes.each(_SHAPE_DIMS)))
    return TensorSpec(name, _DTYPES.get(tensor.number(_TENSOR_ELEMENT)), shape)


def _dimension(dim: "_Message") -> Dimension:
    size = dim.number(_DIM_SIZE, default=-1)
    return size if 0 <= size < 1 << 63 else dim.text(_DIM_NAME) or None


class _Message:
    """One protobuf message. Nested messages and strings stay on disk until asked for."""

    def __init__(self, data: mmap.mmap, parts: Iterable[tuple[int, int]]) -> None:
        self._data = data
        self._numbers: dict[int, int] = {}
        self._edges: dict[int, array[int]] = defaultdict(lambda: array("q"))
        for start, end in parts:
            self._scan(start, end)

    def _scan(self, at: int, end: int) -> None:
        while at < end:
            key, at = self._varint(at)
            match key & 7:
                case 0:
                    self._numbers[key >> 3], at = self._varint(at)
                case 1:
                    at += 8
                case 2:
                    length, at = self._varint(at)
                    self._edges[key >> 3].extend((at, min(at + length, end)))
                    at += length
                case 5:
                    at += 4
                case _:
                    raise ValueError("unknown wire type")
            if key < 8 or at > end:
                raise ValueError("malformed field")

    def _varint(self, at: int) -> tuple[int, int]:
        value = 0
        for index, byte in enumerate(self._data[at : at + 10]):
            value |= (byte & 127) << 7 * index
            if byte < 128:
                return value, at + index + 1
        raise ValueError("malformed number")

    def number(self, field: int, default: int = 0) -> int:
        return self._numbers.get(field, default)

    def text(self, field: int) -> str:
        start, end = self._edges[field][-2:] or (0, 0)
        return self._data[start:end].decode(errors="replace")

    def one(self, field: int) -> "_Message | None":
        """A field that is not repeated. Protobuf merges the parts of one that comes twice."""
        return _Message(self._data, self._spans(field)) if self._edges[field] else None

    def each(self, field: int) -> Iterator["_Message"]:
        return (_Message(self._data, [span]) for span in self._spans(field))

    def _spans(self, field: int) -> Iterator[tuple[int, int]]:
        return zip(self._edges[field][::2], self._edges[field][1::2], strict=True)

    def entries(self, field: int) -> dict[str, str]:
        return {entry.text(_ENTRY_KEY): entry.text(_ENTRY_VALUE) for entry in self.each(field)}
