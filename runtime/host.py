"""The cores and memory that this process may use, container limits included."""

import ctypes
import math
import mmap
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_ASSUMED_MEMORY = 8 << 30


def default_threads() -> int:
    """0, which lets onnxruntime take every physical core, unless this process is allowed fewer.

    onnxruntime sees neither affinity masks nor container quotas, and its threads spin.
    """
    cores = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    match _words(_CGROUP / "cpu.max"):
        case [quota, period] if quota.isdecimal():
            allowed = min(allowed, math.ceil(int(quota) / int(period)))
    return allowed if allowed < cores else 0


def physical_cores() -> int:
    """Threads that share a core gain little in GEMMs, so they count as one."""
    siblings = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/topology/thread_siblings_list")
    return len({tuple(_words(path)) for path in siblings}) or os.cpu_count() or 1


def available_memory() -> int:
    """Bytes that can be taken without swapping."""
    words = _words(Path("/proc/meminfo"))
    if "MemAvailable:" in words:
        available = int(words[words.index("MemAvailable:") + 1]) * 1024
    elif hasattr(os, "sysconf"):
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    else:
        available = _ASSUMED_MEMORY
    match _words(_CGROUP / "memory.max"), _words(_CGROUP / "memory.stat"):
        case [limit], ["anon", used, *_] if limit.isdecimal():
            available = min(available, max(int(limit) - int(used), 0))
    return available


def resident_memory() -> int:
    """Bytes of this process that are in memory; 0 where the system does not say."""
    words = _words(Path("/proc/self/statm"))
    return int(words[1]) * mmap.PAGESIZE if words else 0


def release_free_memory() -> None:
    """Returns to the system the freed blocks that glibc would keep for this process."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
