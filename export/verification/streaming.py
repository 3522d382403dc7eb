"""Checking that a file run in pieces gives what PyTorch gives for the whole."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from torch import nn

from ssmrt.export.analysis.causality import Causality
from ssmrt.export.module.call import Call
from ssmrt.export.sizes.rules import SizeRules
from ssmrt.export.verification.cases import Case, fresh_case
from ssmrt.export.verification.comparison import largest_distance
from ssmrt.export.verification.running import feeds_for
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
        stream, call, pieces = session.stream(), self.whole.call, []
        for begin, end in pairwise(accumulate(self.lengths, initial=0)):
            tensors = call.tensors
            for axis in self.causality.axes:
                start, size = begin * axis.scale, (end - begin) * axis.scale
                tensors[axis.input] = tensors[axis.input].narrow(axis.index, start, size)
            try:
                pieces.append(stream.run(feeds_for(session, call.with_tensors(tensors))).values())
            except SsmrtError:
                return math.inf
        joined = [
            parts[-1] if axis is None else np.concatenate(parts, axis)
            for parts, axis in zip(
                zip(*pieces, strict=True), self.causality.output_axes, strict=True
            )
        ]
        return largest_distance(joined, self.whole.expected)


def stream_case(
    module: nn.Module, example: Call, causality: Causality, rules: SizeRules
) -> StreamCase | None:
    """The example's length between the shortest pieces allowed. None if PyTorch takes no whole."""
    time = causality.time
    shortest = time.example if time.only_for_tracing else min(rules.nearest(time, 1), time.example)
    for lengths in ([shortest, time.example, shortest, shortest], [shortest, shortest]):
        if whole := fresh_case(module, example, causality.axes, {time: sum(lengths)}):
            return StreamCase(whole, lengths, causality)
    return None
