"""The checksums that export stores in a model, and that the runtime verifies on opening it.

Each weight carries its own, in the metadata of its TensorProto. So a tool may move the weights in
or out of a side file, or replace one with a new tensor, and the model still opens. The model's
metadata holds the format's version and the tokenizer's checksum.

They are CRC-32s, as in ZIP files: they reveal damage and mixed-up files, not tampering.
"""

import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass

import pydantic

from ssmrt.runtime.errors import ModelError

VERSION = 1
MODEL_KEY = "ssmrt.checksums"
TENSOR_KEY = "ssmrt.crc32"


@dataclass(frozen=True)
class Checksums:
    version: int = VERSION
    tokenizer: str | None = None
    """Of the tokenizer's file, if the model has one."""


def checksum(data: bytes | memoryview) -> str:
    return f"{zlib.crc32(data):08x}"


def write_checksums(tokenizer: bytes | None = None) -> dict[str, str]:
    """The entry to add to an exported model's `metadata_props`."""
    checksums = Checksums(tokenizer=None if tokenizer is None else checksum(tokenizer))
    return {MODEL_KEY: json.dumps(asdict(checksums))}


def read_checksums(entries: Mapping[str, str]) -> Checksums | None:
    """None for an export of release 0.1 or another tool's file, in which nothing is verified."""
    if MODEL_KEY not in entries:
        return None
    try:
        checksums = pydantic.TypeAdapter(Checksums).validate_json(entries[MODEL_KEY])
    except pydantic.ValidationError:
        raise ModelError(
            f"the model's metadata is damaged ({MODEL_KEY}); export it again"
        ) from None
    if checksums.version > VERSION:
        raise ModelError(
            f"the model's checksums have version {checksums.version!s:.20} and this ssmrt reads "
            f"up to {VERSION}; upgrade ssmrt or export the model again"
        )
    return checksums
