"""Drafts from a checkpoint's prediction head, a model of one layer with its own KV cache.

The head reads the model's hidden state after a token together with the next token, and predicts the
one after that. For a longer draft it reads its own hidden state and prediction in the same way.

It reads only what the model computed while the head was in use. What it misses, such as a cached
prefix, can lower the acceptance rate but cannot change a reply.
"""

import itertools
import logging
import operator
import time
import weakref
from array import array
from collections import deque
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ssmrt.runtime.engine.runners.base import ModelRunner, Step, StepInput
from ssmrt.runtime.engine.sampling.reference import Floats
from ssmrt.runtime.engine.scheduler import ScheduledChunk, SequenceData
from ssmrt.runtime.engine.sequence import Sequence
from ssmrt.runtime.engine.speculation.acceptance import AcceptanceRate, Proposal
from ssmrt.runtime.engine.speculation.step_costs import StepCosts
from ssmrt.runtime.errors import InferenceError
from ssmrt.runtime.format.prediction_head import TOKEN_STATES

_MOST_DRAFTS = 4
_MOST_UNREAD = 2048  # of a longer prompt it reads the end
_LONGEST_SHARED_CHUNK = 32
# First guesses: the acceptance of a first draft and of a later one, and a step beside the model's.
_PRIORS, _PRIOR_WEIGHT, _COST_SHARE = (0.7, 0.55), 2, 0.15
# Unused, it learns nothing. So it gets a fresh trial after this many steps, and then twice as many.
_FIRST_RETRY_STEPS, _LAST_RETRY_STEPS = 256, 16384

_log = logging.getLogger("ssmrt.runtime")


class _Reader(SequenceData):
    """The head's side of a sequence. It uses the same page numbers, in the head's own pools."""

    def __init__(self, sequence: Sequence) -> None:
        super().__init__(tokens=array("i"), slot=sequence.slot, pages=sequence.pages)
        self.unread: deque[Floats] = deque(maxlen=_MOST_UNREAD)
        """The model's hidden states after each of its tokens up to position `end`."""
        self.end = 0
        self.drafted: list[tuple[int, int]] = []
        """The position and the token of each of its last drafts."""

    def cut_to(self, end: int) -> None:
        """Drops the states of rejected drafts, or all that are unread if a gap follows them."""
        extra = self.end - end if end <= self.end else len(self.unread)
        for _ in range(min(extra, len(self.unread))):
            self.unread.pop()
        self.end = end

    def take(self, sequence: Sequence, count: int) -> list[Floats]:
        """The first unread states. It gains the tokens that follow them."""
        first = self.end - len(self.unread) + 1
        self.tokens += sequence.tokens[first : first + count]
        return [self.unread.popleft() for _ in range(count)]


