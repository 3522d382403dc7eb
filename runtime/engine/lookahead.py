"""Batching on a GPU that draws its own tokens.

While nothing joins the batch, each step is started before the last one's tokens have been read, so
the GPU never waits for Python. A reply that ends unforeseen has then read its last token too.
"""

from dataclasses import dataclass
from typing import cast

from ssmrt.runtime.engine.batching import Batcher
from ssmrt.runtime.engine.continuation import Continuation
from ssmrt.runtime.engine.gpu_runner import Flight, GpuRunner
from ssmrt.runtime.engine.scheduler import Piece
from ssmrt.runtime.engine.steps import Logits
from ssmrt.runtime.errors import InferenceError, SsmrtError


@dataclass
class _Step:
    pieces: list[Piece]
    flight: Flight
    draws: dict[Continuation, int]
    """The replies that draw a token, with the number of the draw."""
    may_be_followed: bool


class LookaheadBatcher(Batcher):
    _runner: GpuRunner
    _under_way: _Step | None = None

    @property
    def is_idle(self) -> bool:
        return self._under_way is None and super().is_idle

    def step(self) -> None:
        """Starts a step, or ends one and perhaps starts the next."""
        if (step := self._under_way) is None:
            if pieces := self._plan():
                self._under_way = self._start_step(pieces)
            return
        self._under_way = None  # also if the next line raises
        self._under_way = self._follow(step)
        self._end_step(step)

    def _start_step(self, pieces: list[Piece]) -> _Step | None:
        requests, draws, rows = list[tuple[int, bytes]](), dict[Continuation, int](), 0
        for sequence, length, wanted in pieces:
            reply, rows = cast(Continuation, sequence), rows + wanted
            if length == reply.pending and not reply.reads_only:
                try:
                    requests.append((rows - 1, reply.request()))
                except SsmrtError as error:
                    self.fail(reply.job, error)
                    return None
                draws[reply] = len(draws)
        steady = len(draws) == len(self._scheduler.running) and all(map(self._may_run_ahead, draws))
        self._counts["steps"] += 1
        return _Step(pieces, self._runner.start(pieces, requests), draws, steady)

    def _may_run_ahead(self, reply: Continuation) -> bool:
        """Not if the state after its prompt is to be cached."""
        return reply.may_run_ahead and (
            reply.drawn > 0 or not self._scheduler.worth_saving(reply, reply.goal, reply.saved)
        )

    def _follow(self, step: _Step) -> _Step | None:
        scheduler = self._scheduler
        if not step.may_be_followed or step.flight.failure is not None:
            return None
        if scheduler.waiting and scheduler.free_slots:
            return None
        going_on = [r for r in step.draws if r.slot >= 0 and r.drawn + 1 != r.job.max_tokens]
        if not going_on or not scheduler.grow_ahead(going_on):
            return None
        pieces = [Piece(reply, 1, 1) for reply in going_on]
        requests = [(row, reply.request(ahead=True)) for row, reply in enumerate(going_on)]
        flight = self._runner.start(pieces, requests, [step.draws[reply] for reply in going_on])
        self._counts["steps"] += 1
        return _Step(pieces, flight, {reply: at for at, reply in enumerate(going_on)}, True)

    def _end_step(self, step: _Step) -> None:
        try:
            tokens = step.flight.tokens()
        except InferenceError as error:
            self._under_way = None  # the failure has waited for it
            self._isolate(step.pieces, error)
            return
        row = 0
        for sequence, length, rows in step.pieces:
            if sequence.slot >= 0:  # or it has ended since the step was started
                sequence.consumed += length
                try:
                    self._take(cast(Continuation, sequence), step, tokens, row, rows)
                except SsmrtError as error:
                    self.fail(cast(Continuation, sequence).job, error)
            row += rows

    def _take(
        self, reply: Continuation, step: _Step, tokens: list[int], row: int, rows: int
    ) -> None:
        flight, draw = step.flight, step.draws.get(reply)
        scores = flight.logits(row, rows) if rows and reply.scored is not None else None
        if draw is None:
            self._deliver(reply, scores)
            return
        self._score(reply, scores)
        top = reply.job.sampling.logprobs
        chunk = reply.accept(tokens[draw], None if top is None else flight.logprobs(draw, top))
        ahead = self._under_way
        if chunk.finish_reason is not None and ahead is not None and reply in ahead.draws:
            reply.consumed += 1
            reply.private |= ahead.flight.failure is not None  # its state is spoilt

        def logits() -> Logits | None:
            return None if ahead is not None else flight.logits(row + rows - 1, 1)[0]

        self._hand_over(reply, chunk, logits)

    def _settle(self) -> None:
        if self._under_way is not None and self._under_way.flight.failure is None:
            self._under_way.flight.tokens()

    def close(self) -> None:
        self._under_way = None
        super().close()
