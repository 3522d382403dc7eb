"""Reading a model's files into memory and verifying them, so that nothing needs them afterwards.

onnxruntime would map the files. Overwriting one would then change the weights of a running model,
and truncating it would kill the process.
"""

import contextlib
import hashlib
import mmap
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ssmrt.runtime.errors import ModelError, printable
from ssmrt.runtime.format.checksums import MODEL_KEY, checksum
from ssmrt.runtime.format.locating import FoundFile
from ssmrt.runtime.format.metadata import TOKENIZER_FILE
from ssmrt.runtime.format.model_file import ModelFile
from ssmrt.runtime.format.protobuf import MAX_MESSAGE_BYTES, append_fields
from ssmrt.runtime.format.stored_tensors import StoredTensor, inline_fields
from ssmrt.runtime.host import available_memory, default_threads

# Shape inference reads axes, pads and the like, and finds them only in the graph itself.
_SMALL_TENSOR = 1024
_private_folders: list[Path] = []


@dataclass(frozen=True)
class Contents:
    graph: bytes
    """The ONNX message. Only initializers of its main graph still refer to side files."""
    side_files: Mapping[str, memoryview]
    """By the names that the graph gives them."""
    is_mapped: bool
    """Whether `side_files` map the files of a `private_folder`, and so take no memory."""
    digest: str
    """Identifies the graph and its weights: equal for two copies of one model."""


@contextlib.contextmanager
def private_folder(folder: Path) -> Iterator[None]:
    """Promises that nobody changes a model under `folder` while it is open, so it is mapped.

    That lets export check a file without the memory for another copy of its weights.
    """
    _private_folders.append(real := folder.resolve())
    try:
        yield
    finally:
        _private_folders.remove(real)


def read_contents(file: ModelFile) -> Contents:
    """Raises `ModelError` if a weight is damaged, or a file is no longer the one outlined."""
    with _unchanged(file):
        graph = file.graph_file.path.read_bytes()
        _require_memory(file)
        side_files = {name: _memory_for(found) for name, found in file.side_files.items()}

        def read(tensor: StoredTensor) -> str:
            if tensor.side_file is None:
                return checksum(memoryview(graph)[tensor.start : tensor.end])
            data = side_files[tensor.side_file][tensor.start : tensor.end]
            if not _is_private(found := file.side_files[tensor.side_file]):
                with found.path.open("rb") as stream:
                    stream.seek(tensor.start)
                    stream.readinto(data)
            return checksum(data)

        with ThreadPoolExecutor(default_threads() or None) as pool:
            checksums = list(pool.map(read, file.tensors))
    for tensor, actual in zip(file.tensors, checksums, strict=True):
        if file.checksums and tensor.checksum not in (None, actual):
            path = file.side_files.get(tensor.side_file or "", file.graph_file).path
            raise _mismatch(path, f"the weight {printable(tensor.name, 80)}")
    digest = hashlib.sha256(" ".join([checksum(graph), *checksums]).encode()).hexdigest()
    graph = _inline_the_rest(file, graph, side_files)
    return Contents(graph, side_files, _is_private(file.graph_file), digest)


def read_tokenizer(file: ModelFile) -> bytes:
    """The tokenizer's file of a language model that has one."""
    if file.tokenizer_file is None:
        path = file.graph_file.path.with_name(TOKENIZER_FILE)
        raise ModelError(f"{path} is missing; keep the exported folder whole")
    with _unchanged(file):
        data = file.tokenizer_file.path.read_bytes()
    if file.checksums and file.checksums.tokenizer not in (None, checksum(data)):
        raise _mismatch(file.tokenizer_file.path, "the tokenizer")
    return data


@contextlib.contextmanager
def _unchanged(file: ModelFile) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        path = error.filename or file.path
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None
    finally:
        for found in filter(
            None, (file.graph_file, *file.side_files.values(), file.tokenizer_file)
        ):
            found.require_unchanged()


def _mismatch(path: Path, what: str) -> ModelError:
    return ModelError(
        f"{path} is damaged or belongs to another export: {what} does not match its checksum; "
        f"copy or export the model again (after a deliberate edit, remove its {MODEL_KEY} metadata)"
    )


def _is_private(found: FoundFile) -> bool:
    return any(found.path.is_relative_to(folder) for folder in tuple(_private_folders))


def _require_memory(file: ModelFile) -> None:
    """The system would kill the process, with no message, part of the way through."""
    if not _is_private(file.graph_file) and file.size > (free := available_memory()):
        raise ModelError(
            f"{file.path} needs {file.size / 1e9:.1f} GB of memory to open and {free / 1e9:.1f} GB "
            "is free; free some, or export it with --quantize"
        )


def _memory_for(found: FoundFile) -> memoryview:
    """As large as the file. Parts that no tensor uses are never touched, so they cost nothing."""
    if found.size == 0:
        return memoryview(bytearray())
    if _is_private(found):
        with found.path.open("rb") as stream:
            return memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY))
    memory = mmap.mmap(-1, found.size, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # from a kernel without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def _inline_the_rest(file: ModelFile, graph: bytes, side_files: Mapping[str, memoryview]) -> bytes:
    """onnxruntime takes only the main graph's initializers from memory, so the rest move inline."""
    moved = {}
    for tensor in file.tensors:
        if tensor.side_file is not None:
            data = side_files[tensor.side_file][tensor.start : tensor.end]
            if tensor.is_nested or len(data) < _SMALL_TENSOR:
                moved[tensor.message] = data
    if len(graph) + sum(map(len, moved.values())) > MAX_MESSAGE_BYTES:
        raise ModelError(
            f"{file.path} has over 2 GB of weights in subgraphs and attributes; make them "
            "initializers of the main graph"
        )
    return append_fields(graph, {span: inline_fields(data) for span, data in moved.items()})
