"""The layout of a row: one slot or page of every pool that has them, end to end."""

import itertools
import math
from collections.abc import Sequence
from typing import cast

from ssmrt.runtime.engine.cache.capacity import Footprint
from ssmrt.runtime.format.signature import PackedLayout
from ssmrt.runtime.types.tensors import StateSpec


def row_shape(spec: StateSpec) -> tuple[int, ...]:
    return cast(tuple[int, ...], spec.shape)  # PackedLayout has checked that all sizes are fixed


def row_bytes(spec: StateSpec) -> int:
    return math.prod(row_shape(spec)) * spec.dtype.itemsize


def footprint_of(layout: PackedLayout) -> Footprint:
    return Footprint(
        slot_bytes=sum(map(row_bytes, layout.slot_states)),
        page_bytes=sum(map(row_bytes, layout.paged_states)),
        page_size=layout.page_size,
    )


def row_spans(specs: Sequence[StateSpec]) -> list[slice]:
    """Where each pool's part lies in a `Row`."""
    edges = [0, *itertools.accumulate(map(row_bytes, specs))]
    return [slice(start, end) for start, end in itertools.pairwise(edges)]
