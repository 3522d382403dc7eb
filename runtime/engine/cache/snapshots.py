"""Copying a running sequence's state out of the pools, and back into them."""

import dataclasses
import itertools

import numpy as np

from ssmrt.runtime.engine.cache.capacity import Footprint
from ssmrt.runtime.engine.cache.prefix_cache import Hit, Snapshot
from ssmrt.runtime.engine.cache.saved_state import has_finite_pages, to_state
from ssmrt.runtime.engine.runners.base import ModelRunner
from ssmrt.runtime.engine.sequence import Sequence
from ssmrt.runtime.errors import InferenceError
from ssmrt.runtime.format.signature import PackedLayout
from ssmrt.runtime.types.state import State


class Snapshots:
    """On a GPU a copy is queued behind the steps in flight, unless it must go to the host."""

    def __init__(self, runner: ModelRunner, layout: PackedLayout, footprint: Footprint) -> None:
        self._runner, self._layout, self._footprint = runner, layout, footprint

    def take(self, sequence: Sequence, *, on_host: bool = False) -> Snapshot:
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

    def take_for_cache(self, sequence: Sequence) -> Snapshot | None:
        """For a snapshot that will have no logits. None if it is not safe to share.

        An overflow can spoil the keys of earlier tokens, which other prompts would reuse from a
        snapshot that can be cut short. A sampled token shows that there was none.
        """
        if self._footprint.slot_bytes or sequence.generated:
            return self.take(sequence)
        snapshot = self.take(sequence, on_host=True)
        return snapshot if has_finite_pages(snapshot, self._layout) else None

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
        snapshot = self.take(sequence, on_host=True)
        state = to_state(snapshot, sequence.tokens[-1], self._layout, fingerprint)
        if not all(np.isfinite(tensor).all() for tensor in state.tensors.values()):
            raise InferenceError(
                "the model's state is not finite; if it is an fp16 export, try bf16 or fp32"
            )
        return dataclasses.replace(state, chat=sequence.conversation())
