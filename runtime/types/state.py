"""A sequence's state, and the file that holds one."""

import functools
import json
import math
import os
import secrets
import struct
import zlib
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import ml_dtypes
import numpy as np
from pydantic import Field, TypeAdapter

from ssmrt.runtime.errors import InputError
from ssmrt.runtime.replacing import replacing
from ssmrt.runtime.types.prompts import Chat
from ssmrt.runtime.types.tensors import Array

# The file: magic, version, header length and CRC-32 of all that follows; a JSON header; then each
# tensor's bytes in the header's order.
_MAGIC = b"SSMRTSEQ"
_VERSION = 1
_PREAMBLE = struct.Struct("<8sIQI")
_MAX_HEADER_BYTES = 64 << 20  # in bytes that anyone may have sent; parsing takes ten times as much
_DTYPES = {d.name: d for d in map(np.dtype, (np.float32, np.float16, ml_dtypes.bfloat16))}

_Counts = Annotated[tuple[Annotated[int, Field(ge=0, lt=2**31)], ...], Field(fail_fast=True)]


@dataclass(frozen=True)
class _SavedChat:
    messages: Annotated[list[dict[str, object]], Field(min_length=1, fail_fast=True)]
    tools: Annotated[list[dict[str, object]], Field(fail_fast=True)] | None
    variables: dict[str, object]


@dataclass(frozen=True)
class _Header:
    fingerprint: str
    token_ids: _Counts
    tensors: dict[str, tuple[str, Annotated[_Counts, Field(max_length=8)]]]
    chat: _SavedChat | None = None


_HEADER = TypeAdapter(_Header)


@dataclass(frozen=True, eq=False)
class State:
    """All that a model remembers of a sequence. It never changes, so using it twice forks it."""

    fingerprint: str
    """Of the model's weights."""
    token_ids: tuple[int, ...] = field(repr=False)
    tensors: Mapping[str, Array] = field(repr=False)
    """The state after all tokens but the last, which is fed again to give the next logits."""
    chat: Chat | None = field(default=None, repr=False)
    """The conversation in which the tokens end, if they do. A later `Chat` carries it on."""

    @functools.cached_property
    def token_array(self) -> "array[int]":
        """`token_ids`, in the form that is quick to copy. Never changed."""
        return array("i", self.token_ids)

    @functools.cached_property
    def identity(self) -> bytes:
        """Tells this state from any other. The tokens do not, as anyone can write a file."""
        return secrets.token_bytes(16)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the state. A failure leaves an earlier file at `path` as it was."""
        parts = self._file_parts()
        with replacing(path) as file:
            file.writelines(parts)

    def to_bytes(self) -> bytes:
        """What `save` writes."""
        return b"".join(self._file_parts())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "State":
        """Reads a file that `save` wrote."""
        with Path(path).open("rb") as file:
            preamble = file.read(_PREAMBLE.size)
            _read_preamble(preamble, path)  # before reading all of some other large file
            return cls._parse(preamble, memoryview(file.read()), path)

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "the data") -> "State":
        """The tensors share `data`'s memory. `name` is what an error calls it."""
        preamble, body = data[: _PREAMBLE.size], memoryview(data)[_PREAMBLE.size :]
        if _MAX_HEADER_BYTES < _read_preamble(preamble, name)[0] <= len(body):
            raise InputError(f"{name} has over {_MAX_HEADER_BYTES} bytes of tokens and messages")
        return cls._parse(preamble, body, name)

    def _file_parts(self) -> list[memoryview]:
        layout = {name: (t.dtype.name, t.shape) for name, t in self.tensors.items()}
        fields = {"fingerprint": self.fingerprint, "token_ids": self.token_ids, "tensors": layout}
        if self.chat is not None:
            fields["chat"] = {key: vars(self.chat)[key] for key in _SavedChat.__annotations__}
        header = json.dumps(fields, default=str).encode()
        parts = [memoryview(header)]
        parts += (np.ravel(tensor).view(np.uint8).data for tensor in self.tensors.values())
        checksum = 0
        for part in parts:
            checksum = zlib.crc32(part, checksum)
        return [memoryview(_PREAMBLE.pack(_MAGIC, _VERSION, len(header), checksum)), *parts]

    @classmethod
    def _parse(cls, preamble: bytes, body: memoryview, name: object) -> "State":
        header_size, checksum = _read_preamble(preamble, name)
        if zlib.crc32(body) != checksum:
            raise InputError(f"{name} is truncated or damaged; save the state again")
        try:
            header = _HEADER.validate_json(bytes(body[:header_size]), strict=True)
            tensors, offset = {}, header_size
            for key, (dtype, shape) in header.tensors.items():
                flat = np.frombuffer(body, _DTYPES[dtype], math.prod(shape), offset)
                tensors[key] = flat.reshape(shape)
                offset += flat.nbytes
            if offset != len(body):
                raise ValueError("the header does not account for every byte")
        except (ValueError, KeyError, OverflowError):
            raise InputError(f"{name} has a malformed header; save the state again") from None
        chat = None if header.chat is None else Chat(**vars(header.chat))
        return cls(header.fingerprint, header.token_ids, tensors, chat)


def _read_preamble(preamble: bytes, name: object) -> tuple[int, int]:
    """The header's size and the checksum."""
    if len(preamble) < _PREAMBLE.size or not preamble.startswith(_MAGIC):
        raise InputError(f"{name} is not a saved state; give a file that State.save wrote")
    _, version, header_size, checksum = _PREAMBLE.unpack(preamble)
    if version > _VERSION:
        raise InputError(
            f"{name} has state format {version} and this ssmrt reads up to {_VERSION}; "
            "upgrade ssmrt"
        )
    if version == 0:
        raise InputError(f"{name} has a malformed header; save the state again")
    return header_size, checksum
