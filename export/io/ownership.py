"""Which of the files at an export's destination an earlier export wrote."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ssmrt.runtime.errors import ModelError
from ssmrt.runtime.format.checksums import checksum, read_checksums
from ssmrt.runtime.format.metadata import TOKENIZER_FILE, read_metadata
from ssmrt.runtime.format.model_file import MODEL_METADATA
from ssmrt.runtime.format.prediction_head import HEAD_FILE, HEAD_KEY
from ssmrt.runtime.format.protobuf import MAX_MESSAGE_BYTES, Message
from ssmrt.runtime.format.stored_tensors import stored_tensors

GENAI_GRAPH = "genai.onnx"
_GENAI_KEY, _GENAI_VERSION = "ssmrt.genai", 1


@dataclass(frozen=True)
class EarlierModel:
    is_export: bool = False
    """Whether ssmrt wrote it."""
    side_files: frozenset[str] = frozenset()
    """The names of the files that hold its weights."""
    has_tokenizer: bool = False
    """Whether the tokenizer's file beside it is the one that was exported with it."""
    has_head: bool = False
    """Whether a prediction head was exported with it."""


def earlier_model(path: Path) -> EarlierModel:
    """What is known of the file at `path`. One that cannot be read lays claim to nothing."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_MESSAGE_BYTES:
            return EarlierModel()
        data = path.read_bytes()
        metadata = Message(data).entries(MODEL_METADATA)
        side_files = frozenset(t.side_file for t in stored_tensors(data) if t.side_file)
    except (OSError, ValueError):
        return EarlierModel()
    return EarlierModel(
        is_export=any(key.startswith("ssmrt.") for key in metadata),
        side_files=side_files,
        has_tokenizer=_is_its_tokenizer(path.with_name(TOKENIZER_FILE), metadata),
        has_head=HEAD_KEY in metadata,
    )


def earlier_head_files(folder: Path) -> set[str]:
    """The files of the prediction head that an export wrote into `folder`."""
    head = earlier_model(folder / HEAD_FILE)
    return {HEAD_FILE, *(head.side_files & {f"{HEAD_FILE}.data"})} if head.is_export else set()


def record_genai_files(contents: Mapping[str, bytes]) -> dict[str, str]:
    """The entry for the metadata of `GENAI_GRAPH`, which lists the files that came with it."""
    files = {path: checksum(content) for path, content in contents.items()}
    return {_GENAI_KEY: json.dumps({"version": _GENAI_VERSION, "files": files})}


def earlier_genai_files(folder: Path) -> set[str]:
    """The entries of `folder` that an export added for onnxruntime-genai, and nobody changed."""
    try:
        metadata = Message((folder / GENAI_GRAPH).read_bytes()).entries(MODEL_METADATA)
        recorded = dict(json.loads(metadata[_GENAI_KEY])["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return set()

    def is_unchanged(path: Path) -> bool:
        if path.is_dir() and not path.is_symlink():
            return all(map(is_unchanged, path.iterdir()))
        expected = recorded.get(path.relative_to(folder).as_posix())
        return path.is_file() and expected == checksum(path.read_bytes())

    names = {path.partition("/")[0] for path in recorded}
    entries = (path for path in folder.iterdir() if path.name in names)
    return {GENAI_GRAPH, *(path.name for path in entries if is_unchanged(path))}


def _is_its_tokenizer(path: Path, metadata: dict[str, str]) -> bool:
    try:
        if checksums := read_checksums(metadata):
            return checksums.tokenizer == checksum(path.read_bytes())
        language = read_metadata(metadata)
    except (OSError, ModelError):
        return False
    return language is not None and language.tokenizer == "file"
