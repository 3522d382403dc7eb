"""How long a decode step takes, by its numbers of sequences and drafts, from the steps so far.

A rough formula gives the shape: a step costs as much as `free_tokens` tokens for reading the
weights, and then grows with its tokens. Measurements set the scale, separately for each power of
two of sequences and of drafts. They span the engine's own work too, so on a GPU they include the
idle time around a step that could not be overlapped.
"""

from collections import Counter, deque

_WINDOW, _LEAST_SAMPLES = 8, 3
# The first steps of a size launch their kernels one by one, and capture them as a graph.
_UNTIMED_STEPS = 2
# A figure that nothing has renewed for this many steps is dropped, and so is measured again.
_LIFETIME_STEPS = 512
_DRAFTING_FACTOR = 1.1


class _Scale:
    def __init__(self) -> None:
        self.recent: deque[float] = deque(maxlen=_WINDOW)
        self.value = 0.0
        """The lower quartile. Any step may stall, and few are quicker than they should be."""
        self.renewed_at = 0


class StepCosts:
    def __init__(self, free_tokens: int) -> None:
        self._free_tokens = free_tokens
        self._scales: dict[tuple[int, int], _Scale] = {}
        self._sightings: Counter[tuple[int, int]] = Counter()
        self._steps = 0

    def record(self, sequences: int, drafts: int, seconds: float) -> None:
        self._steps += 1
        size = sequences, drafts if drafts < 8 else drafts | 7  # larger steps are padded
        if self._sightings[size] < _UNTIMED_STEPS:
            self._sightings[size] += 1
            return
        bucket = sequences.bit_length(), drafts.bit_length()
        scale = self._scales.get(bucket)
        if scale is None or self._steps - scale.renewed_at > _LIFETIME_STEPS:
            scale = self._scales[bucket] = _Scale()
        scale.recent.append(seconds / self.shape(sequences, drafts))
        scale.value = sorted(scale.recent)[len(scale.recent) // 4]
        scale.renewed_at = self._steps

    def seconds(self, sequences: int, drafts: int = 0) -> float | None:
        """Unmeasured drafts go by the scale of fewer. None until plain steps have been timed."""
        if self._scale(sequences, 0) is None:
            return None
        scales = (self._scale(sequences, bits) for bits in range(drafts.bit_length(), -1, -1))
        return next(filter(None, scales)).value * self.shape(sequences, drafts)

    def shape(self, sequences: int, drafts: int = 0) -> float:
        """The formula alone, in units of one token's arithmetic."""
        return (self._free_tokens + sequences + drafts) * (_DRAFTING_FACTOR if drafts else 1)

    def _scale(self, sequences: int, draft_bits: int) -> _Scale | None:
        scale = self._scales.get((sequences.bit_length(), draft_bits))
        if scale is None or self._steps - scale.renewed_at > _LIFETIME_STEPS:
            return None
        return scale if len(scale.recent) >= _LEAST_SAMPLES else None