class PredictionHead:
    """`runner` must have as many slots and pages as the model's."""

    INPUT = TOKEN_STATES

    def __init__(self, runner: ModelRunner, free_tokens: int, step_tokens: int) -> None:
        self._runner, self._free_tokens, self._step_tokens = runner, free_tokens, step_tokens
        self._readers = weakref.WeakKeyDictionary[Sequence, _Reader]()
        self._forget_estimates()
        self._idle_steps, self._retry_steps = 0, _FIRST_RETRY_STEPS
        self._has_failed = False

    def chances(self, most: int) -> list[float]:
        """As in a `Proposal` of at most so many tokens."""
        first, later = (rate.value for rate in self._rates)
        count = 0 if self._has_failed else min(most, _MOST_DRAFTS)
        return list(itertools.accumulate([first, *[later] * count][:count], operator.mul))

    def seconds(self, sequences: int, model_seconds: float) -> float:
        """Of drafting one token for each sequence, given the time of the model's own step."""
        return self._costs.seconds(sequences) or _COST_SHARE * model_seconds

    def observe(self, chunks: list[ScheduledChunk[Sequence]], step: Step | None) -> None:
        """Takes the hidden states of a finished step, if it has them, and judges its drafts."""
        if step is None:
            self._idle()
            return
        self._idle_steps, row = 0, 0
        for chunk in chunks:
            sequence, count = chunk.sequence, chunk.length + len(chunk.drafts)
            row += count
            if sequence.slot < 0 or sequence.prefill_only:
                continue
            reader, wanted = self._reader(sequence), min(count, _MOST_UNREAD)
            reader.cut_to(chunk.start)
            reader.unread.extend(step.read(TOKEN_STATES, row - wanted, wanted))
            reader.end += count
            self._judge(reader, sequence)

    def propose(self, depths: Mapping[Sequence, int]) -> dict[Sequence, Proposal]:
        """For those of the sequences whose last hidden state it has."""
        ready = {}
        for sequence, depth in depths.items():
            reader = self._reader(sequence)
            reader.cut_to(sequence.computed)
            if reader.unread and sequence.pending == 1:
                ready[sequence] = depth
        try:
            drafts = self._draft(ready) if ready else {}
        except InferenceError as error:
            _log.warning("the prediction head is no longer used, because %s", error)
            self._has_failed = True
            return {}
        return {s: Proposal(tokens, self.chances(len(tokens))) for s, tokens in drafts.items()}

    def _draft(self, depths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        readers = {sequence: self._reader(sequence) for sequence in depths}
        states: list[Floats] = []
        for sequence, reader in readers.items():
            while len(reader.unread) > _LONGEST_SHARED_CHUNK:
                count = min(len(reader.unread) - 1, self._step_tokens)
                self._submit([reader], reader.take(sequence, count), rows=0).wait()
            states += reader.take(sequence, len(reader.unread))
        read = {reader: len(reader.tokens) for reader in readers.values()}
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in depths}
        # It samples with the random numbers that the model will use, so the two tend to agree.
        params = {
            s: replace(s.sampling_params(), logprobs=None, position_offset=len(s.tokens) - read[r])
            for s, r in readers.items()
        }
        while readers:
            started = time.perf_counter()
            step = self._submit(list(readers.values()), states, rows=1)
            step.sample([params[sequence] for sequence in readers])
            samples, hidden = step.wait(), step.read("hidden_states", 0, len(readers))
            self._costs.record(len(readers), 0, time.perf_counter() - started)
            states = []
            for sequence, (token, _), state in zip(list(readers), samples, hidden, strict=True):
                reader, own = readers[sequence], drafts[sequence]
                if token >= 0:
                    reader.drafted.append((len(sequence.tokens) + len(own), token))
                    own.append(token)
                if token < 0 or len(own) == depths[sequence]:
                    del readers[sequence], reader.tokens[read[reader] :]
                    reader.computed = read[reader]
                else:
                    reader.tokens.append(token)
                    states.append(state)
                    params[sequence].allowed = None  # only the first draft's mask is known
        return drafts

    def _submit(self, readers: list[_Reader], states: list[Floats], rows: int) -> Step:
        chunks = [
            ScheduledChunk(reader, reader.computed, reader.pending, rows) for reader in readers
        ]
        outputs = ("logits", "hidden_states") if rows else ()
        step = self._runner.submit(StepInput(chunks, outputs, token_states=np.stack(states)))
        for reader in readers:
            reader.computed = len(reader.tokens)
        return step

    def _reader(self, sequence: Sequence) -> _Reader:
        """A sequence gets a new block table whenever it is admitted, and so a new reader."""
        reader = self._readers.get(sequence)
        if reader is None or reader.pages is not sequence.pages:
            reader = self._readers[sequence] = _Reader(sequence)
        return reader

    def _judge(self, reader: _Reader, sequence: Sequence) -> None:
        for depth, (position, token) in enumerate(reader.drafted):
            if position >= len(sequence.tokens):
                break
            is_hit = sequence.tokens[position] == token
            self._rates[min(depth, 1)].record(is_hit)
            if not is_hit:
                break
        reader.drafted.clear()

    def _idle(self) -> None:
        self._idle_steps += 1
        if self._idle_steps >= self._retry_steps:
            self._forget_estimates()
            self._idle_steps, self._retry_steps = 0, min(2 * self._retry_steps, _LAST_RETRY_STEPS)

    def _forget_estimates(self) -> None:
        self._rates = [AcceptanceRate(prior, _PRIOR_WEIGHT) for prior in _PRIORS]
        self._costs = StepCosts(self._free_tokens)
