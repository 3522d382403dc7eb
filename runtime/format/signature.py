"""The packed signature of an exported language model, and the check of its index inputs.

The function bodies index with standard ops, which wrap a negative index round and cannot see two
sequences sharing a slot. So indices are checked here, on the host, for every device.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ssmrt.runtime.errors import InputError, ModelError
from ssmrt.runtime.format.metadata import MAX_VOCABULARY
from ssmrt.runtime.format.model_file import ModelFile
from ssmrt.runtime.format.prediction_head import TOKEN_STATES
from ssmrt.runtime.ort.feeds import find_states
from ssmrt.runtime.types.tensors import Array, StateSpec

_PAGED_KINDS = (".key", ".value")
_INDEX_INPUTS = dict.fromkeys(("offsets", "slots", "past_lengths", "logit_rows"), ("int32", 1))
_INDEX_INPUTS["input_ids"] = ("int64", 1)
_STATE_TYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class PackedLayout:
    """The sizes that a language model's graph fixes."""

    vocabulary: int
    """The width of the logits, padding included."""
    slot_states: tuple[StateSpec, ...]
    paged_states: tuple[StateSpec, ...]
    """Each is (heads, page_size, head_dim)."""
    page_size: int

    @classmethod
    def of(cls, file: ModelFile) -> "PackedLayout":
        states = find_states(file.inputs, file.outputs)
        paged = tuple(state for state in states if state.name.endswith(_PAGED_KINDS))
        logits = next((spec.shape for spec in file.outputs if spec.name == "logits"), None)
        vocabulary = logits[-1] if logits else None
        page_sizes = {s.shape[1] if len(s.shape) == 3 and all(s.shape) else None for s in paged}
        page_size = page_sizes.pop() if paged else 1
        pasts = {state.past for state in states}
        indices = {
            spec.name: (str(spec.dtype), len(spec.shape or ()))
            for spec in file.inputs
            if spec.name not in pasts and spec.name != TOKEN_STATES
        }
        if (
            not (isinstance(vocabulary, int) and vocabulary <= MAX_VOCABULARY)
            or not isinstance(page_size, int)
            or page_sizes
            or not all(map(_is_pool, states))
            or indices != _INDEX_INPUTS | ({"block_table": ("int32", 2)} if paged else {})
        ):
            raise ModelError(f"{file.path} lacks a language model's signature; export it again")
        if file.language is not None and file.language.token_count > vocabulary:
            raise ModelError(
                f"{file.path} declares {file.language.token_count} tokens and has logits for "
                f"{vocabulary}; export it again"
            )
        return cls(vocabulary, tuple(s for s in states if s not in paged), paged, page_size)


def _is_pool(state: StateSpec) -> bool:
    sizes = [size or 1 for size in state.shape if isinstance(size, int)]
    fixed = len(sizes) == len(state.shape) <= 8
    return fixed and math.prod(sizes) < 1 << 40 and state.dtype.name in _STATE_TYPES


def check_packed(layout: PackedLayout, feeds: Mapping[str, Array]) -> None:
    """Raises `InputError` unless every index in one step's inputs is in range."""
    offsets, past_lengths = feeds["offsets"].astype(np.int64), feeds["past_lengths"]
    tokens, batch = len(feeds["input_ids"]), len(offsets) - 1
    lengths = np.diff(offsets)
    if batch < 1 or offsets[0] != 0 or offsets[-1] != tokens or (lengths < 0).any():
        raise InputError(f"offsets must rise from 0 to the number of tokens, {tokens}")
    for name in ("slots", "past_lengths", "block_table"):
        if name in feeds and len(feeds[name]) != batch:
            raise InputError(f"{name} has {len(feeds[name])} rows for {batch} sequence(s)")
    _check_range("input_ids", feeds["input_ids"], layout.vocabulary, "the vocabulary")
    _check_range("logit_rows", feeds["logit_rows"], tokens, "this step's tokens")
    if (past_lengths < 0).any():
        raise InputError(f"past_lengths holds {past_lengths.min()}; it cannot be negative")
    if layout.slot_states:
        slots = feeds["slots"]
        _check_range("slots", slots, _pool_rows(layout.slot_states, feeds), "the state pools")
        if len(np.unique(slots)) != batch:
            raise InputError("slots holds a slot twice; give each sequence its own")
    if layout.paged_states:
        _check_pages(layout, feeds, past_lengths + lengths)


def _check_pages(layout: PackedLayout, feeds: Mapping[str, Array], totals: Array) -> None:
    table, past_lengths = feeds["block_table"], feeds["past_lengths"]
    needed = -(-totals // layout.page_size)
    if needed.max() > table.shape[1]:
        raise InputError(
            f"block_table has {table.shape[1]} column(s), and {totals.max()} tokens need "
            f"{needed.max()} pages of {layout.page_size}"
        )
    columns = np.arange(table.shape[1])
    used = columns < needed[:, None]
    pages = _pool_rows(layout.paged_states, feeds)
    _check_range("block_table", table[used], pages, "the key/value pools")
    written = used & (columns >= past_lengths[:, None] // layout.page_size)
    written &= (totals > past_lengths)[:, None]
    if (np.bincount(table[used], minlength=pages)[table[written]] > 1).any():
        raise InputError("block_table lists twice a page that this step writes; use distinct pages")


def _pool_rows(states: tuple[StateSpec, ...], feeds: Mapping[str, Array]) -> int:
    return int(min(feeds[state.past].shape[0] for state in states))


def _check_range(name: str, values: Array, size: int, place: str) -> None:
    outside = values[(values < 0) | (values >= size)]
    if outside.size:
        raise InputError(f"{name} holds {outside[0]}, which is outside {place} (0 to {size - 1})")
