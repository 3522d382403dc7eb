"""Copying a sequence's state out of the pools, for the prefix cache or its reader, and back in."""

import dataclasses
import itertools

import numpy as np

from ssmrt.runtime.engine.cache.capacity import Footprint
from ssmrt.runtime.engine.cache.prefix_cache import Hit, PrefixCache, Snapshot
from ssmrt.runtime.engine.cache.saved_state import has_finite_pages, to_state
from ssmrt.runtime.engine.runners.base import ModelRunner
from ssmrt.runtime.engine.scheduler import Scheduler
from ssmrt.runtime.engine.sequence import Sequence
from ssmrt.runtime.errors import InferenceError
from ssmrt.runtime.format.signature import PackedLayout
from ssmrt.runtime.types.state import State


class Snapshots:
    """On a GPU a copy is queued behind the steps in flight, unless it must go to the host."""

    def __init__(
        self,
        runner: ModelRunner,
        layout: PackedLayout,
        footprint: Footprint,
        cache: PrefixCache,
        scheduler: Scheduler[Sequence],
    ) -> None:
        self._runner, self._layout, self._footprint = runner, layout, footprint
        self._cache, self._scheduler = cache, scheduler

    def take_after_step(self, sequence: Sequence, on_their_way: int) -> Snapshot | None:
        """The state that the step just submitted leaves, if the cache or a fork will want it.

        Copies `on_their_way` to the cache count against it, so that a GPU has room for them all.
        """
        length = sequence.computed
        ends_prompt = not sequence.generated and sequence.awaits_token(length)
        if ends_prompt and self._scheduler.worth_saving(sequence, length, sequence.saved):
            sequence.snapshot_points.add(length)
        if is_wanted := length in sequence.snapshot_points:
            is_wanted = self._cache.make_room((on_their_way + 1) * self._footprint.slot_bytes)
            sequence.saved = length
        if ends_prompt and (is_wanted or sequence.forks):
            return self._take(sequence)
        return self._take_without_logits(sequence) if is_wanted else None

    def share(self, sequence: Sequence, snapshot: Snapshot | None, length: int) -> None:
        """Once that step has finished, puts the snapshot in the cache if it was taken for that."""
        if length not in sequence.snapshot_points:
            return
        sequence.snapshot_points.remove(length)
        if snapshot and (snapshot.logits is None or np.isfinite(snapshot.logits.max())):
            self._cache.add(snapshot)

    def save(self, sequence: Sequence) -> None:
        """Caches the state of a sequence that leaves, if it has come far since its last copy."""
        is_worth_it = self._scheduler.worth_saving(sequence, sequence.computed, sequence.saved)
        if is_worth_it and (snapshot := self._take_without_logits(sequence)):
            self._cache.add(snapshot)

    def load(self, sequence: Sequence, hit: Hit) -> None:
        if hit.snapshot.slot is not None:
            self._runner.restore_slot(sequence.slot, hit.snapshot.slot)
        pages = hit.snapshot.pages[: self._footprint.pages_for(hit.length)]
        self._runner.restore_pages(sequence.pages[: len(pages)], pages)
        sequence.saved_pages = pages[: hit.length // self._footprint.page_size]

    def state(self, sequence: Sequence) -> State | None:
        """What the reader gets with the last chunk, if it asked to keep the state."""
        if not sequence.group.keep_state:
            return None
        fingerprint = sequence.group.metadata.fingerprint
        snapshot = self._take(sequence, on_host=True)
        state = to_state(snapshot, sequence.tokens[-1], self._layout, fingerprint)
        if not all(np.isfinite(tensor).all() for tensor in state.tensors.values()):
            raise InferenceError(
                "the model's state is not finite; if it is an fp16 export, try bf16 or fp32"
            )
        return dataclasses.replace(state, chat=sequence.conversation())

    def _take(self, sequence: Sequence, *, on_host: bool = False) -> Snapshot:
        """The state after its computed tokens."""
        footprint, runner = self._footprint, self._runner
        length, slot, shared = sequence.computed, None, sequence.saved_pages
        if footprint.slot_bytes and length:
            slot = (runner.read_slot if on_host else runner.save_slot)(sequence.slot, length)
        if on_host:
            shared = tuple(itertools.takewhile(lambda page: isinstance(page, np.ndarray), shared))
        unsaved = sequence.pages[len(shared) : footprint.pages_for(length)]
        pages = shared + (runner.pages.read if on_host else runner.save_pages)(unsaved)
        sequence.saved_pages = pages[: length // footprint.page_size]
        return Snapshot(sequence.key(length), slot, pages, None, sequence.scope)

    def _take_without_logits(self, sequence: Sequence) -> Snapshot | None:
        """None if it is not safe to share.

        An overflow can spoil the keys of earlier tokens, which other prompts would reuse from a
        snapshot that can be cut short. A sampled token shows that there was none.
        """
        if self._footprint.slot_bytes or sequence.generated:
            return self._take(sequence)
        snapshot = self._take(sequence, on_host=True)
        return snapshot if has_finite_pages(snapshot, self._layout) else None
