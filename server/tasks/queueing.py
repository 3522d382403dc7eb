"""One model's inputs, from every client, gathered into runs.

Nothing waits for a run to fill. Requests take turns to add an input, so a short one is never stuck
behind a long one.
"""

import asyncio
import functools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from ssmrt.runtime import OverloadedError, Session
from ssmrt.runtime.format.task import Task
from ssmrt.runtime.tasks.batches import Batch, Item, feeds_for, require_finite, rows_of
from ssmrt.runtime.types.tensors import Array
from ssmrt.server.inference.batching import Batcher
from ssmrt.server.settings import Settings

# Runs on single cores never wait for each other, nor for the core that the HTTP thread has taken.
# Each reads all the weights, so they need enough tokens. These were best for MiniLM.
_BUSY_TOKENS, _LANE_TOKENS = 128, 384


@dataclass(eq=False)
class _Job:
    items: Sequence[Item]
    client: int
    unstarted: list[int]
    """The indices of the items that are in no run yet, with the shortest last."""
    tokens_left: int
    done: asyncio.Future[None]
    rows: dict[int, Array] = field(default_factory=dict)


_Share = list[tuple[_Job, int]]
"""The items of one run."""


class TaskQueue:
    """One run at a time uses all the cores. With `lanes`, a heavy load gets a run on each core."""

    def __init__(
        self,
        name: str,
        task: Task,
        session: Session,
        settings: Settings,
        lanes: Sequence[Session] = (),
    ) -> None:
        """`lanes` has a single-threaded session of the model for each core; they may be one."""
        self._name, self._task, self._session, self._settings = name, task, session, settings
        # A batcher has a thread for one run at a time, and stops a run that nobody waits for.
        self._whole, *self._lanes = (
            Batcher(name, each, settings, joinable=False) for each in (session, *lanes)
        )
        self._running: dict[Batcher, asyncio.Task[None]] = {}
        self._jobs: deque[_Job] = deque()
        self._open: set[_Job] = set()
        self.inputs = 0

    @property
    def runs(self) -> int:
        return sum(batcher.runs for batcher in (self._whole, *self._lanes))

    async def run(self, items: Sequence[Item], client: int) -> list[Array]:
        """Each item's row of the task's output."""
        if len(self._open) > self._settings.max_queue:
            raise OverloadedError(f"the queue of {self._name} is full; try again shortly")
        order = sorted(range(len(items)), key=lambda index: items[index].values.shape)
        loop, tokens = asyncio.get_running_loop(), sum(item.tokens for item in items)
        job = _Job(items, client, order[::-1], tokens, loop.create_future())
        self._jobs.append(job)
        self._open.add(job)
        loop.call_soon(self._start_runs)  # after the requests that have arrived with this one
        try:
            await job.done
        finally:
            self._open.remove(job)
        rows = [job.rows[index] for index in range(len(items))]
        require_finite(self._task, rows)
        return rows

    def _start_runs(self) -> None:
        batchers, room = [] if self._running else [self._whole], None
        cores, tokens = len(self._lanes), sum(job.tokens_left for job in self._open)
        texts = sum(len(job.items) - len(job.rows) for job in self._open)
        if cores and texts >= 2 * cores and tokens >= cores * _BUSY_TOKENS:
            batchers = [lane for lane in self._lanes if lane not in self._running]
            room = max(
                tokens // (cores + 1), _LANE_TOKENS
            )  # one share waits for the next free core
        for batcher in batchers:
            if share := self._take(room):
                self.inputs += len(share)
                self._running[batcher] = asyncio.create_task(self._run(batcher, share))
                self._running[batcher].add_done_callback(functools.partial(self._end_run, batcher))

    def _end_run(self, batcher: Batcher, run: asyncio.Task[None]) -> None:
        del self._running[batcher]
        if not run.cancelled():  # or the server is stopping
            self._start_runs()

    def _take(self, room: int | None) -> _Share:
        """Jobs that could add nothing come first in the next run."""
        turns = deque(job for job in self._jobs if not job.done.done())
        share: _Share = []
        on_gpu = self._session.device.startswith("cuda")
        batch, passed = None, list[_Job]()
        while turns and len(share) != self._settings.max_batch:
            job = turns.popleft()
            item = job.items[job.unstarted[-1]]
            if batch is None:
                batch = Batch(self._task, item, on_gpu=on_gpu, room=room)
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
                job.tokens_left -= job.items[index].tokens
        for job in (job for job in jobs if not job.done.done()):
            if error is not None and len(jobs) > 1:
                await self._run(batcher, [entry for entry in share if entry[0] is job])
            elif error is not None:
                job.done.set_exception(error)
            elif len(job.rows) == len(job.items):
                job.done.set_result(None)
