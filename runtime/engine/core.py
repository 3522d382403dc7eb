"""Continuous batching. Each step is: schedule, run the model and sample, process the outputs.

On a GPU one step stays in flight. While every sequence decodes and none joins, the next step is
submitted before the last one's tokens have been read, so the GPU never waits for Python. If a
sequence then hits an end token or a stop string, its state includes that token too.
"""

import dataclasses
import time
from collections import Counter
from collections.abc import Callable
from typing import cast

import numpy as np

from ssmrt.runtime.engine.cache.capacity import Capacity
from ssmrt.runtime.engine.cache.prefix_cache import Hit, PrefixCache, Snapshot
from ssmrt.runtime.engine.cache.saved_state import has_finite_pages, to_state
from ssmrt.runtime.engine.runners.base import ModelRunner, Sample, Step, StepInput
from ssmrt.runtime.engine.sampling.grammar import wait_for_any
from ssmrt.runtime.engine.sampling.reference import Floats
from ssmrt.runtime.engine.scheduler import ScheduledChunk, Scheduler
from ssmrt.runtime.engine.sequence import Sequence, SequenceGroup
from ssmrt.runtime.errors import InferenceError, SsmrtError
from ssmrt.runtime.format.signature import PackedLayout
from ssmrt.runtime.types.limits import Statistics
from ssmrt.runtime.types.results import Chunk, Usage
from ssmrt.runtime.types.state import State

_FetchLogits = Callable[[], Floats | None]
"""The row that a token was sampled from, if it can still be had."""

# A step is held up for a mask until this long after it was asked for. Most take far less.
_MASK_GRACE_SECONDS = 0.002
# With nothing else to run the wait is longer, but new requests must still be noticed.
_MASK_IDLE_SECONDS = 0.005


@dataclasses.dataclass
class _Submitted:
    """A step from when it is submitted until its outputs have been processed."""

    chunks: list[ScheduledChunk]
    sampling: dict[Sequence, int]
    """The sequences that sample a token, each with the number of its chunk."""
    may_be_followed: bool
    """Whether the next step may be submitted before this one's tokens are known."""
    step: Step | str
    """Or why it did not start. The error itself would tie this to the frames that raised it."""


