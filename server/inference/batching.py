"""Dynamic batching: requests that queued up during one run share the next.

Nothing waits for a batch to fill, so a lone request pays nothing. Requests are joined along their
first axis, which is right only if the model treats its rows independently. A free first axis does
not show that: it may be time, or the model may normalise over it. So export must have derived it
from the graph, or the operator must vouch for it by setting `max_batch`.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from ssmrt.runtime import Cancellation, OverloadedError, Session, SsmrtError
from ssmrt.runtime.types.tensors import Array
from ssmrt.server.http.errors import HttpError
from ssmrt.server.inference.memory import MemoryRelease
from ssmrt.server.settings import DEFAULT_MAX_BATCH, Settings

Tensors = Mapping[str, Array]

_WATCH_SECONDS = 0.05

_log = logging.getLogger("ssmrt.server")


@dataclass(frozen=True, eq=False)
class _Job:
    feeds: Tensors
    outputs: tuple[str, ...]
    rows: int
    kind: Hashable
    """Equal for jobs that can be joined; None for one that must run alone."""
    client: int
    result: asyncio.Future[Tensors]


class Batcher:
    """One model's queue. Its runs take turns on a worker thread."""

    def __init__(self, name: str, session: Session, settings: Settings, *, joinable: bool) -> None:
        self._name, self._session, self._settings = name, session, settings
        self._queue: deque[_Job] = deque()
        self._worker: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "ssmrt-infer")
        self._memory = MemoryRelease(session, self._thread)
        self._open = 0
        self._max_rows = _max_rows(name, session, settings) if joinable else 1
        self._row_conditions = [
            condition
            for condition in session.module_metadata.conditions
            if any(size.axis == 0 for size in condition.sizes)
        ]
        self.runs = 0
        self.requests = 0

    @property
    def joins(self) -> bool:
        """Whether several requests may share a run."""
        return self._max_rows > 1

    @property
    def waiting(self) -> int:
        return len(self._queue)

    async def run(self, feeds: Tensors, outputs: Sequence[str], client: int = 0) -> Tensors:
        if self._open > self._settings.max_queue:
            raise OverloadedError(f"the queue of {self._name} is full; try again shortly")
        rows = {len(array) if array.ndim else 0 for array in feeds.values()}
        layout = frozenset((name, array.dtype, array.shape[1:]) for name, array in feeds.items())
        may_join = len(rows) == 1 and 0 not in rows and self._accepts(feeds, max(rows))
        kind = (layout, tuple(outputs)) if may_join else None
        result = asyncio.get_running_loop().create_future()
        job = _Job(feeds, tuple(outputs), max(rows, default=0), kind, client, result)
        self._queue.append(job)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        self._open += 1
        try:
            return await job.result
        finally:
            self._open -= 1
            if job in self._queue:  # its client left
                self._queue.remove(job)

    def _accepts(self, feeds: Tensors, rows: int) -> bool:
        """Whether the model's conditions on its first axes are known to hold for this many rows."""
        shapes = {name: (rows, *array.shape[1:]) for name, array in feeds.items()}
        return all(
            all(size.axis < len(shapes.get(size.input, ())) for size in condition.sizes)
            and condition.holds(shapes)
            for condition in self._row_conditions
        )

    async def _work(self) -> None:
        while self._queue:
            jobs = self._take()
            with self._memory.watching_run():
                outcomes = await self._run_watched(jobs)
            self.requests += len(jobs)
            for job, outcome in zip(jobs, outcomes, strict=True):
                if job.result.done():
                    continue
                if isinstance(outcome, Exception):
                    job.result.set_exception(outcome)
                else:
                    job.result.set_result(outcome)

    async def _run_watched(self, jobs: list[_Job]) -> Sequence[Tensors | Exception]:
        """Stops the run if all its clients leave, or if it keeps another client waiting long."""
        cancellation, limit = Cancellation(), self._settings.max_blocking_seconds
        running = asyncio.wrap_future(self._thread.submit(self._execute, jobs, cancellation))
        clients, unblocked_at = {job.client for job in jobs}, time.monotonic()
        try:
            while not (await asyncio.wait([running], timeout=_WATCH_SECONDS))[0]:
                if all(job.client in clients for job in self._queue):
                    unblocked_at = time.monotonic()
                if time.monotonic() - unblocked_at > limit or all(j.result.done() for j in jobs):
                    cancellation.cancel()
        except asyncio.CancelledError:  # the server is stopping
            cancellation.cancel()
            raise
        if not cancellation.is_cancelled:
            return running.result()
        message = f"the run kept another client waiting for over {limit:g} s; split the request"
        return [
            HttpError(413, message) if isinstance(outcome, Exception) else outcome
            for outcome in running.result()
        ]

    def _take(self) -> list[_Job]:
        """The oldest job, and as many like it as fit."""
        first = self._queue.popleft()
        jobs, rows = [first], first.rows
        if self.joins and first.kind is not None:
            row_bytes = sum(array.nbytes for array in first.feeds.values()) // first.rows
            room = min(self._max_rows, self._settings.max_tensor_bytes // max(row_bytes, 1))
            for job in list(self._queue):
                fits = job.kind == first.kind and rows + job.rows <= room
                if fits and self._accepts(first.feeds, rows + job.rows):
                    self._queue.remove(job)
                    jobs.append(job)
                    rows += job.rows
        return jobs

    def _execute(self, jobs: list[_Job], stop: Cancellation) -> Sequence[Tensors | Exception]:
        """If a shared run fails, each job runs again alone, so that only the cause fails."""
        self.runs += 1
        try:
            if len(jobs) == 1:
                return [self._session.run(jobs[0].feeds, jobs[0].outputs, cancellation=stop)]
            return self._run_joined(jobs, stop)
        except Exception as error:  # noqa: BLE001 - handed to the request that caused it
            if len(jobs) == 1:
                return [error]
        return [outcome for job in jobs for outcome in self._execute([job], stop)]

    def _run_joined(self, jobs: list[_Job], stop: Cancellation) -> list[Tensors]:
        ends = np.cumsum([job.rows for job in jobs])
        joined = {name: np.concatenate([job.feeds[name] for job in jobs]) for name in jobs[0].feeds}
        results = self._session.run(joined, jobs[0].outputs, cancellation=stop)
        if any(array.shape[:1] != (ends[-1],) for array in results.values()):
            raise SsmrtError("an output does not have a row for each row of the inputs")
        parts = {name: np.split(array, ends[:-1]) for name, array in results.items()}
        # Copies, or a sequence's state would keep its whole batch in memory.
        return [{name: parts[name][i].copy() for name in parts} for i in range(len(jobs))]


def _max_rows(name: str, session: Session, settings: Settings) -> int:
    """How many rows of different requests may share a run of this model."""
    specs = (*session.inputs, *session.outputs)
    if not all(s.dtype is not None and s.shape and not isinstance(s.shape[0], int) for s in specs):
        return 1
    if session.module_metadata.independent_rows:
        return settings.max_batch or DEFAULT_MAX_BATCH
    if settings.max_batch is None:
        _log.info("model=%s is not batched: its file does not show its rows independent", name)
    elif settings.max_batch > 1:
        _log.warning(
            "model=%s is batched because of --max-batch, though its file does not show its rows "
            "independent; if they are not, one request will change another's result",
            name,
        )
    return settings.max_batch or 1
