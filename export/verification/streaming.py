"""Checking that a file run in pieces gives what PyTorch gives for the whole."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from torch import nn

from ssmrt.export.module.call import Call
from ssmrt.export.module.dimensions import Axis, Dimension
from ssmrt.export.verification.cases import fresh_case
from ssmrt.export.verification.comparison import largest_distance
from ssmrt.export.verification.running import feeds_for
from ssmrt.runtime.errors import SsmrtError
from ssmrt.runtime.session import Session
from ssmrt.runtime.types.tensors import Array


def stream_error(module: nn.Module, example: Call, axes: Sequence[Axis], session: Session) -> float:
    """The error of three pieces. Time is whichever axis fits best."""
    errors = [math.inf]
    for time, lengths in _candidates(example, axes):
        case = fresh_case(module, example, time, {time[0].dimension: sum(lengths)})
        if case is None:
            continue
        stream, pieces = session.stream(), []
        try:
            for begin, end in pairwise(np.cumsum([0, *lengths]).tolist()):
                tensors = case.call.tensors
                for axis in time:
                    start, size = begin * axis.scale, (end - begin) * axis.scale
                    tensors[axis.input] = tensors[axis.input].narrow(axis.index, start, size)
                results = stream.run(feeds_for(session, case.call.with_tensors(tensors)))
                pieces.append(list(results.values()))
        except SsmrtError:
            continue
        joined = list(map(_join, zip(*pieces, strict=True), case.expected))
        errors.append(largest_distance(joined, case.expected))
    return min(errors)


def _candidates(example: Call, axes: Sequence[Axis]) -> Iterator[tuple[list[Axis], list[int]]]:
    """Axes that may be time, with the lengths of pieces that the file accepts."""
    free = dict.fromkeys(axis.dimension for axis in axes if axis.index and not axis.offset)
    for dimension in free:
        size = dimension.example
        yield (
            [axis for axis in axes if axis.dimension == dimension],
            [size, min(2 * size, dimension.maximum), size],
        )
    if not free:
        for index, size in list(enumerate(example.tensors[0].shape))[1:]:
            fixed = Dimension("time", size)
            shapes = enumerate(tensor.shape for tensor in example.tensors)
            yield (
                [Axis(i, index, fixed) for i, s in shapes if s[index : index + 1] == (size,)],
                [size] * 3,
            )


def _join(pieces: Sequence[Array], whole: Array) -> Array:
    """Along the axis that grew. An output with no such axis describes the last step."""
    sizes = zip(pieces[-1].shape, whole.shape, strict=False)
    grown = [axis for axis, (part, size) in enumerate(sizes) if part != size]
    return np.concatenate(pieces, grown[0]) if len(grown) == 1 else pieces[-1]
