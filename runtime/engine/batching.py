"""Continuous batching. A step is: admit, make room, plan, run, deliver."""

import dataclasses
import time
from collections import Counter
from collections.abc import Callable
from typing import cast

import numpy as np

from ssmrt.runtime.engine.cache.capacity import Capacity
from ssmrt.runtime.engine.cache.prefix_cache import Hit, PrefixCache, Snapshot
from ssmrt.runtime.engine.cache.saved_state import has_finite_pages, to_state
from ssmrt.runtime.engine.continuation import Continuation, Job
from ssmrt.runtime.engine.runner import Runner
from ssmrt.runtime.engine.sampling.grammar import wait_for_any
from ssmrt.runtime.engine.scheduler import Piece, Scheduler
from ssmrt.runtime.engine.steps import Logits
from ssmrt.runtime.errors import InferenceError, SsmrtError
from ssmrt.runtime.format.signature import PackedLayout
from ssmrt.runtime.types.limits import Statistics
from ssmrt.runtime.types.results import Chunk, Usage
from ssmrt.runtime.types.state import State

_FetchLogits = Callable[[], Logits | None]
"""The row that a token was drawn from, if it can still be had."""

# A step is held up for a schema's mask until this long after it was asked for. Most take far less.
_MASK_GRACE_SECONDS = 0.002
# With nothing else to run the wait is longer, but new jobs must still be noticed.
_MASK_IDLE_SECONDS = 0.005


