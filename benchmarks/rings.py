"""One op on a ring of last inputs, outside a model. csrc/core/ring.h describes the cursors."""

import numpy as np
import torch

from ssmrt.custom_ops.core import native

TOKENS, ENTRIES, DEFERRED = 8, 16, -1
_CURSOR = np.dtype(
    [
        ("slot", "i4"),
        ("token", "i4"),
        *((name, "i1") for name in ("length", "held", "first", "checkpoint")),
        ("is_fresh", "i4"),
    ]
)


class RingStep:
    """Each row is one sequence's (slot, length, held, first, checkpoint, is_fresh)."""

    def __init__(self, memory, rows):
        slots, lengths, *_ = zip(*rows, strict=True)
        offsets = np.cumsum([0, *lengths])
        cursors = [(row[0], token, *row[1:]) for row, token in zip(rows, offsets, strict=False)]
        self._cursors = torch.from_numpy(np.array(cursors, _CURSOR).view("u1")).to(memory.device)
        longest = max(lengths) if min(lengths) else TOKENS  # 1 promises a token of each
        ring = native.Ring(memory.data_ptr(), memory.nbytes, self._cursors.data_ptr(), longest)
        self._arguments = {
            "ring": ring,
            "offsets": torch.tensor(offsets, dtype=torch.int32),
            "slots": torch.tensor(slots, dtype=torch.int32),
            "past_lengths": torch.tensor([not row[-1] for row in rows], dtype=torch.int32),
        }

    def run(self, op, y, arguments):
        """The inputs are packed, and the states are updated in place."""
        op.run_into([y, *map(arguments.get, op.states)], **arguments | self._arguments)
        return y
