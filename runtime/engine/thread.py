"""The thread that steps an `EngineCore`, and through which other threads reach it."""

import atexit
import functools
import logging
import os
import queue
import threading
import weakref
from collections.abc import Callable

from ssmrt.runtime.engine.core import EngineCore
from ssmrt.runtime.engine.sequence import SequenceGroup
from ssmrt.runtime.errors import InferenceError, OverloadedError, SsmrtError
from ssmrt.runtime.types.limits import Statistics

_log = logging.getLogger("ssmrt.runtime")
_threads: "weakref.WeakSet[EngineThread]" = weakref.WeakSet()


class EngineThread:
    """Other threads queue commands, which run between steps; none of them waits for a step."""

    def __init__(self, core: EngineCore, max_waiting: int | None) -> None:
        self._core: EngineCore | None = core
        self._max_open = None if max_waiting is None else core.capacity.slots + max_waiting
        self._commands: queue.SimpleQueue[Callable[[EngineCore], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._open: set[SequenceGroup] = set()
        self._accepting = True
        self._process = os.getpid()
        self._retiring = False
        self._last_statistics = core.statistics(0)
        core.on_group_end = self._forget
        self._thread = threading.Thread(target=self._work, name="ssmrt-engine", daemon=True)
        self._thread.start()
        _threads.add(self)

    def submit(self, group: SequenceGroup) -> None:
        if os.getpid() != self._process:
            raise SsmrtError(
                "the generator's thread does not survive a fork; open a Generator in each process"
            )
        with self._lock:
            if not self._accepting:
                raise SsmrtError("the generator has been closed; open it again")
            if self._max_open is not None and len(self._open) >= self._max_open:
                raise OverloadedError(
                    f"the queue is full, with {len(self._open)} requests open; try again shortly"
                )
            self._open.add(group)
            self._commands.put(functools.partial(_add, group))

    def cancel(self, group: SequenceGroup) -> None:
        self._commands.put(lambda core: core.cancel(group))

    def statistics(self) -> Statistics:
        core = self._core
        return self._last_statistics if core is None else core.statistics(len(self._open))

    def retire(self) -> None:
        """Ends the thread once it has nothing to do. Takes no lock, so a finalizer may call it."""
        self._retiring = True
        self._commands.put(lambda _: None)

    def close(self) -> None:
        """Cancels every request and waits for the step in flight."""
        if os.getpid() != self._process:  # the thread is gone, perhaps with the lock held
            return
        with self._lock:
            self._accepting = False
            groups = list(self._open)
        for group in groups:
            self.cancel(group)
        self.retire()
        self._thread.join()

    def _forget(self, group: SequenceGroup) -> None:
        with self._lock:
            self._open.discard(group)

    def _work(self) -> None:
        core = self._core
        assert core is not None
        while not (self._retiring and core.is_idle and self._commands.empty()):
            try:
                if core.is_idle or not self._commands.empty():
                    self._commands.get()(core)
                else:
                    core.step()
            except Exception as error:  # noqa: BLE001 (readers would otherwise wait for ever)
                _log.exception("the engine failed")
                with self._lock:
                    groups = list(self._open)
                for group in groups:
                    core.fail(group, InferenceError(f"the engine failed: {error!r:.300}"))
        self._last_statistics, self._core = core.statistics(0), None
        core.close()


def _add(group: SequenceGroup, core: EngineCore) -> None:
    if group.unfinished:
        core.add(group)


@atexit.register
def _close_all() -> None:
    """A thread still inside onnxruntime when the interpreter ends would abort the process."""
    for thread in list(_threads):
        thread.close()
