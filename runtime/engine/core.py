"""Continuous batching. A step is: schedule, run the model, sample, and process the outputs.

On a GPU, steps overlap. The next forward pass is submitted before this step's tokens have been
read, and takes them from the GPU's memory. While it runs, Python processes those tokens, and only
then says how to sample the next ones. So penalties and masks, which depend on the last token, never
leave the GPU idle. If a sequence hits an end token or a stop string, its state includes that token.

Drafts depend on the last token too, and decide where the step after them starts. A step that
verifies drafts therefore overlaps neither of its neighbours.
"""

import dataclasses
import time
from collections import Counter
from collections.abc import Callable

from ssmrt.runtime.engine.cache.capacity import Capacity
from ssmrt.runtime.engine.cache.prefix_cache import Hit, PrefixCache, Snapshot
from ssmrt.runtime.engine.cache.snapshots import Snapshots
from ssmrt.runtime.engine.runners.base import ModelRunner, Sample, Step, StepInput
from ssmrt.runtime.engine.sampling.grammar import wait_for_any
from ssmrt.runtime.engine.sampling.params import SamplingParams
from ssmrt.runtime.engine.scheduler import ScheduledChunk, Scheduler
from ssmrt.runtime.engine.sequence import Outcome, Sequence, SequenceGroup
from ssmrt.runtime.engine.speculation.speculator import Speculator
from ssmrt.runtime.engine.speculation.step_costs import StepCosts
from ssmrt.runtime.errors import InferenceError, SsmrtError
from ssmrt.runtime.format.signature import PackedLayout
from ssmrt.runtime.native.binding import NOT_SAMPLED
from ssmrt.runtime.types.limits import Statistics
from ssmrt.runtime.types.results import Chunk, Usage
from ssmrt.runtime.types.state import State

# A step is held up for a mask until this long after it was asked for, or this share of a long
# step. Most take far less, but on a CPU the masks of a large batch queue for its cores.
_MASK_GRACE_SECONDS, _MASK_GRACE_SHARE = 0.002, 0.15
# With nothing else to run the wait is longer, but new requests must still be noticed.
_MASK_IDLE_SECONDS = 0.005
# In a batch this small, a mask comes sooner than a step that forced tokens would make needless.
_FEW_SEQUENCES = 4


@dataclasses.dataclass
class _Submitted:
    """A step from when its forward pass is submitted until its outputs have been processed."""

    chunks: list[ScheduledChunk[Sequence]]
    outputs: set[str]
    step: Step
    started: float
    snapshots: dict[Sequence, Snapshot] = dataclasses.field(default_factory=dict)
    """Copies of the states that it leaves, made before the next step overwrites them."""
    sampled: dict[Sequence, int] = dataclasses.field(default_factory=dict)
    """The sequences for which it samples, each with the number of its chunk."""
    may_be_followed: bool = True
    """Whether the next step may be submitted before this one's tokens are known."""


