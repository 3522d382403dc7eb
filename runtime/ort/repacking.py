"""Repacking quantised weights for the portable bodies, before onnxruntime would fold them.

A body turns its tiles into the operands of `MatMulNBits` with standard ops. onnxruntime folds
those, but keeps every intermediate result of every layer until it has finished. So the operands are
computed here, a matrix at a time, and passed to a copy of the function that lacks those ops.
examples/browser/repacking.js does the same.
"""

import contextlib
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnxruntime as ort

from ssmrt.runtime.errors import DeviceError, ModelError
from ssmrt.runtime.format.contents import Contents
from ssmrt.runtime.format.model_file import DOMAIN, ONNX_TYPES, ModelFile
from ssmrt.runtime.format.protobuf import Message, bytes_field, number_field
from ssmrt.runtime.format.stored_tensors import StoredTensor, stored_tensors
from ssmrt.runtime.types.tensors import Array

_MARK = b".repacked_v1."
_OPERAND = re.compile(rb"(\w+)\.repacked_v1\.(integers|scales)\.(\d+)\.(\d+)")
_TILE, _SCALE_BYTES = 32, 64
_ALIGNMENT = 64

# Field numbers from onnx.proto.
_MODEL_GRAPH, _MODEL_FUNCTIONS, _GRAPH_NODES, _GRAPH_WEIGHTS = 7, 25, 1, 5
_NODE_INPUTS, _NODE_OUTPUTS, _NODE_OP, _NODE_DOMAIN, _NODE_OVERLOAD = 1, 2, 4, 7, 8
_FUNCTION_NAME, _FUNCTION_INPUTS, _FUNCTION_NODES, _FUNCTION_OVERLOAD = 1, 4, 7, 13
_TENSOR_DIMS, _TENSOR_TYPE, _TENSOR_NAME, _TENSOR_PLACE, _TENSOR_LOCATION = 1, 2, 8, 13, 14
_EXTERNAL = 1


@contextlib.contextmanager
def repacked(
    file: ModelFile, contents: Contents, options: ort.SessionOptions
) -> Iterator[Contents]:
    """The model to open in this block. If it has anything to repack, `contents` is used up.

    All its weights then move to temporary files. onnxruntime maps those and unmaps each matrix as
    it packs it for its kernel, whereas weights in memory would stay until the session exists.
    Export's own check, whose files are mapped, runs the bodies whole.
    """
    if contents.is_mapped or _MARK not in contents.graph:
        yield contents
        return
    with contextlib.ExitStack() as stack:
        try:
            temporary = tempfile.TemporaryDirectory(prefix="ssmrt-", ignore_cleanup_errors=True)
            folder = stack.enter_context(temporary)
            graph = _rewritten(contents, Path(folder))
        except OSError as error:
            raise DeviceError(
                f"device 'portable' cannot write the repacked weights of {file.path} to a "
                f"temporary folder ({error.strerror}); set TMPDIR to one with room for the model"
            ) from None
        except (ValueError, LookupError):
            raise ModelError(f"{file.path} has damaged quantised nodes; export it again") from None
        for data in contents.side_files.values():
            data.release()
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", folder
        )
        yield replace(contents, graph=graph, side_files={})


@dataclass(frozen=True)
class _Operand:
    """A value that a body computes from its input `parameter`."""

    name: bytes
    parameter: int
    kind: str
    bands: slice


@dataclass(frozen=True)
class _Function:
    """A body that takes its `operands` after its own parameters."""

    name: bytes
    parameters: int
    operands: list[_Operand]
    encoded: bytes


def _hoisted(function: Message) -> _Function | None:
    parameters = function.values(_FUNCTION_INPUTS)
    nodes = list(function.each(_FUNCTION_NODES))
    names = (name for node in nodes for name in node.values(_NODE_OUTPUTS))
    operands = [
        _Operand(m[0], parameters.index(m[1]), m[2].decode(), slice(int(m[3]), int(m[4])))
        for m in filter(None, map(_OPERAND.fullmatch, names))
    ]
    if not operands:
        return None
    name = function.text(_FUNCTION_OVERLOAD).encode() + b"_repacked"
    fields = [function.without(_FUNCTION_NAME, _FUNCTION_NODES, _FUNCTION_OVERLOAD)]
    fields += [bytes_field(_FUNCTION_NAME, name)]
    fields += [bytes_field(_FUNCTION_INPUTS, operand.name) for operand in operands]
    dropped = {parameters[operand.parameter] for operand in operands}
    for node in nodes:
        if dropped.isdisjoint(node.values(_NODE_INPUTS)):
            fields.append(bytes_field(_FUNCTION_NODES, node.without()))
        else:
            dropped.update(output for output in node.values(_NODE_OUTPUTS) if _MARK not in output)
    return _Function(name, len(parameters), operands, b"".join(fields))