class Batcher:
    """All the jobs of one model. One thread calls everything here but `statistics`."""

    def __init__(
        self,
        runner: Runner,
        layout: PackedLayout,
        capacity: Capacity,
        cache_bytes: int,
        step_tokens: int,
    ) -> None:
        self.capacity = capacity
        self.on_job_end: Callable[[Job], None] = lambda _: None
        """Called once for each job, before its reader can see the end."""
        self._runner = runner
        self._layout = layout
        self._cache = PrefixCache(cache_bytes)
        self._scheduler = Scheduler[Continuation](capacity, self._cache, step_tokens)
        self._counts: Counter[str] = Counter()

    @property
    def is_idle(self) -> bool:
        return not (self._scheduler.running or self._scheduler.waiting)

    def add(self, job: Job) -> None:
        """Queues the first reply. The others branch from it once it has read the prompt."""
        self._scheduler.waiting.append(job.unfinished[0])

    def cancel(self, job: Job) -> None:
        for reply in job.unfinished[:]:
            self._end_reply(reply, reply.end("cancelled"))

    def fail(self, job: Job, error: SsmrtError) -> None:
        for reply in job.unfinished:
            self._release(reply)
        job.unfinished.clear()
        self.on_job_end(job)
        # The error's frames would keep the model alive for as long as the request.
        error.__context__ = None
        job.producer.finish(error.with_traceback(None))

    def close(self) -> None:
        """Frees the pools and the cache, whoever still refers to this."""
        self._cache.clear()
        del self._runner

    def step(self) -> None:
        if not (pieces := self._plan()):
            return
        self._counts["steps"] += 1
        try:
            logits = self._runner.run(pieces)
        except InferenceError as error:
            self._isolate(pieces, error)
            return
        row = 0
        for sequence, length, rows in pieces:
            if sequence.slot >= 0:  # or another reply of its job has just failed
                sequence.consumed += length
                self._deliver(cast(Continuation, sequence), logits[row : row + rows])
            row += rows

    def _plan(self) -> list[Piece]:
        for reply, hit in self._scheduler.admit():
            self._start(reply, hit)
        self._collect_masks()
        while victim := self._scheduler.grow():
            self._counts["preemptions"] += 1
            self._remember(victim)
            self._scheduler.preempt(victim)
        return self._scheduler.plan()

    def _start(self, reply: Continuation, hit: Hit | None) -> None:
        job = reply.job
        if job.cached_tokens is None:
            job.cached_tokens = reply.consumed
            self._counts.update(prompt_tokens=len(job.prompt), cached_tokens=reply.consumed)
            if reply.origin is None and self._cache.capacity:
                self._counts.update(cache_lookups=1, cache_hits=int(hit is not None))
        if hit is not None:
            self._load(reply, hit)
        if not reply.private:
            reply.origin = None
        try:
            reply.start_matcher()
        except SsmrtError as error:
            self.fail(job, error)
            return
        if reply.pending == 0:
            known = hit.snapshot.logits if hit and not reply.reads_only else None
            reply.cached_logits = None if known is None else known[None]
            if not reply.paused:
                self._deliver(reply, reply.cached_logits)

    def _collect_masks(self) -> None:
        """Resumes the paused replies whose matchers have answered, after a short wait for them."""
        running = self._scheduler.running
        while paused := {r.matcher: r for r in running if r.paused and r.matcher is not None}:
            asked_at = max(matcher.asked_at or 0 for matcher in paused)
            seconds = asked_at + _MASK_GRACE_SECONDS - time.monotonic()
            if len(paused) == len(running):
                seconds = _MASK_IDLE_SECONDS
            answered = [paused[matcher] for matcher in wait_for_any(paused, seconds)]
            for reply in answered:
                if reply.slot >= 0:  # or another reply of its job has just failed
                    self._resume(reply)
            if not answered:
                return

    def _resume(self, reply: Continuation) -> None:
        try:
            if (last := reply.resume()) is not None:
                self._remember(reply)
                self._end_reply(reply, last, self._state(reply))
            elif reply.pending == 0:
                self._deliver(reply, reply.cached_logits)
        except SsmrtError as error:
            self.fail(reply.job, error)

    def _release(self, reply: Continuation) -> None:
        self._scheduler.release(reply)
        if reply.matcher is not None:
            reply.matcher.close()

    def _isolate(self, pieces: list[Piece], error: InferenceError) -> None:
        """A failed step spoils every state in it. Each starts again alone, to find the cause."""
        replies = [cast(Continuation, p.sequence) for p in pieces if p.sequence.slot >= 0]
        if len(pieces) == len(replies) == 1:
            self.fail(replies[0].job, error)
            return
        for reply in reversed(replies):
            reply.suspect = True
            self._scheduler.preempt(reply)

    def _deliver(self, reply: Continuation, logits: Logits | None) -> None:
        """Acts on a reply whose state has just moved, given the logits that it wanted."""
        try:
            self._score(reply, logits)
            if reply.pending:
                if reply.consumed in reply.marks:
                    self._remember(reply)
            elif reply.reads_only:
                self._end_reading(reply)
            else:
                assert logits is not None
                self._hand_over(reply, reply.extend(logits[-1]), lambda: logits[-1])
        except SsmrtError as error:
            self.fail(reply.job, error)

    def _score(self, reply: Continuation, logits: Logits | None) -> None:
        if reply.scored is not None and logits is not None:
            reply.job.score(logits, reply.scored)
            reply.scored += len(logits)

    def _end_reading(self, first: Continuation) -> None:
        self._remember(first)
        state = self._state(first)
        for reply in first.job.unfinished[:]:
            self._end_reply(reply, reply.end("length"), state)

    def _hand_over(self, reply: Continuation, chunk: Chunk, logits: _FetchLogits) -> None:
        """Acts on a reply that has just drawn the token of `chunk`."""
        job, is_first = reply.job, reply.drawn == 1
        reply.scored, reply.suspect = None, False
        self._counts["generated_tokens"] += 1
        if chunk.finish_reason is None:
            job.producer.put(chunk)
        if is_first and reply.index == 0 and job.sampling.n > 1:
            self._branch(reply, logits)
        if is_first or reply.marks or chunk.finish_reason is not None:
            self._remember(reply, logits)
        if chunk.finish_reason is not None:
            self._end_reply(reply, chunk, self._state(reply))

    def _branch(self, first: Continuation, logits: _FetchLogits) -> None:
        origin = self._snapshot(first, logits())
        for reply in reversed(first.job.unfinished[1:]):
            reply.origin, reply.private = origin, first.private
            self._scheduler.waiting.appendleft(reply)

    def _end_reply(self, reply: Continuation, chunk: Chunk, state: State | None = None) -> None:
        job, usage = reply.job, None
        self._release(reply)
        job.unfinished.remove(reply)
        if not job.unfinished:
            usage = Usage(len(job.prompt), job.drawn, job.cached_tokens or 0)
            self.on_job_end(job)
        job.producer.put(dataclasses.replace(chunk, state=state, usage=usage))
        if not job.unfinished:
            job.producer.finish()

    def _remember(self, reply: Continuation, logits: _FetchLogits = lambda: None) -> None:
        """Puts the state in the prefix cache, if it was asked for here or has come far enough."""
        is_marked = reply.consumed in reply.marks
        reply.marks.discard(reply.consumed)
        if is_marked or self._scheduler.worth_saving(reply, reply.consumed, reply.saved):
            snapshot = self._snapshot(reply, logits())
            # An overflow can spoil the keys of earlier tokens, which other prompts would reuse
            # from a snapshot that can be cut short. A sampled token shows that there was none.
            is_unchecked = snapshot.slot is None and not reply.drawn
            if not is_unchecked or has_finite_pages(snapshot, self._layout):
                self._cache.add(snapshot)
            reply.saved = reply.consumed

    def _state(self, reply: Continuation) -> State | None:
        if not reply.job.keep_state:
            return None
        fingerprint = reply.job.metadata.fingerprint
        snapshot = self._snapshot(reply, on_host=True)
        state = to_state(snapshot, reply.tokens[-1], self._layout, fingerprint)
        if not all(np.isfinite(tensor).all() for tensor in state.tensors.values()):
            raise InferenceError(
                "the model's state is not finite; if it is an fp16 export, try bf16 or fp32"
            )
        return state

    def _snapshot(
        self, reply: Continuation, logits: Logits | None = None, *, on_host: bool = False
    ) -> Snapshot:
        self._settle()
        footprint, length, slot = self.capacity.footprint, reply.consumed, None
        if footprint.slot_bytes and length:
            slots = self._runner.slots
            slot = slots.read([reply.slot])[0] if on_host else slots.keep(reply.slot)
        unsaved = reply.pages[len(reply.saved_pages) : footprint.pages_for(length)]
        pages = reply.saved_pages + self._runner.pages.read(unsaved)
        reply.saved_pages = pages[: length // footprint.page_size]
        logits = None if logits is None else logits.copy()
        return Snapshot(reply.key(length), slot, pages, logits, reply.scope)

    def _settle(self) -> None:
        """Waits until the pools may be read."""

    def _load(self, reply: Continuation, hit: Hit) -> None:
        footprint = self.capacity.footprint
        if hit.snapshot.slot is not None:
            self._runner.slots.restore(reply.slot, hit.snapshot.slot)
        pages = hit.snapshot.pages[: footprint.pages_for(hit.length)]
        self._runner.pages.write(reply.pages[: len(pages)], pages)
        reply.saved_pages = pages[: hit.length // footprint.page_size]

    def statistics(self, open_jobs: int) -> Statistics:
        running, counts = tuple(self._scheduler.running), self._counts
        return Statistics(
            running=len(running),
            waiting=max(0, open_jobs - len({reply.job for reply in running})),
            slots=self.capacity.slots,
            pages=self.capacity.pages,
            pages_used=self.capacity.pages - len(self._scheduler.free_pages),
            cache_bytes=self._cache.nbytes,
            cache_entries=len(self._cache),
            steps=counts["steps"],
            prompt_tokens=counts["prompt_tokens"],
            cached_tokens=counts["cached_tokens"],
            generated_tokens=counts["generated_tokens"],
            cache_lookups=counts["cache_lookups"],
            cache_hits=counts["cache_hits"],
            preemptions=counts["preemptions"],
        )
