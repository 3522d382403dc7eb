"""Dynamic batching: requests that queued up during one run share the next.

Nothing waits for a batch to fill, so a lone request pays nothing. A free first axis does not prove
that a model treats its rows independently (the axis may be time), so the first chance to join
requests is spent on an experiment, and a model that fails it never sees two requests in one run.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from ssmrt.runtime import OverloadedError, Session, SsmrtError
from ssmrt.runtime.types.tensors import Array
from ssmrt.server.settings import Settings

Tensors = Mapping[str, Array]

_log = logging.getLogger("ssmrt.server")


@dataclass(frozen=True, eq=False)
class _Job:
    feeds: Tensors
    outputs: tuple[str, ...]
    rows: int
    kind: Hashable
    """Equal for jobs that can be joined; None for one that must run alone."""
    result: asyncio.Future[Tensors]


class Batcher:
    """One model's queue. Its runs take turns on a worker thread."""

    def __init__(self, name: str, session: Session, settings: Settings, *, joinable: bool) -> None:
        self._name, self._session, self._settings = name, session, settings
        self._queue: deque[_Job] = deque()
        self._worker: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "ssmrt-infer")
        self._open = 0
        self._proven = False
        self.joins = joinable and settings.max_batch > 1 and _has_batch_axis(session)
        self.runs = 0
        self.requests = 0

    @property
    def waiting(self) -> int:
        return len(self._queue)

    async def run(self, feeds: Tensors, outputs: Sequence[str]) -> Tensors:
        if self._open > self._settings.max_queue:
            raise OverloadedError(f"the queue of {self._name} is full; try again shortly")
        rows = {len(array) if array.ndim else 0 for array in feeds.values()}
        layout = frozenset((name, array.dtype, array.shape[1:]) for name, array in feeds.items())
        kind = (layout, tuple(outputs)) if len(rows) == 1 and 0 not in rows else None
        result = asyncio.get_running_loop().create_future()
        job = _Job(feeds, tuple(outputs), max(rows, default=0), kind, result)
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

    async def _work(self) -> None:
        while self._queue:
            jobs = self._take()
            outcomes = await asyncio.wrap_future(self._thread.submit(self._execute, jobs))
            self.requests += len(jobs)
            for job, outcome in zip(jobs, outcomes, strict=True):
                if job.result.done():
                    continue
                if isinstance(outcome, Exception):
                    job.result.set_exception(outcome)
                else:
                    job.result.set_result(outcome)

    def _take(self) -> list[_Job]:
        """The oldest job, and as many like it as fit."""
        first = self._queue.popleft()
        jobs, rows = [first], first.rows
        if self.joins and first.kind is not None:
            row_bytes = sum(array.nbytes for array in first.feeds.values()) // first.rows
            room = min(
                self._settings.max_batch, self._settings.max_tensor_bytes // max(row_bytes, 1)
            )
            for job in list(self._queue):
                if job.kind == first.kind and rows + job.rows <= room:
                    self._queue.remove(job)
                    jobs.append(job)
                    rows += job.rows
        return jobs

    def _execute(self, jobs: list[_Job]) -> Sequence[Tensors | Exception]:
        try:
            if len(jobs) == 1:
                self.runs += 1
                return [self._session.run(jobs[0].feeds, jobs[0].outputs)]
            if self._may_join(jobs[0].feeds):
                self.runs += 1
                return self._run_joined([job.feeds for job in jobs], jobs[0].outputs)
        except Exception as error:  # noqa: BLE001 - handed to the request that caused it
            if len(jobs) == 1:
                return [error]
        return [outcome for job in jobs for outcome in self._execute([job])]

    def _run_joined(self, each: Sequence[Tensors], outputs: Sequence[str]) -> list[Tensors]:
        ends = np.cumsum([len(next(iter(feeds.values()))) for feeds in each])
        joined = {name: np.concatenate([feeds[name] for feeds in each]) for name in each[0]}
        results = self._session.run(joined, outputs)
        if any(array.shape[:1] != (ends[-1],) for array in results.values()):
            raise SsmrtError("an output does not have a row for each row of the inputs")
        parts = {name: np.split(array, ends[:-1]) for name, array in results.items()}
        # Copies, or a sequence's state would keep its whole batch in memory.
        return [{name: parts[name][i].copy() for name in parts} for i in range(len(each))]

    def _may_join(self, sample: Tensors) -> bool:
        """Runs the sample and a variation of it, apart and joined, until that gives an answer."""
        if self._proven:
            return True
        names = [spec.name for spec in self._session.outputs]
        pair = [sample, {name: _vary(array) for name, array in sample.items()}]
        apart = [self._session.run(feeds, names) for feeds in pair]
        finite = all(_is_finite(array) for result in apart for array in result.values())
        if not finite or all(np.array_equal(apart[0][name], apart[1][name]) for name in names):
            return False
        try:
            # Each comes both before and after the other, as rows may leak in one direction only.
            together = self._run_joined([*pair, sample], names)
            joined = zip([*apart, apart[0]], together, strict=True)
            self._proven = all(_close(a[name], b[name]) for a, b in joined for name in names)
        except SsmrtError:
            self._proven = False
        if not self._proven:
            self.joins = False
            _log.info("model=%s mixes the rows of its first axis, so it is not batched", self._name)
        return self._proven


def _has_batch_axis(session: Session) -> bool:
    """Whether every input and output is a tensor whose first size is free."""
    specs = (*session.inputs, *session.outputs)
    return all(s.dtype is not None and s.shape and not isinstance(s.shape[0], int) for s in specs)


def _is_real(array: Array) -> bool:
    return array.dtype.kind not in "biuUO"


def _is_finite(array: Array) -> bool:
    return not _is_real(array) or bool(np.isfinite(array).all())


def _vary(array: Array) -> Array:
    """Other values that the model is likely to accept: ids stay ids, and positives positive."""
    flipped = np.flip(array)
    return (flipped * 0.5 + 0.25).astype(array.dtype) if _is_real(array) else flipped.copy()


def _close(a: Array, b: Array) -> bool:
    if a.shape != b.shape or not _is_real(a):
        return np.array_equal(a, b)
    tolerance = 2e-2 if a.dtype.itemsize == 2 else 1e-4  # rounding differs with the batch size
    a, b = a.astype(np.float64), b.astype(np.float64)
    return bool(np.abs(a - b).max(initial=0) <= tolerance * np.abs(a).max(initial=0))