def _rewritten(contents: Contents, folder: Path) -> bytes:
    model = Message(contents.graph)
    graph = model.one(_MODEL_GRAPH)
    assert graph is not None
    functions = {
        function.text(_FUNCTION_OVERLOAD): hoisted
        for function in model.each(_MODEL_FUNCTIONS)
        if (hoisted := _hoisted(function))
    }
    weights = _Weights(contents, folder)
    nodes = b"".join(
        bytes_field(_GRAPH_NODES, _call(node, functions, weights))
        for node in graph.each(_GRAPH_NODES)
    )
    initializers = weights.initializers(graph, nodes)
    fields = [graph.without(_GRAPH_NODES, _GRAPH_WEIGHTS), nodes]
    fields += [bytes_field(_GRAPH_WEIGHTS, tensor) for tensor in initializers]
    added = [bytes_field(_MODEL_FUNCTIONS, function.encoded) for function in functions.values()]
    return b"".join(
        [model.without(_MODEL_GRAPH), bytes_field(_MODEL_GRAPH, b"".join(fields)), *added]
    )


def _call(node: Message, functions: Mapping[str, _Function], weights: "_Weights") -> bytes:
    """The node as a call of its hoisted function, if it has one."""
    function = functions.get(node.text(_NODE_OVERLOAD))
    if function is None or node.text(_NODE_DOMAIN) != DOMAIN:
        return node.without()
    given = node.values(_NODE_INPUTS)
    tiles = {operand.parameter: given[operand.parameter].decode() for operand in function.operands}
    if not all(name in weights.stored for name in tiles.values()):
        return node.without()
    inputs = [b"" if index in tiles else name for index, name in enumerate(given)]
    inputs += [b""] * (function.parameters - len(inputs))
    inputs += [weights.add(tiles[operand.parameter], operand) for operand in function.operands]
    fields = [bytes_field(_NODE_INPUTS, name) for name in inputs]
    fields += [node.without(_NODE_INPUTS, _NODE_OP, _NODE_OVERLOAD)]
    return b"".join([*fields, bytes_field(_NODE_OP, function.name)])


class _Weights:
    """The main graph's initializers, as they move into `folder`."""

    def __init__(self, contents: Contents, folder: Path) -> None:
        self._contents, self._folder = contents, folder
        self.stored = {t.name: t for t in stored_tensors(contents.graph) if not t.is_nested}
        self._added: dict[bytes, bytes] = {}
        self._repacked: set[str] = set()

    def add(self, source: str, operand: _Operand) -> bytes:
        """Adds the operand that comes from the tiles named `source`, and returns its name."""
        name = source.encode() + operand.name[operand.name.index(_MARK) :]
        if name not in self._added:
            stored = self.stored[source]
            shape = Message(self._contents.graph, [stored.message]).numbers(_TENSOR_DIMS)
            tiles = np.frombuffer(self._bytes(stored), np.uint8).reshape(-1, *shape[-2:])
            array = _CONVERSIONS[operand.kind](tiles[operand.bands])
            fields = [number_field(_TENSOR_DIMS, size) for size in array.shape]
            fields += [number_field(_TENSOR_TYPE, ONNX_TYPES[array.dtype])]
            fields += [bytes_field(_TENSOR_NAME, name), number_field(_TENSOR_LOCATION, _EXTERNAL)]
            self._added[name] = b"".join([*fields, self._write(operand.kind, array.data)])
            self._repacked.add(source)
        return name

    def initializers(self, graph: Message, nodes: bytes) -> Iterator[bytes]:
        """Without the tiles that none of the encoded `nodes` reads any longer."""
        yield from self._added.values()
        for tensor in graph.each(_GRAPH_WEIGHTS):
            name = tensor.text(_TENSOR_NAME)
            if name in self._repacked and bytes_field(_NODE_INPUTS, name.encode()) not in nodes:
                continue
            if (stored := self.stored.get(name)) is None or stored.side_file is None:
                yield tensor.without()
            else:
                yield tensor.without(_TENSOR_PLACE) + self._write("others", self._bytes(stored))

    def _bytes(self, tensor: StoredTensor) -> memoryview:
        side_file, contents = tensor.side_file, self._contents
        whole = memoryview(contents.graph) if side_file is None else contents.side_files[side_file]
        return whole[tensor.start : tensor.end]

    def _write(self, file_name: str, data: memoryview) -> bytes:
        """Returns the fields that tell a tensor where its bytes are."""
        with (self._folder / file_name).open("ab") as stream:
            stream.write(bytes(-stream.tell() % _ALIGNMENT))
            place = {"location": file_name, "offset": stream.tell(), "length": stream.write(data)}
        entries = (
            bytes_field(1, key.encode()) + bytes_field(2, str(value).encode())
            for key, value in place.items()
        )
        return b"".join(bytes_field(_TENSOR_PLACE, entry) for entry in entries)


def _integers(tiles: Array) -> Array:
    """tiles: (bands, blocks, bytes). Returns (32 * bands, blocks, 4 * bits)."""
    bands, blocks, size = tiles.shape
    bits = (size - _SCALE_BYTES) * 8 // _TILE**2
    words = tiles[..., _SCALE_BYTES:].view(np.uint32).reshape(bands, blocks, bits, _TILE)
    rows = words.transpose(0, 3, 1, 2).copy().view(np.uint8).reshape(-1, blocks, 4 * bits)
    return rows ^ 128 if bits == 8 else rows


def _scales(tiles: Array) -> Array:
    """Returns (32 * bands, blocks)."""
    halves = tiles[..., :_SCALE_BYTES].view("<f2")
    return halves.swapaxes(1, 2).astype(np.float32, order="C").reshape(-1, tiles.shape[1])


_CONVERSIONS = {"integers": _integers, "scales": _scales}
