"""Which axes of a stream's inputs and outputs are the batch, and which are time."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from ssmrt.runtime.errors import InputError
from ssmrt.runtime.types.tensors import Array, TensorSpec


class StreamAxes:
    """Read from the names of the free sizes. The batch is the first axis of every state.

    `recorded` has the outputs' axes of time, which a server's model and a file from 0.1 lack.
    """

    def __init__(
        self,
        inputs: Sequence[TensorSpec],
        pasts: Sequence[str],
        outputs: Sequence[TensorSpec],
        recorded: Mapping[str, int | None],
    ) -> None:
        self._past = next(spec for spec in inputs if spec.name in pasts)
        self._batch = (self._past.shape or (None,))[0]
        pieces = [spec for spec in inputs if spec.name not in pasts]
        self._rows = [
            (spec.name, axis)
            for spec in pieces
            for axis, size in enumerate(spec.shape or ())
            if isinstance(size, str) and size == self._batch
        ]
        self._steps = [(spec.name, axis) for spec in pieces for axis in self._free(spec)]
        self._outputs = outputs
        self._time = recorded or {
            spec.name: free[-1] if free else None
            for spec in outputs
            if len(free := self._free(spec)) == 1 or free[:-1] == [0] or (self._steps and not free)
        }

    def check_rows(self, piece: Mapping[str, object], state: Mapping[str, object]) -> None:
        """A graph may broadcast one row over several, which no caller means."""
        rows = _size(state, self._past.name, 0)
        for name, axis in self._rows if rows is not None else ():
            if _size(piece, name, axis) not in (rows, None):
                raise InputError(
                    f"the stream started with {rows} row(s); keep that in {name!r}, or reset it"
                )

    def is_empty(self, piece: Mapping[str, object]) -> bool:
        return bool(self._steps) and all(_size(piece, *each) == 0 for each in self._steps)

    def without_steps(self, latest: Mapping[str, Array]) -> dict[str, Array]:
        """The `latest` outputs, empty along time. One that has no such axis stays as it was."""
        return {
            name: array if (axis := self._time[name]) is None else array.take([], axis)
            for name, array in latest.items()
            if name in self._time
        }

    def before_any_step(self, piece: Mapping[str, object]) -> dict[str, Array]:
        """The outputs that have an axis of time, empty along it. The others do not exist yet."""
        rows = next((_size(piece, *each) for each in self._rows), None) or 0
        return {
            spec.name: np.empty(
                [
                    0 if axis == time else size if isinstance(size, int) else rows
                    for axis, size in enumerate(spec.shape or ())
                ],
                spec.dtype,
            )
            for spec in self._outputs
            if (time := self._time.get(spec.name)) is not None
        }

    def _free(self, spec: TensorSpec) -> list[int]:
        """The free axes other than the batch. A first axis without a name counts as the batch."""
        return [
            axis
            for axis, size in enumerate(spec.shape or ())
            if (size is None and axis > 0)
            or (isinstance(size, str) and self._batch not in (size, *re.findall(r"\w+", size)))
        ]


def _size(arrays: Mapping[str, object], name: str, axis: int) -> int | None:
    """None for an input that is missing or is no such array, which the session will refuse."""
    shape = getattr(arrays.get(name), "shape", ())
    return shape[axis] if axis < len(shape) else None
