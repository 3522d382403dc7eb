"""The thread that steps a batcher, and the way in for every other thread."""

import atexit
import functools
import logging
import os
import queue
import threading
import weakref
from collections.abc import Callable

from ssmrt.runtime.engine.batching import Batcher
from ssmrt.runtime.engine.continuation import Job
from ssmrt.runtime.errors import InferenceError, OverloadedError, SsmrtError
from ssmrt.runtime.types.limits import Statistics

_log = logging.getLogger("ssmrt.runtime")
_workers: "weakref.WeakSet[Worker]" = weakref.WeakSet()


class Worker:
    """Other threads leave orders, which run between steps; none of them waits for a step."""

    def __init__(self, batcher: Batcher, max_waiting: int | None) -> None:
        self._batcher: Batcher | None = batcher
        self._max_open = None if max_waiting is None else batcher.capacity.slots + max_waiting
        self._orders: queue.SimpleQueue[Callable[[Batcher], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._open: set[Job] = set()
        self._accepting = True
        self._process = os.getpid()
        self._retiring = False
        self._last_statistics = batcher.statistics(0)
        batcher.on_job_end = self._forget
        self._thread = threading.Thread(target=self._work, name="ssmrt-engine", daemon=True)
        self._thread.start()
        _workers.add(self)

    def submit(self, job: Job) -> None:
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
            self._open.add(job)
            self._orders.put(functools.partial(_add, job))

    def cancel(self, job: Job) -> None:
        self._orders.put(lambda batcher: batcher.cancel(job))

    def statistics(self) -> Statistics:
        batcher = self._batcher
        return self._last_statistics if batcher is None else batcher.statistics(len(self._open))

    def retire(self) -> None:
        """Ends the thread once it has nothing to do. Takes no lock, so a finalizer may call it."""
        self._retiring = True
        self._orders.put(lambda _: None)

    def close(self) -> None:
        """Cancels every job and waits for the step under way."""
        if os.getpid() != self._process:  # the thread is gone, perhaps with the lock held
            return
        with self._lock:
            self._accepting = False
            jobs = list(self._open)
        for job in jobs:
            self.cancel(job)
        self.retire()
        self._thread.join()

    def _forget(self, job: Job) -> None:
        with self._lock:
            self._open.discard(job)

    def _work(self) -> None:
        batcher = self._batcher
        assert batcher is not None
        while not (self._retiring and batcher.is_idle and self._orders.empty()):
            try:
                if batcher.is_idle or not self._orders.empty():
                    self._orders.get()(batcher)
                else:
                    batcher.step()
            except Exception as error:  # noqa: BLE001 (readers would otherwise wait for ever)
                _log.exception("the engine failed")
                with self._lock:
                    jobs = list(self._open)
                for job in jobs:
                    batcher.fail(job, InferenceError(f"the engine failed: {error!r:.300}"))
        self._last_statistics, self._batcher = batcher.statistics(0), None
        batcher.close()


def _add(job: Job, batcher: Batcher) -> None:
    if job.unfinished:
        batcher.add(job)


@atexit.register
def _close_all() -> None:
    """A thread still inside onnxruntime when the interpreter ends would abort the process."""
    for worker in list(_workers):
        worker.close()
