"""Steps on our own provider's GPU, which draws the tokens itself and may run one step ahead."""

import itertools
from array import array
from collections.abc import Sequence

import numpy as np

from ssmrt.runtime.engine.cache.capacity import Capacity
from ssmrt.runtime.engine.cache.gpu_slots import GpuSlots
from ssmrt.runtime.engine.cache.state_pools import GpuPool, PoolGroup
from ssmrt.runtime.engine.scheduler import Piece
from ssmrt.runtime.engine.steps import Logits, index_lists
from ssmrt.runtime.errors import InferenceError
from ssmrt.runtime.format.model_file import BFLOAT16
from ssmrt.runtime.format.signature import PackedLayout
from ssmrt.runtime.native.gpu_memory import GpuMemory
from ssmrt.runtime.native.stepper import CompiledGraph, Stepper


class Flight:
    """A step that has been started. Its results last until the step after the next is started."""

    def __init__(self, stepper: Stepper, turn: int, draws: int, vocabulary: int) -> None:
        self._stepper, self._turn, self._draws = stepper, turn, draws
        self._vocabulary = vocabulary
        self.failure: str | None = None
        """Why it did not start. The error itself would tie this to the frames that raise it."""

    def tokens(self) -> list[int]:
        """Waits for the draws. After an `InferenceError` its sequences' state is undefined."""
        if self.failure is not None:
            raise InferenceError(self.failure)
        return self._stepper.finish(self._turn, self._draws)

    def logprobs(self, draw: int, top: int) -> list[tuple[int, float]]:
        return self._stepper.logprobs(self._turn, draw, top)

    def logits(self, first_row: int, rows: int) -> Logits:
        """Only until the next step is started."""
        logits = np.empty((rows, self._vocabulary), np.float32)
        self._stepper.read_logits(first_row, logits)
        return logits


class GpuRunner:
    def __init__(
        self,
        graph: CompiledGraph,
        layout: PackedLayout,
        token_count: int,
        capacity: Capacity,
        gpu: GpuMemory,
    ) -> None:
        bf16 = any(spec.dtype == BFLOAT16 for spec in layout.slot_states)
        # It is freed first, and waits for the steps that use the pools.
        self._stepper = Stepper(graph, capacity.slots, token_count, bf16)
        slots = [GpuPool(spec, capacity.slots, gpu) for spec in layout.slot_states]
        self.pages = PoolGroup([GpuPool(spec, capacity.pages, gpu) for spec in layout.paged_states])
        self.slots = GpuSlots(slots, self._stepper, gpu)
        for pool in (*slots, *self.pages.pools):
            self._stepper.bind(pool.spec.past, pool.address, pool.count)
        self._vocabulary = layout.vocabulary
        self._turns = itertools.cycle((0, 1))

    def run(self, pieces: Sequence[Piece]) -> Logits:
        flight = self.start(pieces, [])
        flight.tokens()
        return flight.logits(0, max(1, sum(piece.rows for piece in pieces)))

    def start(
        self,
        pieces: Sequence[Piece],
        draws: Sequence[tuple[int, bytes]],
        follows: list[int] | None = None,
    ) -> Flight:
        """`draws` are rows of logits, each with its `Sampler.request`.

        With `follows`, each piece is of one token that the host has not seen yet: that draw of the
        step before.
        """
        lists = index_lists(pieces, bool(self.pages.pools), follows)
        width = len(lists.block_table) // len(pieces)
        counts = len(lists.input_ids), len(pieces), len(lists.logit_rows), width
        step = array("i", (*counts, follows is not None, len(draws)))
        for values in lists:
            step.extend(values)
        entries, place = array("i"), 8 * len(draws)
        for row, request in draws:
            entries.extend((row, place))
            place += len(request)
        requests = b"".join([entries.tobytes(), *(request for _, request in draws)])
        turn = next(self._turns)
        flight = Flight(self._stepper, turn, len(draws), self._vocabulary)
        try:
            self._stepper.start(turn, step.tobytes(), requests)
        except InferenceError as error:
            flight.failure = str(error)
        return flight
