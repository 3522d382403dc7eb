"""The cores and memory that this process may use, container limits included."""

import ctypes
import functools
import math
import os
import sys
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def default_threads() -> int:
    """0, which lets onnxruntime take every physical core, unless this process is allowed fewer.

    onnxruntime sees neither affinity masks nor container quotas, and its threads spin.
    """
    allowed = cores = os.cpu_count() or 1
    if sys.platform != "darwin":  # which has no affinity masks
        allowed = len(_process(os.getpid()).cpu_affinity())
    match _words(_CGROUP / "cpu.max"):
        case [quota, period] if quota.isdecimal():
            allowed = min(allowed, math.ceil(int(quota) / int(period)))
    return allowed if allowed < cores else 0


def physical_cores() -> int:
    """Threads that share a core gain little in GEMMs, so they count as one."""
    return psutil.cpu_count(logical=False) or os.cpu_count() or 1


def available_memory() -> int:
    """Bytes that can be taken without swapping."""
    available = psutil.virtual_memory().available
    match _words(_CGROUP / "memory.max"), _words(_CGROUP / "memory.stat"):
        case [limit], ["anon", used, *_] if limit.isdecimal():
            available = min(available, max(int(limit) - int(used), 0))
    return available


def resident_memory() -> int:
    """Bytes of this process that are in memory."""
    return _process(os.getpid()).memory_info().rss


def release_free_memory() -> None:
    """Returns to the system the freed blocks that glibc would keep for this process."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@functools.cache
def _process(pid: int) -> psutil.Process:
    """Kept, because a server asks for its memory twice in every run."""
    return psutil.Process(pid)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="ascii").split()
    except OSError:
        return []
