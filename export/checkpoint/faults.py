"""Telling ssmrt's own faults from the user's, while a checkpoint is exported."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ssmrt.export.errors import ExportError, first_line
from ssmrt.models import CheckpointError

Progress = Callable[[str, float], None]


def own_fault(stage: str, error: BaseException) -> ExportError:
    """No code of the user's takes part in exporting a checkpoint, so the fault is in ours."""
    while error.__cause__ is not None:
        error = error.__cause__
    return ExportError(
        f"ssmrt failed while {stage} ({type(error).__name__}: {first_line(error)}), so nothing was "
        "written; this is a fault in ssmrt, so please report it with the checkpoint's config.json"
    )


@contextmanager
def blaming_ssmrt(progress: Progress | None) -> Iterator[Progress]:
    """Turns an unexpected exception into an `ExportError` that names the stage.

    Yields the function that announces a stage to `progress`, whose own exceptions pass unchanged.
    """
    stage, from_progress = "", None

    def announce(name: str, done: float) -> None:
        nonlocal stage, from_progress
        stage = name[0].lower() + name[1:]
        try:
            if progress is not None:
                progress(name, done)
        except Exception as error:
            from_progress = error
            raise

    try:
        yield announce
    except Exception as error:
        if isinstance(error, ExportError | CheckpointError) or error is from_progress:
            raise
        if isinstance(error, MemoryError) or "allocate memory" in str(error):
            raise ExportError(
                f"out of memory while {stage}; free some, or export in a 16-bit type"
            ) from error
        if isinstance(error, OSError) and error.strerror:
            place = f"{error.filename}: " if error.filename else ""
            raise ExportError(f"{place}{error.strerror}, while {stage}") from error
        raise own_fault(stage, error) from error
