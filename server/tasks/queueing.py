"""One model's inputs, from every client, gathered into runs.

Nothing waits for a run to fill. Requests take turns to add an input, so a short one is never stuck
behind a long one.
"""

import asyncio
import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from ssmrt.runtime import OverloadedError, Session
from ssmrt.runtime.format.task import Task
from ssmrt.runtime.tasks.batches import Batch, Item, feeds_for, require_finite, rows_of
from ssmrt.runtime.types.tensors import Array
from ssmrt.server.inference.batching import Batcher
from ssmrt.server.settings import Settings

# A second run uses the cores while the first is in a serial node, or its results are being sent.
# It starts only for enough tokens to pay for reading the weights once more.
_TEXT_RUNS, _SECOND_RUN_TOKENS = 2, 150


@dataclass(eq=False)
class _Job:
    items: Sequence[Item]
    client: int
    unstarted: list[int]
    """The indices of the items that are in no run yet, with the shortest last."""
    done: asyncio.Future[None]
    rows: dict[int, Array] = field(default_factory=dict)


_Share = list[tuple[_Job, int]]
"""The items of one run."""


class TaskQueue:
    def __init__(self, name: str, task: Task, session: Session, settings: Settings) -> None:
        self._name, self._task, self._session, self._settings = name, task, session, settings
        count = _TEXT_RUNS if task.input.modality == "text" else 1
        self._batchers = [Batcher(name, session, settings, joinable=False) for _ in range(count)]
        """Each has a thread for one run at a time, and stops a run that nobody waits for."""
        self._workers: dict[Batcher, asyncio.Task[None]] = {}
        self._jobs: deque[_Job] = deque()
        self._open = self._running = 0
        self.inputs = 0

    @property
    def runs(self) -> int:
        return sum(batcher.runs for batcher in self._batchers)

    async def run(self, items: Sequence[Item], client: int) -> list[Array]:
        """Each item's row of the task's output."""
        if self._open > self._settings.max_queue:
            raise OverloadedError(f"the queue of {self._name} is full; try again shortly")
        order = sorted(range(len(items)), key=lambda index: items[index].values.shape)
        job = _Job(items, client, order[::-1], asyncio.get_running_loop().create_future())
        self._jobs.append(job)
        for batcher in self._batchers:
            if batcher not in self._workers or self._workers[batcher].done():
                self._workers[batcher] = asyncio.create_task(self._work(batcher))
        self._open += 1
        try:
            await job.done
        finally:
            self._open -= 1
        rows = [job.rows[index] for index in range(len(items))]
        require_finite(self._task, rows)
        return rows

    async def _work(self, batcher: Batcher) -> None:
        while (not self._running or self._has_much_waiting()) and (share := self._take()):
            self.inputs += len(share)
            self._running += 1
            try:
                await self._run(batcher, share)
            finally:
                self._running -= 1

    def _has_much_waiting(self) -> bool:
        tokens = (job.items[index].tokens for job in self._jobs for index in job.unstarted)
        return any(total >= _SECOND_RUN_TOKENS for total in itertools.accumulate(tokens))

    def _take(self) -> _Share:
        """Jobs that could add nothing come first in the next run."""
        turns = deque(job for job in self._jobs if not job.done.done())
        share: _Share = []
        batch, passed = None, list[_Job]()
        while turns and len(share) != self._settings.max_batch:
            job = turns.popleft()
            item = job.items[job.unstarted[-1]]
            if batch is None:
                batch = Batch(self._task, item, on_gpu=self._session.device.startswith("cuda"))
            elif not batch.add(item):
                passed.append(job)
                continue
            share.append((job, job.unstarted.pop()))
            if job.unstarted:
                turns.append(job)
        served = {job for job, _ in share}
        self._jobs = deque(sorted((*passed, *turns), key=served.__contains__))
        return share

    async def _run(self, batcher: Batcher, share: _Share) -> None:
        """If a shared run fails, each job's part runs again alone, so that only the cause fails."""
        jobs = list(dict.fromkeys(job for job, _ in share))
        items = [job.items[index] for job, index in share]

        async def compute() -> list[Array]:
            feeds = feeds_for(self._task, self._session.inputs, items)
            outputs = await batcher.run(feeds, [self._task.output], jobs[0].client)
            return rows_of(self._task, outputs, items)

        def stop_if_abandoned(_: object) -> None:
            if all(job.done.done() for job in jobs):
                running.cancel()

        running = asyncio.create_task(compute())
        for job in jobs:
            job.done.add_done_callback(stop_if_abandoned)
        await asyncio.wait([running])
        for job in jobs:
            job.done.remove_done_callback(stop_if_abandoned)
        if running.cancelled():
            return
        if (error := running.exception()) is None:
            for (job, index), row in zip(share, running.result(), strict=True):
                job.rows[index] = row
        for job in (job for job in jobs if not job.done.done()):
            if error is not None and len(jobs) > 1:
                await self._run(batcher, [entry for entry in share if entry[0] is job])
            elif error is not None:
                job.done.set_exception(error)
            elif len(job.rows) == len(job.items):
                job.done.set_result(None)
