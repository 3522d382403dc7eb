"""Between a snapshot, which is laid out like the pools, and a `State`, which is not."""

from array import array
from typing import cast

import numpy as np

from ssmrt.runtime.engine.cache.prefix_cache import Row, Snapshot
from ssmrt.runtime.engine.cache.rows import row_bytes, row_shape, row_spans
from ssmrt.runtime.errors import InputError
from ssmrt.runtime.format.signature import PackedLayout
from ssmrt.runtime.types.state import State
from ssmrt.runtime.types.tensors import Array, StateSpec

_SLOT_TYPE: np.dtype[np.generic] = np.dtype(np.float32)  # however the pools store it


def to_state(snapshot: Snapshot, last_token: int, layout: PackedLayout, fingerprint: str) -> State:
    """The snapshot must be on the host. Keys and values become (heads, tokens, head_dim)."""
    tensors: dict[str, Array] = {}
    if snapshot.slot is not None:
        parts = _split(cast(Row, snapshot.slot), layout.slot_states)
        tensors |= {name: part.astype(_SLOT_TYPE, copy=False) for name, part in parts.items()}
    if snapshot.pages:
        pages = [_split(cast(Row, page), layout.paged_states) for page in snapshot.pages]
        for spec in layout.paged_states:
            joined = np.concatenate([page[spec.name] for page in pages], axis=1)
            tensors[spec.name] = np.ascontiguousarray(joined[:, : snapshot.length])
    for tensor in tensors.values():
        tensor.flags.writeable = False
    return State(fingerprint, (*array("i", snapshot.key), last_token), tensors)


def from_state(state: State, layout: PackedLayout, fingerprint: str) -> Snapshot | None:
    """None for a state of one token, which has consumed nothing."""
    if state.fingerprint != fingerprint:
        raise InputError("this state was saved by a different model; load it with that model")
    length = len(state.token_ids) - 1
    if length < 1:
        return None
    expected = {spec.name: (_SLOT_TYPE, row_shape(spec)) for spec in layout.slot_states}
    for spec in layout.paged_states:
        heads, _, head_dim = row_shape(spec)
        expected[spec.name] = (spec.dtype, (heads, length, head_dim))
    if expected != {name: (t.dtype, t.shape) for name, t in state.tensors.items()}:
        raise InputError("this state's tensors do not fit the model; save it again from this model")

    slot = None
    if layout.slot_states:
        slot = _blank(layout.slot_states)
        for name, part in _split(slot, layout.slot_states).items():
            part[...] = state.tensors[name]
    pages = []
    for start in range(0, length if layout.paged_states else 0, layout.page_size):
        pages.append(_blank(layout.paged_states))
        for name, part in _split(pages[-1], layout.paged_states).items():
            source = state.tensors[name][:, start : start + layout.page_size]
            part[:, : source.shape[1]] = source
    return Snapshot(memoryview(state.token_array)[:-1].tobytes(), slot, tuple(pages))


def has_finite_pages(snapshot: Snapshot, layout: PackedLayout) -> bool:
    """Whether the keys and values of its tokens are all finite. It must be on the host."""
    return all(
        np.isfinite(part[:, : snapshot.length - index * layout.page_size]).all()
        for index, page in enumerate(snapshot.pages)
        for part in _split(cast(Row, page), layout.paged_states).values()
    )


def _blank(specs: tuple[StateSpec, ...]) -> Row:
    return np.zeros(sum(map(row_bytes, specs)), np.uint8)


def _split(row: Row, specs: tuple[StateSpec, ...]) -> dict[str, Array]:
    return {
        spec.name: row[span].view(spec.dtype).reshape(row_shape(spec))
        for spec, span in zip(specs, row_spans(specs), strict=True)
    }
