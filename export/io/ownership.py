"""Which of the files at an export's destination an earlier export wrote."""

from dataclasses import dataclass
from pathlib import Path

from ssmrt.runtime.errors import ModelError
from ssmrt.runtime.format.checksums import checksum, read_checksums
from ssmrt.runtime.format.metadata import TOKENIZER_FILE, read_metadata
from ssmrt.runtime.format.model_file import MODEL_METADATA
from ssmrt.runtime.format.protobuf import MAX_MESSAGE_BYTES, Message
from ssmrt.runtime.format.stored_tensors import stored_tensors


@dataclass(frozen=True)
class EarlierModel:
    is_export: bool = False
    """Whether ssmrt wrote it."""
    side_files: frozenset[str] = frozenset()
    """The names of the files that hold its weights."""
    has_tokenizer: bool = False
    """Whether the tokenizer's file beside it is the one that was exported with it."""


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
    )


def _is_its_tokenizer(path: Path, metadata: dict[str, str]) -> bool:
    try:
        if checksums := read_checksums(metadata):
            return checksums.tokenizer == checksum(path.read_bytes())
        language = read_metadata(metadata)
    except (OSError, ModelError):
        return False
    return language is not None and language.tokenizer == "file"
