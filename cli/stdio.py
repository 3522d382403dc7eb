"""The encoding of the command's output."""

import io
import sys


def write_utf8_on_windows() -> None:
    """A pipe or a file would get the ANSI code page there, which lacks most characters."""
    for stream in (sys.stdout, sys.stderr):
        if sys.platform == "win32" and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
