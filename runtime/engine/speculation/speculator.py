"""Chooses each step's drafts: those that give the most tokens per second, which may be none.

Every draft has an estimated chance of being accepted, and every size of step a measured cost. The
likeliest drafts of all the sequences go in first, for as long as they raise the step's rate.
"""

import collections.abc
import time
from collections import Counter
from collections.abc import Collection, Mapping

from ssmrt.runtime.engine.runners.base import Step
from ssmrt.runtime.engine.scheduler import ScheduledChunk, Scheduler
from ssmrt.runtime.engine.sequence import Sequence
from ssmrt.runtime.engine.speculation.acceptance import Proposal
from ssmrt.runtime.engine.speculation.head import PredictionHead
from ssmrt.runtime.engine.speculation.step_costs import StepCosts

# Drafts must promise this much over plain steps, since estimates flatter what is chosen by them.
# Breaking off overlapped steps needs more, as the GPU then idles once more than is measured.
_LEAST_GAIN, _LEAST_GAIN_TO_INTERRUPT = 1.15, 1.4
# After a search that finds nothing worth verifying, it does nothing for long enough that searching
# takes at most this share of the time. That matters where a step takes under a millisecond.
_SEARCH_SHARE, _MOST_RESTING_STEPS = 0.005, 128


class Speculator:
    """`most` is the most drafts for a sequence in one step; with 0 this does nothing."""

    def __init__(self, most: int, costs: StepCosts, head: PredictionHead | None = None) -> None:
        self._most, self._costs, self._head = most, costs, head
        self._resting_steps = self._next_rest = 0
        self._uncounted_seconds = 0.0
        """Those of the head or of a vain search, in the current step. Its cost omits them."""

    def wants_to_draft(self, sequences: Collection[Sequence]) -> bool:
        """Whether to wait for the step in flight, as drafts must follow the tokens it samples."""
        if self._resting_steps or not self._most:
            return False
        started = time.perf_counter()
        if self._costs.seconds(len(sequences)) is None:
            return False
        if self._head_depth(len(sequences)):
            return True
        chances = {s: s.lookup.propose(self._most + 1).chances[1:] for s in sequences}
        if self._choose(chances, len(sequences), _LEAST_GAIN_TO_INTERRUPT):
            return True
        self._rest(started, len(sequences))
        return False

    def add_drafts(
        self, chunks: list[ScheduledChunk[Sequence]], scheduler: Scheduler[Sequence]
    ) -> list[ScheduledChunk[Sequence]]:
        """For a step that has no other in flight before it."""
        if not self._most:
            return chunks
        guesses = {} if self._resting_steps else self._guesses(chunks, scheduler)
        for at, chunk in enumerate(chunks):
            drafts = guesses.get(chunk.sequence, ())
            if forced := chunk.sequence.forced_tokens:
                drafts = list(forced)[: self._room(chunk, scheduler)]
            if drafts:
                rows = chunk.output_rows + len(drafts)
                chunks[at] = chunk._replace(output_rows=rows, drafts=drafts)
        return chunks

    def outputs(self, sequences: int) -> tuple[str, ...]:
        """What it needs of the next step, while this many sequences run."""
        if self._head is None or self._resting_steps or not self._head_depth(sequences):
            return ()
        return (self._head.INPUT,)

    def observe(
        self,
        chunks: list[ScheduledChunk[Sequence]],
        step: Step,
        outputs: Collection[str],
        seconds: float,
    ) -> None:
        """Learns from a step whose tokens the sequences now have."""
        if not self._most:
            return
        if self._head is not None:
            self._head.observe(chunks, step if self._head.INPUT in outputs else None)
        self._resting_steps = max(self._resting_steps - 1, 0)
        if self._resting_steps:
            self._uncounted_seconds = 0
            return
        seconds, self._uncounted_seconds = seconds - self._uncounted_seconds, 0
        if all(chunk.length == 1 for chunk in chunks) and seconds > 0:
            self._costs.record(len(chunks), sum(len(chunk.drafts) for chunk in chunks), seconds)

    def _guesses(
        self, chunks: list[ScheduledChunk[Sequence]], scheduler: Scheduler[Sequence]
    ) -> dict[Sequence, collections.abc.Sequence[int]]:
        """None beside a prompt, whose step is bound by arithmetic and has no time to spare."""
        started, depth = time.perf_counter(), self._head_depth(len(chunks))
        if self._costs.seconds(len(chunks)) is None:
            return {}
        if any(chunk.length > self._most or not chunk.sequence.generated for chunk in chunks):
            return {}
        rooms = {c.sequence: room for c in chunks if (room := self._room(c, scheduler))}
        proposals = {sequence: sequence.lookup.propose(room) for sequence, room in rooms.items()}
        if self._head is not None and depth:
            proposals |= self._ask_head(self._head, depth, rooms, proposals)
            self._uncounted_seconds = time.perf_counter() - started
        chances = {sequence: proposal.chances for sequence, proposal in proposals.items()}
        if counts := self._choose(chances, len(chunks), _LEAST_GAIN):
            self._next_rest = 0
        elif not depth:
            self._uncounted_seconds = time.perf_counter() - started
            self._rest(started, len(chunks))
        return {sequence: proposals[sequence].tokens[:count] for sequence, count in counts.items()}

    def _room(self, chunk: ScheduledChunk[Sequence], scheduler: Scheduler[Sequence]) -> int:
        sequence = chunk.sequence
        if chunk.length != sequence.pending or not sequence.generated or sequence.snapshot_points:
            return 0
        most = self._most + 1 - chunk.length
        if sequence.group.max_tokens is not None:
            most = min(most, sequence.group.max_tokens - sequence.generated - 1)
        return scheduler.grow_for_drafts(sequence, max(most, 0))

    @staticmethod
    def _ask_head(
        head: PredictionHead,
        depth: int,
        rooms: Mapping[Sequence, int],
        found: Mapping[Sequence, Proposal],
    ) -> dict[Sequence, Proposal]:
        """For the sequences to which it promises more than prompt lookup has `found`."""
        promised = sum(head.chances(depth))
        depths = {
            s: min(room, depth) for s, room in rooms.items() if sum(found[s].chances) < promised
        }
        return head.propose(depths)

    def _choose(
        self,
        chances: Mapping[Sequence, collections.abc.Sequence[float]],
        sequences: int,
        least_gain: float,
    ) -> Mapping[Sequence, int]:
        """How many drafts to verify for each sequence."""
        ranked = [(chance, sequence) for sequence, own in chances.items() for chance in own]
        if not ranked:
            return {}
        ranked.sort(key=lambda draft: -draft[0])
        best, best_rate, tokens = 0, least_gain * self._rate(sequences, 0, 0), 0.0
        for count, (chance, _) in enumerate(ranked, 1):
            tokens += chance
            # Each new size costs a GPU the capture of a graph, so few are tried: 1, 3, 7, 15...
            is_tried = (count + 1).bit_count() == 1 or (count == len(ranked) and chance > 0.25)
            if is_tried and (rate := self._rate(sequences, count, tokens)) > best_rate:
                best, best_rate = count, rate
        return Counter(sequence for _, sequence in ranked[:best])

    def _head_depth(self, sequences: int) -> int:
        """How many tokens the head should draft for each sequence; 0 if it does not pay."""
        if self._head is None:
            return 0
        best, best_rate, tokens = 0, _LEAST_GAIN * self._rate(sequences, 0, 0), 0.0
        each = self._head.seconds(sequences, self._seconds(sequences, 0))
        for depth, chance in enumerate(self._head.chances(self._most), 1):
            tokens += sequences * chance
            if (rate := self._rate(sequences, sequences * depth, tokens, depth * each)) > best_rate:
                best, best_rate = depth, rate
        return best

    def _rate(self, sequences: int, drafts: int, accepted: float, drafting: float = 0) -> float:
        return (sequences + accepted) / (self._seconds(sequences, drafts) + drafting)

    def _seconds(self, sequences: int, drafts: int) -> float:
        return self._costs.seconds(sequences, drafts) or self._costs.shape(sequences, drafts)

    def _rest(self, started: float, sequences: int) -> None:
        """Rests double until they are that long, so one slow search does not bring a long one."""
        steps = (time.perf_counter() - started) / _SEARCH_SHARE / self._seconds(sequences, 0)
        self._resting_steps = min(int(steps), self._next_rest)
        self._next_rest = min(2 * self._resting_steps + 1, _MOST_RESTING_STEPS)
