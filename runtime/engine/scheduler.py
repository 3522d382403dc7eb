"""Which sequences hold a slot, and which of their tokens go into the next step. Plain data."""

from array import array
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from ssmrt.runtime.engine.cache.capacity import BlockAllocator, Capacity
from ssmrt.runtime.engine.cache.prefix_cache import (
    Hit,
    PrefixCache,
    SavedRow,
    Snapshot,
    shared_length,
    whole_blocks,
)

# A snapshot of mamba2-130m costs about as much as prefilling 5 tokens on a CPU.
MIN_SNAPSHOT_GAIN = 16
# A long prompt is often a document and then a question, so it is also saved this far from its end.
_LONG_PROMPT, _QUESTION_TOKENS = 512, 64
# Bounds the logits of one step, which are (rows, vocabulary).
_MAX_SCORED_ROWS = 256


@dataclass(eq=False, kw_only=True)
class SequenceData:
    """A sequence's tokens, how many of them the model has computed, and where their state is."""

    tokens: "array[int]"
    prefill_only: bool = False
    """No token is sampled after the prompt."""
    held_back: int = 0
    """Tokens at the end that are not to be computed: a saved `State` leaves out its last."""
    scored: int | None = None
    """While an output is wanted for every prompt token: how many have been delivered."""
    origin: Snapshot | None = None
    """A state to start from, whatever the cache holds."""
    base: Snapshot | None = None
    """A saved state that it continues. It starts there, unless the cache has come further."""
    branch_points: tuple[int, ...] = ()
    """Lengths at which later prompts are known to part from this one."""
    private: bool = False
    """Its state stays out of the cache."""
    scope: bytes = b""
    """The part of the prefix cache that it reads and writes."""
    paused: bool = False
    """It keeps its slot but sits out the steps, because its next mask has not arrived."""
    suspect: bool = False
    """It was in a step that failed, and runs alone until it shows that it was not the cause."""

    slot: int = -1
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    """Its block table: its pages of the KV cache, in order."""
    computed: int = 0
    """Its tokens that are in the state, or in a step in flight. Drafts count once accepted."""
    snapshot_points: set[int] = field(default_factory=set)
    """Positions at which to end a chunk and take a snapshot. One stays until that is cached."""
    saved: int = 0
    """The length of its last snapshot, whose full pages are `saved_pages`."""
    saved_pages: tuple[SavedRow, ...] = ()

    @property
    def goal(self) -> int:
        """The tokens that must be computed before it can sample or end."""
        return len(self.tokens) - self.held_back

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.held_back - self.computed

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are still needed."""
        return len(self.tokens) - 1 if self.scored is None else self.scored

    def key(self, length: int) -> bytes:
        return memoryview(self.tokens)[:length].tobytes()


S = TypeVar("S", bound=SequenceData)
S_co = TypeVar("S_co", bound=SequenceData, covariant=True)


class ScheduledChunk(NamedTuple, Generic[S_co]):
    """`length` tokens of a sequence and then any drafts, with outputs for the last `output_rows`.

    A chunk that starts past the sequence's tokens has the one that the step in flight samples.
    """

    sequence: S_co
    start: int
    length: int
    output_rows: int
    drafts: Sequence[int] = ()


class Scheduler(Generic[S]):
    """First come, first admitted. The youngest sequence gives way when pages run out."""

    def __init__(self, capacity: Capacity, cache: PrefixCache, step_tokens: int) -> None:
        self.waiting: deque[S] = deque()
        self.running: list[S] = []
        self.free_slots = BlockAllocator(capacity.slots)
        self.free_pages = BlockAllocator(capacity.pages)
        self._footprint = capacity.footprint
        self._cache = cache
        self._step_tokens = step_tokens

    def admit(self) -> Iterator[tuple[S, Hit | None]]:
        """Gives slots and pages to waiting sequences. The caller loads each hit before going on."""
        at = 0
        while at < len(self.waiting) and self.free_slots:
            sequence = self.waiting[at]
            pages = self._footprint.pages_for(sequence.goal)
            # A spare page for each running sequence keeps a newcomer from being evicted at once.
            if pages and pages + len(self.running) > len(self.free_pages):
                return
            hit = self._best_start(sequence)
            start = hit.length if hit else 0
            if self._waits_for_shared_prefix(sequence, start):
                at += 1
                continue
            del self.waiting[at]
            self.running.append(sequence)
            sequence.slot = self.free_slots.allocate()
            sequence.pages = array("i", (self.free_pages.allocate() for _ in range(pages)))
            sequence.computed = sequence.saved = start
            sequence.snapshot_points = self._snapshot_points(sequence)
            yield sequence, hit

    def _best_start(self, sequence: S) -> Hit | None:
        origin, limit = sequence.origin, sequence.first_wanted
        if origin is not None and (origin.length <= limit or origin.logits is not None):
            return Hit(origin, origin.length)
        hit, base = self._best_hit(sequence) if self._cache else None, sequence.base
        if base is not None and base.length <= limit and (hit is None or hit.length < base.length):
            return Hit(base, base.length)
        return hit

    def _best_hit(self, sequence: S) -> Hit | None:
        for length in sequence.branch_points:  # keeps them from being the next to be evicted
            self._cache.get(sequence.key(length), sequence.scope)
        if sequence.scored is None and not sequence.prefill_only:
            whole = self._cache.get(sequence.key(sequence.goal), sequence.scope)
            if whole is not None and whole.logits is not None:
                return Hit(whole, whole.length)
        hit = self._cache.find(sequence.key(sequence.first_wanted), sequence.scope)
        return hit if hit is not None and hit.length >= MIN_SNAPSHOT_GAIN else None

    def worth_saving(self, sequence: SequenceData, length: int, since: int) -> bool:
        """Whether to cache the state at `length`, given that the one at `since` is at hand."""
        return (
            length - since >= MIN_SNAPSHOT_GAIN
            and not sequence.private
            and self._footprint.bytes_for(length) < self._cache.capacity
        )

    def _waits_for_shared_prefix(self, sequence: S, start: int) -> bool:
        """If another sequence is about to prefill the same tokens, has it save its state there."""
        if sequence.scored is not None or sequence.origin is not None:
            return False
        for other in self.running:
            is_nearly_done = other.pending < MIN_SNAPSHOT_GAIN and not other.snapshot_points
            if is_nearly_done or other.scope != sequence.scope:
                continue
            shared = shared_length(sequence.key(sequence.goal), other.key(other.goal))
            if shared < other.goal or other.prefill_only:  # no logits will be saved there
                shared = min(shared, sequence.first_wanted)
            if shared < other.goal:  # where two prompts part must not show, only in which block
                shared = whole_blocks(shared)
            is_being_saved = any(point <= other.computed for point in other.snapshot_points)
            if is_being_saved and shared - start >= MIN_SNAPSHOT_GAIN:
                return True
            if self.worth_saving(other, shared, max(start, other.computed)) or (
                shared in other.snapshot_points and shared > start
            ):
                other.snapshot_points.add(shared)
                return True
        return False

    def _snapshot_points(self, sequence: S) -> set[int]:
        """Where later prompts are likely to diverge from this one.

        A recurrent state cannot be cut short, so it must be saved at exactly such a point.
        """
        if not (self._footprint.slot_bytes and self._cache.capacity) or sequence.scored is not None:
            return set()
        places = [self._cache.branch_point(sequence.key(sequence.first_wanted), sequence.scope)]
        if sequence.goal - max([sequence.computed, *places]) >= _LONG_PROMPT:
            places.append(whole_blocks(sequence.goal - _QUESTION_TOKENS))
        places += (place for place in sequence.branch_points if place <= sequence.first_wanted)
        return {place for place in places if self.worth_saving(sequence, place, sequence.computed)}

    def grow(self, continuing: Collection[S] = ()) -> S | None:
        """Gives each running sequence the pages that it now needs, or names one to preempt.

        Those in `continuing` are about to get one more token. A paused sequence is left alone,
        because the answer that it awaits may end it.
        """
        if not self._footprint.page_bytes:
            return None
        ready, size = [s for s in self.running if not s.paused], self._footprint.page_size
        for sequence in ready:
            while len(sequence.pages) * size < sequence.goal + (sequence in continuing):
                if not self.free_pages:
                    return ready[-1]
                sequence.pages.append(self.free_pages.allocate())
        return None

    def grow_for_drafts(self, sequence: S, count: int) -> int:
        """How many of `count` drafts it has room for. They get only pages that nobody will miss."""
        if not self._footprint.page_bytes:
            return count
        while (room := len(sequence.pages) * self._footprint.page_size - sequence.goal) < count:
            if len(self.free_pages) <= len(self.running):
                return room
            sequence.pages.append(self.free_pages.allocate())
        return count

    def schedule(self, continuing: Collection[S] = ()) -> list[ScheduledChunk[S]]:
        """A token for every sequence that decodes, and up to `step_tokens` of prefill."""
        ready = [s for s in self.running if not s.paused]
        chunks, wants = [], {}
        for sequence in [s for s in ready if s.suspect][:1] or ready:
            if sequence in continuing:
                chunks.append(ScheduledChunk(sequence, sequence.computed, 1, 1))
            elif sequence.pending == 1:
                chunks.append(_chunk(sequence, 1))
            elif sequence.pending > 1:
                wants[sequence] = _longest_chunk(sequence)
        lengths: dict[S, int] = {}
        if wants:
            # The oldest prompt is sure of half the step; then short ones go first.
            oldest = next(iter(wants))
            lengths[oldest] = min(wants[oldest], (self._step_tokens + 1) // 2)
            budget = self._step_tokens - lengths[oldest]
            for sequence in sorted(wants, key=lambda s: s.pending):
                if more := min(wants[sequence] - lengths.get(sequence, 0), budget):
                    lengths[sequence] = lengths.get(sequence, 0) + more
                    budget -= more
        return chunks + [_chunk(sequence, length) for sequence, length in lengths.items()]

    def release(self, sequence: S) -> None:
        """Forgets a sequence, running or waiting."""
        if sequence.slot < 0:
            if sequence in self.waiting:
                self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self.free_slots.free(sequence.slot)
        for page in sequence.pages:
            self.free_pages.free(page)
        sequence.slot, sequence.pages, sequence.saved_pages = -1, array("i"), ()

    def preempt(self, sequence: S) -> None:
        """Sends it to the head of the queue, to resume from the cache or from its tokens."""
        self.release(sequence)
        self.waiting.appendleft(sequence)


def _chunk(sequence: S, length: int) -> ScheduledChunk[S]:
    start = sequence.computed
    return ScheduledChunk(sequence, start, length, max(0, start + length - sequence.first_wanted))


def _longest_chunk(sequence: SequenceData) -> int:
    ahead = (point for point in sequence.snapshot_points if point > sequence.computed)
    end = min(ahead, default=sequence.goal)
    if sequence.scored is not None:
        end = min(end, sequence.scored + _MAX_SCORED_ROWS)
    return end - sequence.computed
