"""The arena in which onnxruntime keeps a run's tensors on the host: its limit, and shrinking it.

Left alone, an arena grows to fit the largest run and never gives memory back.
"""

import contextlib
import threading
from collections.abc import Iterator

import onnxruntime as ort

from ssmrt.runtime.format.model_file import ModelFile

_EXACT_REGIONS = 1  # onnxruntime's kSameAsRequested; by default each region doubles the last
# The arena also holds the weights, perhaps upcast, and while they are packed it holds them twice.
_WEIGHT_COPIES = 3
_registering = threading.Lock()


@contextlib.contextmanager
def limited(options: ort.SessionOptions, file: ModelFile, run_bytes: int | None) -> Iterator[None]:
    """Gives the session that is created in this block an arena of its own, with a limit.

    Only an arena that is registered with the environment can have one. A session takes the latest
    such arena as it is created, and keeps it when another is registered.
    """
    if run_bytes is None:
        yield
        return
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.enable_mem_pattern = False  # it keeps a plan for every shape that it has ever seen
    host = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    most = run_bytes + _WEIGHT_COPIES * file.size
    config = ort.OrtArenaCfg({"max_mem": most, "arena_extend_strategy": _EXACT_REGIONS})
    with _registering:
        ort.create_and_register_allocator(host, config)
        yield


def is_full(error: Exception) -> bool:
    """Whether a run failed because the arena, or the system, would not give it more memory."""
    signs = ("is smaller than requested bytes", "Failed to allocate memory for requested buffer")
    return "BFCArena" in str(error) and any(sign in str(error) for sign in signs)


def shrinking_run() -> ort.RunOptions:
    """Options for a run that fails at once, and then frees the arena's unused regions.

    onnxruntime shrinks an arena only at the end of a run.
    """
    options = ort.RunOptions()
    options.terminate = True
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return options
