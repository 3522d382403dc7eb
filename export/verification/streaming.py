"""Checking that a file run in pieces gives what PyTorch gives for the whole."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise

import numpy as np
from torch import nn

from ssmrt.export.analysis.causality import Causality
from ssmrt.export.module.call import Call
from ssmrt.export.module.eager import to_array
from ssmrt.export.module.streams import split_rules
from ssmrt.export.sizes.rules import SizeRules
from ssmrt.export.verification.cases import Case, fresh_case
from ssmrt.export.verification.comparison import largest_distance
from ssmrt.runtime.errors import SsmrtError
from ssmrt.runtime.session import Session


@dataclass(frozen=True)
class StreamCase:
    whole: Case
    lengths: Sequence[int]
    causality: Causality

    @property
    def label(self) -> str:
        return f"a stream of {len(self.lengths)} pieces"

    def error(self, session: Session) -> float:
        stream, runs = session.stream(), []
        try:
            for begin, end in pairwise(accumulate(self.lengths, initial=0)):
                tensors = self.whole.call.tensors
                for axis in self.causality.axes:
                    start, size = begin * axis.scale, (end - begin) * axis.scale
                    tensors[axis.input] = tensors[axis.input].narrow(axis.index, start, size)
                pairs = zip(session.inputs, tensors, strict=False)
                runs.append(stream.run({spec.name: to_array(x) for spec, x in pairs}).values())
            runs.append(stream.flush().values())
        except SsmrtError:
            return math.inf
        joined = [
            parts[-1] if axis is None else np.concatenate(parts, axis)
            for parts, axis in zip(zip(*runs, strict=True), self.causality.output_axes, strict=True)
        ]
        return largest_distance(joined, self.whole.expected)


def stream_case(
    module: nn.Module, example: Call, causality: Causality, rules: SizeRules
) -> StreamCase | None:
    """None if PyTorch takes none of the wholes that are tried."""
    for lengths in _piece_lengths(causality, rules):
        if whole := fresh_case(module, example, causality.axes, {causality.time: sum(lengths)}):
            return StreamCase(whole, lengths, causality)
    return None


def _piece_lengths(causality: Causality, rules: SizeRules) -> Iterator[list[int]]:
    """The example's length between the shortest pieces allowed. A buffered stream goes on until
    its delays have passed twice, and ends within a frame if it may."""
    time, (pieces, whole) = causality.time, split_rules(causality, rules)
    shortest = time.example if time.only_for_tracing else min(pieces.nearest(time, 1), time.example)
    lengths = [shortest, time.example, shortest, shortest]
    if causality.is_buffered:
        enough = 2 * ((causality.warm_up + 1) * causality.frame + causality.look_ahead)
        longer = lengths + [time.example] * -((sum(lengths) - enough) // time.example)
        if time.only_for_tracing:
            yield longer
        else:
            lasts = range(1, 2 * max(causality.frame, time.example) + 1)
            fitting = (
                [*longer, last]
                for last in lasts
                if pieces.allows({time: last}) and whole.allows({time: sum(longer) + last})
            )
            yield from islice(fitting, 2)
    for fallback in (lengths, [time.example] * 2, [shortest] * 2):
        if time.only_for_tracing or whole.allows({time: sum(fallback)}):
            yield fallback
