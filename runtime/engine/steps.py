"""The graph's index inputs for one step."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssmrt.runtime.engine.scheduler import Piece
from ssmrt.runtime.types.tensors import Array

Logits = NDArray[np.float32]


class IndexLists(NamedTuple):
    input_ids: Sequence[int]
    offsets: list[int]
    slots: list[int]
    past_lengths: list[int]
    logit_rows: list[int]
    block_table: list[int]
    """Row after row, all equally long."""


def index_lists(
    pieces: Sequence[Piece], with_pages: bool, next_ids: list[int] | None = None
) -> IndexLists:
    """With `next_ids`, each sequence reads one of those, after all the tokens that it has."""
    sequences = [piece.sequence for piece in pieces]
    if next_ids is None:
        tokens, offsets, rows = array("i"), [0], list[int]()
        for sequence, length, wanted in pieces:
            tokens += sequence.tokens[sequence.consumed : sequence.consumed + length]
            offsets.append(len(tokens))
            rows += range(len(tokens) - wanted, len(tokens))
        past = [sequence.consumed for sequence in sequences]
    else:
        tokens, offsets = array("i", next_ids), list(range(len(pieces) + 1))
        rows, past = offsets[:-1], [len(sequence.tokens) for sequence in sequences]
    table: list[int] = []
    if with_pages:
        width = max(len(sequence.pages) for sequence in sequences)
        for sequence in sequences:
            table += sequence.pages + [0] * (width - len(sequence.pages))
    rows = rows or [0]  # not every provider takes empty tensors
    return IndexLists(tokens, offsets, [s.slot for s in sequences], past, rows, table)


def as_feeds(lists: IndexLists) -> dict[str, Array]:
    feeds: dict[str, Array] = {
        "input_ids": np.array(lists.input_ids, np.int64),
        "offsets": np.array(lists.offsets, np.int32),
        "slots": np.array(lists.slots, np.int32),
        "past_lengths": np.array(lists.past_lengths, np.int32),
        "logit_rows": np.array(lists.logit_rows, np.int32),
    }
    if lists.block_table:
        feeds["block_table"] = np.array(lists.block_table, np.int32).reshape(len(lists.slots), -1)
    return feeds
