"""Asking the native library which kernels a piece of work runs, and having it tune them."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

import pydantic

from ssmrt.runtime.native.library import native_library


@dataclass(frozen=True)
class Candidate:
    """One of an op's kernels, for one bucket of shapes."""

    name: str
    declined: str | None = None
    """Why it cannot take the problem."""
    wrong: bool = False
    nanoseconds: int | None = None


@dataclass(frozen=True)
class Choice:
    """The kernel that runs an op for one bucket of shapes."""

    op: str
    bucket: str
    kernel: str
    heuristic: str
    """The kernel that would run without tuning."""
    tuned: bool
    candidates: tuple[Candidate, ...]

    @property
    def gain(self) -> float | None:
        """The heuristic's time over the chosen kernel's, if both are known."""
        times = {candidate.name: candidate.nanoseconds for candidate in self.candidates}
        before, after = times[self.heuristic], times[self.kernel]
        return before / after if before and after else None


@dataclass
class KernelLog:
    """Ops with a single kernel have no choice, and are left out."""

    choices: list[Choice] = field(default_factory=list)
    cache_error: str = ""
    """Why timings could not be stored, if so. This process uses them regardless."""


def tuning_switch() -> str | None:
    """The value of SSMRT_TUNING, if it forbids tuning."""
    mode = os.environ.get("SSMRT_TUNING")
    return mode if mode in ("pinned", "off") else None


@contextlib.contextmanager
def logging_kernels(*, tune: bool) -> Iterator[KernelLog]:
    """Records the models that this thread runs in the block; the kernel log is filled at its end.

    With `tune`, each bucket that the cache lacks is first checked and timed on scratch outputs.
    """
    library, log = native_library(), KernelLog()
    library.ssmrt_begin_kernel_log(int(tune))
    try:
        yield log
    finally:
        report = library.ssmrt_end_kernel_log().decode(errors="replace")
    found = pydantic.TypeAdapter(KernelLog).validate_json(report)
    log.choices, log.cache_error = found.choices, found.cache_error
