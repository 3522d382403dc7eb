"""Running onnxruntime's own CPU kernels with denormal numbers taken for zero, as ours do.

x86 spends about a hundred cycles on each, so a few in the weights slow a model tenfold.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ssmrt.runtime.native.library import native_library

SESSION_KEY = "session.set_denormal_as_zero"
"""Sets the mode of a session's threads, and leaves it set on the thread that creates it."""


@contextmanager
def flushed(wanted: bool) -> Iterator[None]:
    """The calling thread does a share of every run. It gets its own mode back afterwards."""
    if not wanted:
        yield
        return
    library = native_library()
    before = library.ssmrt_flush_denormals()
    try:
        yield
    finally:
        library.ssmrt_restore_float_mode(before)
