"""The errors that export raises."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ssmrt.runtime.errors import SsmrtError


class ExportError(SsmrtError):
    """A model could not be exported. The message is one line: the cause, then the fix."""


class TraceError(ExportError):
    """The model's code raised an error while it was traced, though it runs in PyTorch."""


class FixedSizeError(ExportError):
    """The model fixes a size that was to stay free."""


class UnusableGraphError(ExportError):
    """The graph is not valid ONNX, or onnxruntime cannot load it."""

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(f"{cause}; {advice}")
        self.cause = cause


class InternalError(ExportError):
    """The fault is ssmrt's own. Nothing falls back on it, and the model is not to blame."""

    def __init__(self, what: str, workaround: str = "") -> None:
        advice = f"please report it, and {workaround}" if workaround else "please report it"
        super().__init__(f"{what}; this is a fault in ssmrt and not in the model: {advice}")


@contextmanager
def own_faults() -> Iterator[None]:
    """Report any error that nothing expected as an `InternalError`."""
    try:
        yield
    except (SsmrtError, OSError):
        raise
    except MemoryError:
        raise ExportError("export ran out of memory; free some, or use a smaller example") from None
    except Exception as error:
        raise crash(error) from error


def crash(error: BaseException) -> InternalError:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return InternalError(
        f"export stopped with {type(error).__name__} in {Path(frame.filename).name}:{frame.lineno}"
        f" ({first_line(error)})"
    )


def first_line(error: BaseException) -> str:
    """The gist of another library's error, short enough to quote."""
    line = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
    line = line.strip().rstrip(".")
    return line if len(line) <= 300 else line[:300] + "..."