class EngineCore:
    """All the requests of one model. One thread calls everything here but `statistics`."""

    def __init__(
        self,
        runner: ModelRunner,
        layout: PackedLayout,
        capacity: Capacity,
        cache_bytes: int,
        step_tokens: int,
        speculator: Speculator | None = None,
    ) -> None:
        self.capacity = capacity
        self.on_group_end: Callable[[SequenceGroup], None] = lambda _: None
        """Called once for each group, before its reader can see the end."""
        self.output_widths = runner.output_widths
        self._runner = runner
        self._in_flight: _Submitted | None = None
        self._cache = PrefixCache(cache_bytes)
        self._scheduler = Scheduler[Sequence](capacity, self._cache, step_tokens)
        self._snapshots = Snapshots(
            runner, layout, capacity.footprint, self._cache, self._scheduler
        )
        self._speculator = speculator or Speculator(0, StepCosts(0))
        self._counts: Counter[str] = Counter()
        self._generated_tokens = 0

    @property
    def is_idle(self) -> bool:
        return not (self._in_flight or self._scheduler.running or self._scheduler.waiting)

    def add(self, group: SequenceGroup) -> None:
        """Queues the first sequence. The others fork from it after its prefill."""
        first, *first.forks = group.unfinished
        self._scheduler.waiting.append(first)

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
        del self._runner, self._snapshots, self._speculator

    def step(self) -> None:
        """On a GPU, a call starts one step and finishes the one before. Elsewhere it runs one."""
        last, self._in_flight = self._in_flight, None
        self._submit(behind=last)
        if last is not None:
            self._finish(last)
        if self._in_flight is not None:
            self._sample(self._in_flight)
        if self._in_flight is not None and not self._runner.depth:
            last, self._in_flight = self._in_flight, None
            self._finish(last)

    # ---- Schedule and submit

    def _submit(self, behind: _Submitted | None) -> None:
        """Starts the next forward pass, unless it has to wait for the tokens of `behind`."""
        started = time.perf_counter()
        continuing = {} if behind is None else self._continuing(behind)
        if continuing is None or not (chunks := self._schedule(continuing, behind)):
            return
        if behind is None:
            chunks = self._speculator.add_drafts(chunks, self._scheduler)
        outputs = {c.sequence.group.output for c in chunks if c.output_rows}
        outputs.update(self._speculator.outputs(len(self._scheduler.running)))
        self._counts["steps"] += 1
        try:
            step = self._runner.submit(StepInput(chunks, outputs, continuing if behind else None))
            self._in_flight = submitted = _Submitted(chunks, outputs, step, started)
            for sequence, start, length, _, _ in chunks:
                sequence.computed = start + length
                if sequence.snapshot_points or sequence.computed == len(sequence.group.prompt):
                    taken = len(submitted.snapshots) + (len(behind.snapshots) if behind else 0)
                    if snapshot := self._snapshots.take_after_step(sequence, taken):
                        submitted.snapshots[sequence] = snapshot
        except InferenceError as error:
            self._isolate(chunks, error)

    def _continuing(self, last: _Submitted) -> dict[Sequence, int] | None:
        """The sequences that go on from the tokens that `last` samples. None to wait for those."""
        if not last.may_be_followed:
            return None
        continuing = {
            sequence: chunk
            for sequence, chunk in last.sampled.items()
            if sequence.slot >= 0 and sequence.generated + 1 != sequence.group.max_tokens
        }
        is_steady = 0 < len(continuing) == len(self._scheduler.running)
        return None if is_steady and self._speculator.wants_to_draft(continuing) else continuing

    def _schedule(
        self, continuing: dict[Sequence, int], behind: _Submitted | None
    ) -> list[ScheduledChunk[Sequence]]:
        for sequence, hit in self._scheduler.admit():
            self._start(sequence, hit)
        self._collect_masks(may_idle=behind is None)
        while victim := self._scheduler.grow(continuing):
            if behind is not None:  # the victim's state can be saved only between two tokens
                return []
            self._counts["preemptions"] += 1
            self._snapshots.save(victim)
            self._scheduler.preempt(victim)
        return self._scheduler.schedule(continuing)

    # ---- Sample

    def _sample(self, submitted: _Submitted) -> None:
        """Every earlier token has been processed by now, so each sequence knows its next rules."""
        samplings, sampled = list[SamplingParams | None](), submitted.sampled
        is_read = bool(submitted.snapshots or submitted.outputs - {"logits"})
        is_few = len(submitted.chunks) <= _FEW_SEQUENCES
        for sequence, start, length, _, drafts in submitted.chunks:
            params = None
            if sequence.awaits_token(start + length):
                if sequence.paused:  # its mask is late, so it will be sampled from its logits
                    is_read = True
                else:
                    params, sampled[sequence] = sequence.sampling_params(), len(samplings)
            samplings.append(params)
            may_force = is_few and sequence.matcher is not None and sequence.matcher.has_forced
            if drafts or may_force or sequence.scored is not None or sequence.group.keep_state:
                submitted.may_be_followed = False
        try:
            submitted.step.sample(samplings)
            if is_read and submitted.may_be_followed:
                submitted.step.keep()
        except InferenceError as error:
            self._isolate(submitted.chunks, error)

    # ---- Process the outputs

    def _finish(self, submitted: _Submitted) -> None:
        step, chunks = submitted.step, submitted.chunks
        try:
            samples = step.wait()
        except InferenceError as error:
            self._cache.clear()  # it may hold copies that were queued behind this step
            self._isolate(chunks + (self._in_flight.chunks if self._in_flight else []), error)
            return
        row = first = 0
        for chunk in chunks:
            sequence, _, _, rows, drafts = chunk
            only_decodes = sequence.generated and not (drafts or sequence.snapshot_points)
            try:
                if sequence.slot < 0:  # it has ended since the step was submitted
                    pass
                elif not (only_decodes and sequence in submitted.sampled):
                    self._process(chunk, submitted, row, samples[first : first + 1 + len(drafts)])
                elif self._emit(sequence, samples[first]) and sequence.forced_tokens:
                    self._advance(sequence)
            except SsmrtError as error:
                self.fail(sequence.group, error)
            row, first = row + rows, first + 1 + len(drafts)
        self._counts["draft_tokens"] += first - len(chunks)
        self._collect_masks(step_seconds=time.perf_counter() - submitted.started)
        now = time.perf_counter()
        self._speculator.observe(chunks, step, submitted.outputs, now - submitted.started)
        if self._in_flight is not None:
            self._in_flight.started = now

    def _process(
        self,
        chunk: ScheduledChunk[Sequence],
        submitted: _Submitted,
        row: int,
        samples: list[Sample],
    ) -> None:
        """For a chunk that gives more, or less, than one sample. `row` is its first output row."""
        sequence, start, length, rows, drafts = chunk
        step, end, last_row = submitted.step, start + length, row + rows - len(samples)
        if rows and sequence.scored is not None:
            sequence.group.score(step.read(sequence.group.output, row, rows), sequence.scored)
            sequence.scored += rows
        awaits_token, snapshot = sequence.awaits_token(end), submitted.snapshots.get(sequence)
        if snapshot is not None and awaits_token and not sequence.generated:
            snapshot = dataclasses.replace(snapshot, logits=step.read("logits", last_row, 1)[0])
            self._fork(sequence, snapshot)
        self._snapshots.share(sequence, snapshot, end)
        if awaits_token:
            outcomes: list[Outcome] = [sample for sample in samples if sample[0] != NOT_SAMPLED]
            if unmasked := len(samples) - len(outcomes):  # each is sampled when its mask comes
                outcomes.extend(step.read("logits", last_row + len(outcomes), unmasked))
            sequence.expect(drafts, outcomes)
            self._advance(sequence)
        elif sequence.prefill_only and end == sequence.goal:
            self._end_prefill_only(sequence)

    def _advance(self, sequence: Sequence) -> None:
        """Gives a sequence every token that needs no further step."""
        while not sequence.paused:
            computed = sequence.computed
            if (outcome := sequence.next_outcome()) is None:
                return
            self._counts["accepted_draft_tokens"] += sequence.computed - computed
            if not isinstance(outcome, tuple):
                params = sequence.sampling_params()
                outcome = self._runner.sample(outcome, params, len(sequence.tokens))
            if not self._emit(sequence, outcome):
                return

    def _emit(self, sequence: Sequence, sample: Sample) -> bool:
        """Gives the sequence and its reader one token. Returns whether the reply goes on."""
        chunk = sequence.append(sample)
        sequence.scored, sequence.suspect = None, False
        self._generated_tokens += 1
        if chunk.finish_reason is not None:
            self._end_reply(sequence, chunk)
            return False
        sequence.group.producer.put(chunk)
        return True

    def _collect_masks(self, *, step_seconds: float = 0, may_idle: bool = False) -> None:
        """Resumes the paused sequences whose matchers have answered, after a short wait."""
        running = self._scheduler.running
        grace = max(_MASK_GRACE_SECONDS, _MASK_GRACE_SHARE * step_seconds)
        while paused := {s.matcher: s for s in running if s.paused and s.matcher is not None}:
            asked_at = max((m.asked_at or 0) if s.generated else 0 for m, s in paused.items())
            seconds = asked_at + grace - time.monotonic()
            if may_idle and len(paused) == len(running):
                seconds = _MASK_IDLE_SECONDS
            answered = [paused[matcher] for matcher in wait_for_any(paused, seconds)]
            for sequence in answered:
                if sequence.slot >= 0:  # or another sequence of its group has just failed
                    self._resume(sequence)
            if not answered:
                return

    def _resume(self, sequence: Sequence) -> None:
        try:
            if (last := sequence.resume()) is None:
                self._advance(sequence)
            else:
                self._fork(sequence, None)
                self._end_reply(sequence, last)
        except SsmrtError as error:
            self.fail(sequence.group, error)

    # ---- A sequence's start and end

    def _start(self, sequence: Sequence, hit: Hit | None) -> None:
        group = sequence.group
        if group.cached_tokens is None:
            group.cached_tokens = sequence.computed
            self._counts.update(prompt_tokens=len(group.prompt), cached_tokens=sequence.computed)
            if sequence.origin is None and sequence.base is None and self._cache.capacity:
                self._counts.update(cache_lookups=1, cache_hits=int(hit is not None))
        if hit is not None:
            self._snapshots.load(sequence, hit)
        if not sequence.private:
            sequence.origin = None
        sequence.outcomes.clear()
        try:
            sequence.begin()
            if sequence.pending == 0 and sequence.prefill_only:
                self._end_prefill_only(sequence)
            elif sequence.pending == 0:  # all of its prompt was cached, with the logits after it
                assert hit is not None and hit.snapshot.logits is not None
                self._fork(sequence, hit.snapshot)
                sequence.expect((), [hit.snapshot.logits])
                self._advance(sequence)
        except SsmrtError as error:
            self.fail(group, error)

    def _fork(self, first: Sequence, origin: Snapshot | None) -> None:
        while first.forks:
            sequence = first.forks.pop()
            sequence.origin, sequence.private = origin, first.private
            self._scheduler.waiting.appendleft(sequence)

    def _end_prefill_only(self, first: Sequence) -> None:
        self._snapshots.save(first)
        state = self._snapshots.state(first)
        for sequence in first.group.unfinished[:]:
            self._end_sequence(sequence, sequence.end("length"), state)

    def _end_reply(self, sequence: Sequence, last: Chunk) -> None:
        self._snapshots.save(sequence)
        self._end_sequence(sequence, last, self._snapshots.state(sequence))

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

    def _release(self, sequence: Sequence) -> None:
        self._scheduler.release(sequence)
        sequence.stop_matcher()

    def _isolate(self, chunks: list[ScheduledChunk[Sequence]], error: InferenceError) -> None:
        """A failed step spoils every state in it. Each starts again alone, to find the cause."""
        self._in_flight = None
        spoilt = dict.fromkeys(chunk.sequence for chunk in chunks)
        running = [sequence for sequence in spoilt if sequence.slot >= 0]
        if len(spoilt) == len(running) == 1:
            self.fail(running[0].group, error)
            return
        for sequence in reversed(running):
            sequence.suspect = True
            self._scheduler.preempt(sequence)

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
            generated_tokens=self._generated_tokens,
            cache_lookups=counts["cache_lookups"],
            cache_hits=counts["cache_hits"],
            preemptions=counts["preemptions"],
            draft_tokens=counts["draft_tokens"],
            accepted_draft_tokens=counts["accepted_draft_tokens"],
        )
