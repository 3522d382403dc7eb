"""Writing a model to disk without holding a second copy of its weights."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

from ssmrt.export.errors import UnusableGraphError, first_line
from ssmrt.export.io.staging import data_path
from ssmrt.runtime.format import checksums

Progress = Callable[[int, int], None]
"""Called with the bytes of weights written so far, and their total."""

# Protobuf stops at 2 GiB, but embedded weights are copied several times on the way in and out.
_EMBEDDED_LIMIT = 256 << 20
# Shape inference reads axes, pads and the like, and cannot read them from a side file.
_SMALL_TENSOR = 1024
_PAGE = 4096
_PIECE = 64 << 20


def save(
    model: ir.Model,
    path: Path,
    *,
    external_data: bool | None = None,
    progress: Progress | None = None,
) -> int:
    """`write`, and then ONNX's full check on the file."""
    size = write(model, path, external_data=external_data, progress=progress)
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise UnusableGraphError(
            f"the exported graph is not valid ONNX: {first_line(error)}",
            "that is the translation's fault and not the model's, so please report it",
        ) from error
    return size


def write(
    model: ir.Model,
    path: Path,
    *,
    external_data: bool | None = None,
    progress: Progress | None = None,
) -> int:
    """Write `model` with a checksum of each weight, and return the bytes written.

    Weights go to the side file `<name>.data` if `external_data` is true, if it is None and they
    are large, or if they do not fit in a protobuf. `model` is left as it was.
    """
    weights = {
        value: tensor
        for graph in model.graphs()
        for value in graph.initializers.values()
        if (tensor := value.const_value) is not None and tensor.nbytes >= _SMALL_TENSOR
    }
    total = sum(tensor.nbytes for tensor in weights.values())
    limit = _EMBEDDED_LIMIT if external_data is None else onnx.checker.MAXIMUM_PROTOBUF * 0.95
    side_file = bool(weights) and (bool(external_data) or total > limit)
    try:
        moved = _move_out(weights, data_path(path), total, progress) if side_file else {}
        proto = ir.to_proto(model)
        _add_checksums(proto, moved)
        path.write_bytes(proto.SerializeToString())
    finally:
        for value, tensor in weights.items():
            value.const_value = tensor
    if progress is not None and not side_file:
        progress(total, total)
    return path.stat().st_size + (data_path(path).stat().st_size if side_file else 0)


def _move_out(
    weights: dict[ir.Value, ir.TensorProtocol], path: Path, total: int, progress: Progress | None
) -> dict[int, str]:
    """Returns the checksum of the weight at each offset."""
    written, moved = 0, {}
    with path.open("wb") as file:
        for value, tensor in weights.items():
            offset = _align(file, _PAGE if tensor.nbytes >= 16 * _PAGE else 64)
            data = _raw_bytes(tensor)
            moved[offset] = checksums.checksum(data)
            for start in range(0, len(data), _PIECE):
                written += file.write(data[start : start + _PIECE])
                if progress is not None:
                    progress(written, total)
            value.const_value = ir.ExternalTensor(
                path.name,
                offset,
                tensor.nbytes,
                tensor.dtype,
                shape=ir.Shape(tensor.shape.numpy()),
                name=value.name or "",
                base_dir=path.parent,
            )
    return moved


def _add_checksums(model: onnx.ModelProto, moved: Mapping[int, str]) -> None:
    if not any(entry.key == checksums.MODEL_KEY for entry in model.metadata_props):
        for key, value in checksums.write_checksums().items():
            model.metadata_props.add(key=key, value=value)
    for tensor in _tensors(model.graph):
        entries = {entry.key: entry.value for entry in tensor.metadata_props}
        entries.pop(checksums.TENSOR_KEY, None)  # of the file that the tensor was loaded from
        place = {entry.key: entry.value for entry in tensor.external_data}
        if tensor.HasField("raw_data"):
            entries[checksums.TENSOR_KEY] = checksums.checksum(tensor.raw_data)
        elif place and (offset := int(place.get("offset", 0))) in moved:
            entries[checksums.TENSOR_KEY] = moved[offset]
        del tensor.metadata_props[:]
        for key, value in entries.items():
            tensor.metadata_props.add(key=key, value=value)


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("g"):
            yield from _tensors(attribute.g)


def _align(file: BinaryIO, alignment: int) -> int:
    file.write(bytes(-file.tell() % alignment))
    return file.tell()


def _raw_bytes(tensor: ir.TensorProtocol) -> memoryview:
    if tensor.dtype.bitwidth < 8:
        return memoryview(tensor.tobytes())
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data
