"""What images and audio have in common: their limits, their files and their optional libraries."""

import importlib
import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ssmrt.runtime.errors import InputError, SsmrtError, printable

File = str | os.PathLike[str] | bytes
"""A file's path, or its content."""


@dataclass(frozen=True, kw_only=True)
class MediaLimits:
    """A small file can decode to any size, so a larger one is refused before that is done."""

    max_pixels: int = 64_000_000
    max_seconds: float = 120

    def __post_init__(self) -> None:
        if not (self.max_pixels > 0 and self.max_seconds > 0):
            raise InputError("max_pixels and max_seconds must be above 0")


def require_library(module: str, purpose: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError:
        raise SsmrtError(f"{purpose} needs ssmrt's [media] extra; install it") from None


def open_file(file: File) -> BinaryIO:
    """The decoders get a stream and never a name, which they might take for a URL."""
    if isinstance(file, bytes):
        return io.BytesIO(file)
    try:
        return Path(file).expanduser().open("rb")
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"cannot read {name_of(file)}: {reason}; give a file's path") from None


def name_of(file: File) -> str:
    return "the file" if isinstance(file, bytes) else printable(os.fspath(file))