class EngineCore:
    """All the requests of one model. One thread calls everything here but `statistics`."""

    def __init__(
        self,
        runner: ModelRunner,
        layout: PackedLayout,
        capacity: Capacity,
        cache_bytes: int,
        step_tokens: int,
    ) -> None:
        self.capacity = capacity
        self.on_group_end: Callable[[SequenceGroup], None] = lambda _: None
        """Called once for each group, before its reader can see the end."""
        self.output_widths = runner.output_widths
        self._runner = runner
        self._in_flight: _Submitted | None = None
        self._layout = layout
        self._cache = PrefixCache(cache_bytes)
        self._scheduler = Scheduler[Sequence](capacity, self._cache, step_tokens)
        self._counts: Counter[str] = Counter()

    @property
    def is_idle(self) -> bool:
        return not (self._in_flight or self._scheduler.running or self._scheduler.waiting)

    def add(self, group: SequenceGroup) -> None:
        """Queues the first sequence. The others fork from it after its prefill."""
        self._scheduler.waiting.append(group.unfinished[0])

    def cancel(self, group: SequenceGroup) -> None:
        for sequence in group.unfinished[:]:
            self._end_sequence(sequence, sequence.end("cancelled"))

    def fail(self, group: SequenceGroup, error: SsmrtError) -> None:
        for sequence in group.unfinished:
            self._release(sequence)
        group.unfinished.clear()
        self.on_group_end(group)
        # The error's frames would keep the model alive for as long as the request.
        error.__context__ = None
        group.producer.finish(error.with_traceback(None))

    def close(self) -> None:
        """Frees the pools and the cache, whoever still refers to this."""
        self._in_flight = None
        self._cache.clear()
        del self._runner

    def step(self) -> None:
        """With a runner of depth 1, a call either submits a step or finishes the one in flight."""
        current, self._in_flight = self._in_flight, None
        if current is None:
            if not (chunks := self._schedule()):
                return
            current = self._submit(chunks)
            if self._runner.depth:  # requests that arrive meanwhile decide whether to run ahead
                self._in_flight = current
                return
        else:
            self._in_flight = self._submit_next(current)
        self._finish(current)

    def _schedule(self) -> list[ScheduledChunk]:
        for sequence, hit in self._scheduler.admit():
            self._start(sequence, hit)
        self._collect_masks()
        while victim := self._scheduler.grow():
            self._counts["preemptions"] += 1
            self._cache_state(victim)
            self._scheduler.preempt(victim)
        return self._scheduler.schedule()

    def _submit(self, chunks: list[ScheduledChunk]) -> _Submitted:
        sequences = [cast(Sequence, chunk.sequence) for chunk in chunks]
        sampling = {
            sequence: at
            for at, sequence in enumerate(sequences)
            if chunks[at].length == sequence.pending and not sequence.prefill_only
        }
        params = [s.sampling_params() if s in sampling else None for s in sequences]
        outputs = {s.group.output for s in sequences if s.scored is not None}
        is_steady = self._runner.depth > 0 and len(sampling) == len(self._scheduler.running)
        is_steady = is_steady and all(map(self._may_run_ahead, sampling))
        return _Submitted(
            chunks, sampling, is_steady, self._run(StepInput(chunks, params, outputs))
        )

    def _may_run_ahead(self, sequence: Sequence) -> bool:
        """Not if the state after its prompt is to be cached: the next step would overwrite it."""
        return sequence.may_run_ahead and (
            sequence.generated > 0
            or not self._scheduler.worth_saving(sequence, sequence.goal, sequence.saved)
        )

    def _submit_next(self, last: _Submitted) -> _Submitted | None:
        """Submits a decode step on the tokens that `last` is still sampling, if possible."""
        scheduler = self._scheduler
        if not last.may_be_followed or isinstance(last.step, str):
            return None
        if (scheduler.waiting and scheduler.free_slots) or any(s.paused for s in last.sampling):
            return None
        going_on = [
            s for s in last.sampling if s.slot >= 0 and s.generated + 1 != s.group.max_tokens
        ]
        if not going_on or not scheduler.grow_ahead(going_on):
            return None
        chunks = [ScheduledChunk(sequence, 1, 1) for sequence in going_on]
        params = [sequence.sampling_params() for sequence in going_on]
        step = self._run(StepInput(chunks, params, previous=[last.sampling[s] for s in going_on]))
        return _Submitted(chunks, {s: at for at, s in enumerate(going_on)}, True, step)

    def _run(self, step: StepInput) -> Step | str:
        self._counts["steps"] += 1
        try:
            return self._runner.submit(step)
        except InferenceError as error:
            return str(error)

    def _finish(self, submitted: _Submitted) -> None:
        step = submitted.step
        try:
            if isinstance(step, str):
                raise InferenceError(step)
            samples = step.wait()
        except InferenceError as error:
            self._in_flight = None  # it ran on the same spoilt state
            self._isolate(submitted.chunks, error)
            return
        end = 0
        for (data, length, rows), sample in zip(submitted.chunks, samples, strict=True):
            sequence, end = cast(Sequence, data), end + rows
            if sequence.slot < 0:  # it has ended since the step was submitted
                continue
            sequence.computed += length
            try:
                if rows and sequence.scored is not None:
                    sequence.group.score(
                        step.read(sequence.group.output, end - rows, rows), sequence.scored
                    )
                    sequence.scored += rows
                if sequence.paused:  # a grammar took over while this ran ahead, so sample again
                    sequence.cached_logits = step.read("logits", end - 1, 1)[0]
                elif sequence in submitted.sampling:
                    self._take_sample(sequence, sample, step, end - 1)
                elif not sequence.pending:
                    self._end_prefill_only(sequence)
                elif sequence.computed in sequence.snapshot_points:
                    self._cache_state(sequence)
            except SsmrtError as error:
                self.fail(sequence.group, error)

    def _take_sample(self, sequence: Sequence, sample: Sample, step: Step, row: int) -> None:
        chunk, ahead = sequence.append(sample), self._in_flight
        if chunk.finish_reason is not None and ahead is not None and sequence in ahead.sampling:
            sequence.computed += 1
            sequence.private |= isinstance(ahead.step, str)  # never cache spoilt state
        self._emit(sequence, chunk, lambda: None if ahead else step.read("logits", row, 1)[0])

    def _start(self, sequence: Sequence, hit: Hit | None) -> None:
        group = sequence.group
        if group.cached_tokens is None:
            group.cached_tokens = sequence.computed
            self._counts.update(prompt_tokens=len(group.prompt), cached_tokens=sequence.computed)
            if sequence.origin is None and sequence.base is None and self._cache.capacity:
                self._counts.update(cache_lookups=1, cache_hits=int(hit is not None))
        if hit is not None:
            self._load(sequence, hit)
        if not sequence.private:
            sequence.origin = None
        try:
            sequence.begin()
        except SsmrtError as error:
            self.fail(group, error)
            return
        if sequence.pending == 0:
            sequence.cached_logits = hit.snapshot.logits if hit else None
            if not sequence.paused:
                self._continue_from_cache(sequence)

    def _collect_masks(self) -> None:
        """Resumes the paused sequences whose matchers have answered, after a short wait."""
        running = self._scheduler.running
        while paused := {r.matcher: r for r in running if r.paused and r.matcher is not None}:
            asked_at = max(matcher.asked_at or 0 for matcher in paused)
            seconds = asked_at + _MASK_GRACE_SECONDS - time.monotonic()
            if len(paused) == len(running):
                seconds = _MASK_IDLE_SECONDS
            answered = [paused[matcher] for matcher in wait_for_any(paused, seconds)]
            for sequence in answered:
                if sequence.slot >= 0:  # or another sequence of its group has just failed
                    self._resume(sequence)
            if not answered:
                return

    def _resume(self, sequence: Sequence) -> None:
        try:
            if (last := sequence.resume()) is not None:
                self._cache_state(sequence)
                self._end_sequence(sequence, last, self._state(sequence))
            elif sequence.pending == 0:
                self._continue_from_cache(sequence)
        except SsmrtError as error:
            self.fail(sequence.group, error)

    def _release(self, sequence: Sequence) -> None:
        self._scheduler.release(sequence)
        sequence.stop_matcher()

    def _isolate(self, chunks: list[ScheduledChunk], error: InferenceError) -> None:
        """A failed step spoils every state in it. Each starts again alone, to find the cause."""
        sequences = [cast(Sequence, c.sequence) for c in chunks if c.sequence.slot >= 0]
        if len(chunks) == len(sequences) == 1:
            self.fail(sequences[0].group, error)
            return
        for sequence in reversed(sequences):
            sequence.suspect = True
            self._scheduler.preempt(sequence)

    def _continue_from_cache(self, sequence: Sequence) -> None:
        """For a sequence whose whole prompt was cached, which needs no step for its first token."""
        try:
            if sequence.prefill_only:
                self._end_prefill_only(sequence)
                return
            logits, sequence.cached_logits = sequence.cached_logits, None
            assert logits is not None
            sample = self._runner.sample(logits, sequence.sampling_params(), sequence.computed)
            self._emit(sequence, sequence.append(sample), lambda: logits)
        except SsmrtError as error:
            self.fail(sequence.group, error)

    def _end_prefill_only(self, first: Sequence) -> None:
        self._cache_state(first)
        state = self._state(first)
        for sequence in first.group.unfinished[:]:
            self._end_sequence(sequence, sequence.end("length"), state)

    def _emit(self, sequence: Sequence, chunk: Chunk, logits: _FetchLogits) -> None:
        """Gives the reader a sequence's new token, and forks, caches or ends the sequence."""
        group, is_first = sequence.group, sequence.generated == 1
        sequence.scored, sequence.suspect = None, False
        self._counts["generated_tokens"] += 1
        if chunk.finish_reason is None:
            group.producer.put(chunk)
        if is_first and sequence.index == 0 and group.sampling.n > 1:
            self._fork(sequence, logits)
        if is_first or sequence.snapshot_points or chunk.finish_reason is not None:
            self._cache_state(sequence, logits)
        if chunk.finish_reason is not None:
            self._end_sequence(sequence, chunk, self._state(sequence))

    def _fork(self, first: Sequence, logits: _FetchLogits) -> None:
        origin = self._snapshot(first, logits())
        for sequence in reversed(first.group.unfinished[1:]):
            sequence.origin, sequence.private = origin, first.private
            self._scheduler.waiting.appendleft(sequence)

    def _end_sequence(self, sequence: Sequence, chunk: Chunk, state: State | None = None) -> None:
        group, usage = sequence.group, None
        self._release(sequence)
        group.unfinished.remove(sequence)
        if not group.unfinished:
            cached = group.cached_tokens or 0
            usage = Usage(len(group.prompt), group.generated, cached, group.reasoning_tokens)
            self.on_group_end(group)
        group.producer.put(dataclasses.replace(chunk, state=state, usage=usage))
        if not group.unfinished:
            group.producer.finish()

    def _cache_state(self, sequence: Sequence, logits: _FetchLogits = lambda: None) -> None:
        """Puts the state in the prefix cache, if it was asked for here or has come far enough."""
        is_marked = sequence.computed in sequence.snapshot_points
        sequence.snapshot_points.discard(sequence.computed)
        if is_marked or self._scheduler.worth_saving(sequence, sequence.computed, sequence.saved):
            snapshot = self._snapshot(sequence, logits())
            # An overflow can spoil the keys of earlier tokens, which other prompts would reuse
            # from a snapshot that can be cut short. A sampled token shows that there was none.
            is_unchecked = snapshot.slot is None and not sequence.generated
            if not is_unchecked or has_finite_pages(snapshot, self._layout):
                self._cache.add(snapshot)
            sequence.saved = sequence.computed

    def _state(self, sequence: Sequence) -> State | None:
        if not sequence.group.keep_state:
            return None
        fingerprint = sequence.group.metadata.fingerprint
        snapshot = self._snapshot(sequence, on_host=True)
        state = to_state(snapshot, sequence.tokens[-1], self._layout, fingerprint)
        if not all(np.isfinite(tensor).all() for tensor in state.tensors.values()):
            raise InferenceError(
                "the model's state is not finite; if it is an fp16 export, try bf16 or fp32"
            )
        return dataclasses.replace(state, chat=sequence.conversation())

    def _snapshot(
        self, sequence: Sequence, logits: Floats | None = None, *, on_host: bool = False
    ) -> Snapshot:
        footprint, length, slot = self.capacity.footprint, sequence.computed, None
        if footprint.slot_bytes and length:
            runner = self._runner
            slot = (
                runner.slots.read([sequence.slot])[0]
                if on_host
                else runner.save_slot(sequence.slot)
            )
        unsaved = sequence.pages[len(sequence.saved_pages) : footprint.pages_for(length)]
        pages = sequence.saved_pages + self._runner.pages.read(unsaved)
        sequence.saved_pages = pages[: length // footprint.page_size]
        return Snapshot(sequence.key(length), slot, pages, logits, sequence.scope)

    def _load(self, sequence: Sequence, hit: Hit) -> None:
        footprint = self.capacity.footprint
        if hit.snapshot.slot is not None:
            self._runner.restore_slot(sequence.slot, hit.snapshot.slot)
        pages = hit.snapshot.pages[: footprint.pages_for(hit.length)]
        self._runner.pages.write(sequence.pages[: len(pages)], pages)
        sequence.saved_pages = pages[: hit.length // footprint.page_size]

    def statistics(self, open_requests: int) -> Statistics:
        running, counts = tuple(self._scheduler.running), self._counts
        return Statistics(
            running=len(running),
            waiting=max(0, open_requests - len({sequence.group for sequence in running})),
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
