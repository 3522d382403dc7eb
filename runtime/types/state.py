"""A sequence's state, and the file that holds one."""

import json
import math
import os
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, BinaryIO

import ml_dtypes
import numpy as np
from pydantic import Field, TypeAdapter

from ssmrt.runtime.errors import InputError
from ssmrt.runtime.replacing import replacing
from ssmrt.runtime.types.tensors import Array

# The file: magic, version, header length and CRC-32 of all that follows; a JSON header; then each
# tensor's bytes in the header's order.
_MAGIC = b"SSMRTSEQ"
_VERSION = 1
_PREAMBLE = struct.Struct("<8sIQI")
_DTYPES = {d.name: d for d in map(np.dtype, (np.float32, np.float16, ml_dtypes.bfloat16))}

_Counts = Annotated[tuple[Annotated[int, Field(ge=0, lt=2**31)], ...], Field(fail_fast=True)]


@dataclass(frozen=True)
class _Header:
    fingerprint: str
    token_ids: _Counts
    tensors: dict[str, tuple[str, Annotated[_Counts, Field(max_length=8)]]]


_HEADER = TypeAdapter(_Header)


@dataclass(frozen=True, eq=False)
class State:
    """All that a model remembers of a sequence. It never changes, so using it twice forks it."""

    fingerprint: str
    """Of the model's weights."""
    token_ids: tuple[int, ...] = field(repr=False)
    tensors: Mapping[str, Array] = field(repr=False)
    """The state after all tokens but the last, which is fed again to give the next logits."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the state. A failure leaves an earlier file at `path` as it was."""
        layout = {name: (t.dtype.name, t.shape) for name, t in self.tensors.items()}
        header = json.dumps(vars(_Header(self.fingerprint, self.token_ids, layout))).encode()
        parts = [memoryview(header)]
        parts += (np.ravel(tensor).view(np.uint8).data for tensor in self.tensors.values())
        checksum = 0
        for part in parts:
            checksum = zlib.crc32(part, checksum)
        with replacing(path) as file:
            file.write(_PREAMBLE.pack(_MAGIC, _VERSION, len(header), checksum))
            file.writelines(parts)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "State":
        """Reads a file that `save` wrote."""
        with Path(path).open("rb") as file:
            header_size, body = _read_checked(file, path)
        try:
            header = _HEADER.validate_json(body[:header_size], strict=True)
            tensors, offset = {}, header_size
            for name, (dtype, shape) in header.tensors.items():
                flat = np.frombuffer(body, _DTYPES[dtype], math.prod(shape), offset)
                tensors[name] = flat.reshape(shape)
                offset += flat.nbytes
            if offset != len(body):
                raise ValueError("the header does not account for every byte")
        except (ValueError, KeyError, OverflowError):
            raise InputError(f"{path} has a malformed header; save the state again") from None
        return cls(header.fingerprint, header.token_ids, tensors)


def _read_checked(file: BinaryIO, path: str | os.PathLike[str]) -> tuple[int, bytes]:
    preamble = file.read(_PREAMBLE.size)
    if len(preamble) < _PREAMBLE.size or not preamble.startswith(_MAGIC):
        raise InputError(f"{path} is not a saved state; give a file that State.save wrote")
    _, version, header_size, checksum = _PREAMBLE.unpack(preamble)
    if version > _VERSION:
        raise InputError(
            f"{path} has state format {version} and this ssmrt reads up to {_VERSION}; "
            "upgrade ssmrt"
        )
    if version == 0:
        raise InputError(f"{path} has a malformed header; save the state again")
    body = file.read()
    if zlib.crc32(body) != checksum:
        raise InputError(f"{path} is truncated or damaged; save the state again")
    return header_size, body
