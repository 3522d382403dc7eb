"""How a caller tells a graph that holds steps back that its signal has ended.

The flag is one of the graph's states, so it is zero unless it is set, in any runtime.
"""

from collections.abc import Mapping
from enum import IntEnum

import numpy as np

from ssmrt.runtime.types.tensors import Array, StateSpec

END = StateSpec("stream.end", np.dtype(np.int64), (1,))


class End(IntEnum):
    """The values of `past.stream.end`. csrc/embed/signal_stream.cc has them too."""

    NOT_YET = 0
    AFTER_PIECE = 1
    BEFORE_PIECE = 2
    """Only the inputs that have no axis of time are read."""


def ending(feeds: Mapping[str, Array], end: End) -> dict[str, Array]:
    """`feeds`, which include the flag, with it set to `end`."""
    return {**feeds, END.past: np.full(feeds[END.past].shape, end, END.dtype)}
