"""Running onnxruntime's own CPU kernels with denormal numbers taken for zero, as ours do.

x86 spends about a hundred cycles on each, so a few in the weights slow a model tenfold.
"""

from ssmrt.runtime.native.library import native_library

SESSION_KEY = "session.set_denormal_as_zero"
"""Sets the mode of a session's threads, and leaves it set on the thread that creates it."""


class flushed:
    """The calling thread does a share of every run. It gets its own mode back afterwards.

    A class, because a generator's overhead would show in every frame of a stream.
    """

    def __init__(self, wanted: bool) -> None:
        self._library = native_library() if wanted else None

    def __enter__(self) -> None:
        if self._library is not None:
            self._before = self._library.ssmrt_flush_denormals()

    def __exit__(self, *_: object) -> None:
        if self._library is not None:
            self._library.ssmrt_restore_float_mode(self._before)
