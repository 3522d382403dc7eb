"""Choosing the next token from one row of logits, or asking a GPU to (csrc/ops/draw.h)."""

import math
import struct
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ssmrt.runtime.errors import InferenceError, InputError
from ssmrt.runtime.format.metadata import GenerationDefaults
from ssmrt.runtime.types.sampling import Sampling

Floats = NDArray[np.float32]

_BLOCK = 256
_GREEDY_BELOW = 1e-6
_LOWEST_LOGPROB = -1e30  # JSON has no infinity
# Below this the exponential is a denormal, which is slow, and no draw could tell it from zero.
_LOWEST_EXPONENT = -80.0

_REQUEST = struct.Struct("4f4i")
_EDIT = np.dtype([("token", "i4"), ("is_repeat", "i4"), ("bias", "f4"), ("penalty", "f4")])
_LOGITS_NOT_FINITE, _NO_TOKEN_ALLOWED = -1, -2
_LARGEST_FLOAT = 1e30
_NO_BIAS = np.empty(0, np.intp), np.empty(0, np.float32)


class Sampler:
    """One reply's options, counts and random numbers, which no other reply shares."""

    def __init__(
        self, sampling: Sampling, defaults: GenerationDefaults, prompt: Sequence[int], index: int
    ) -> None:
        def setting(name: str) -> float:
            value = getattr(sampling, name)
            return float(getattr(defaults, name) if value is None else value)

        self._temperature = setting("temperature")
        self._top_k = min(defaults.top_k if sampling.top_k is None else sampling.top_k, 1 << 31)
        self._top_p, self._min_p = setting("top_p"), setting("min_p")
        self._repetition = setting("repetition_penalty")
        self._presence, self._frequency = sampling.presence_penalty, sampling.frequency_penalty
        self._logit_bias = sampling.logit_bias
        self._seen = set(prompt) if self._repetition != 1 else set()
        self._counts: Counter[int] = Counter()
        self.penalises = bool(self._seen or self._presence or self._frequency)
        """Whether a draw depends on the tokens before it."""
        self.set_rule_biases({})
        self._logprobs = -1 if sampling.logprobs is None else sampling.logprobs
        self._unspent: list[NDArray[np.float64]] = []  # so that a retried draw gets the same
        self._random: np.random.Generator | None = None
        if self._temperature >= _GREEDY_BELOW and self._top_k != 1:
            seed = None if sampling.seed is None else [index, int(sampling.seed) % (1 << 64)]
            self._random = np.random.default_rng(seed)

    def set_rule_biases(self, biases: Mapping[int, float]) -> None:
        """From now on, add these to the request's own `logit_bias`."""
        own = self._logit_bias
        total = {token: own.get(token, 0) + biases.get(token, 0) for token in (*own, *biases)}
        self._bias_tokens, self._bias = _NO_BIAS
        if total:
            self._bias_tokens = np.array(list(total), np.intp)
            self._bias = np.array([b if b > -1e38 else -np.inf for b in total.values()], np.float32)
        self._adjusts = self.penalises or bool(total)

    def draw(self, logits: Floats, forbidden: NDArray[np.bool_] | None = None) -> int:
        """`logits` is left as it was."""
        best = int(logits.argmax())  # which is the first NaN, if there is one
        require_finite(logits[best])
        if self._adjusts or forbidden is not None:
            logits = self._adjusted(logits, forbidden)
            best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            token = _NO_TOKEN_ALLOWED
        elif self._random:
            token = _pick(self._weights(logits, best), self._clocks(len(logits)))
        else:
            token = best
        self.accept(token)
        return token

    def request(
        self, token_count: int, forbidden: NDArray[np.bool_] | None = None, ahead: bool = False
    ) -> bytes:
        """A `DrawRequest` with what follows it, for the next draw or, `ahead`, the one after."""
        if not (self._random or self._adjusts or forbidden is not None):
            return _REQUEST.pack(0, 1, 0, 1, 0, self._logprobs, 0, False)
        edits = self._edits(token_count) if self._adjusts else b""
        header = _REQUEST.pack(
            min(self._temperature, _LARGEST_FLOAT) if self._random else 0,
            self._top_p,
            self._min_p,
            min(self._repetition, _LARGEST_FLOAT),
            min(self._top_k, token_count),
            self._logprobs,
            len(edits) // _EDIT.itemsize,
            forbidden is not None,
        )
        clocks = self._clocks(token_count, ahead).tobytes() if self._random else b""
        mask = b"" if forbidden is None else forbidden.tobytes() + bytes(-token_count % 8)
        return b"".join((header, clocks, edits, mask))

    def accept(self, token: int) -> None:
        """Takes the outcome of a draw. Raises `SsmrtError` if it is a failure."""
        if token == _LOGITS_NOT_FINITE:
            require_finite(math.nan)
        if token == _NO_TOKEN_ALLOWED:
            raise InputError(
                "logit_bias, the schema and the model's rules leave no token to choose"
            )
        del self._unspent[:1]
        if self.penalises:
            self._counts[token] += 1
            self._seen.add(token)

    def _clocks(self, token_count: int, ahead: bool = False) -> NDArray[np.float64]:
        assert self._random is not None
        while len(self._unspent) <= ahead:
            count = _BLOCK + -(-token_count // _BLOCK)
            self._unspent.append(self._random.standard_exponential(count) + 1e-200)
        return self._unspent[ahead]

    def _edits(self, token_count: int) -> bytes:
        seen = np.fromiter(self._seen, np.intp, len(self._seen))
        seen = seen[seen < token_count]
        edits = np.zeros(len(tokens := np.union1d(seen, self._bias_tokens)), _EDIT)
        edits["token"] = tokens
        edits["is_repeat"][tokens.searchsorted(seen)] = True
        edits["bias"][tokens.searchsorted(self._bias_tokens)] = self._bias
        if self._counts:
            counts = np.fromiter(self._counts.values(), np.float32)
            drawn = tokens.searchsorted(list(self._counts))
            edits["penalty"][drawn] = self._presence + self._frequency * counts
        return edits.tobytes()

    def _adjusted(self, logits: Floats, forbidden: NDArray[np.bool_] | None) -> Floats:
        logits = logits.copy()
        logits[self._bias_tokens] += self._bias
        if self._repetition != 1:
            seen = np.fromiter(self._seen, np.intp, len(self._seen))
            seen = seen[seen < len(logits)]
            values = logits[seen]
            logits[seen] = np.where(
                values > 0, values / self._repetition, values * self._repetition
            )
        if self._counts and (self._presence or self._frequency):
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[list(self._counts)] -= self._presence + self._frequency * counts
        if forbidden is not None:
            logits[forbidden] = -np.inf
        return logits

    def _weights(self, logits: Floats, best: int) -> Floats:
        """Probabilities up to a factor, zero where cut, padded to whole blocks."""
        padded = np.zeros(-(-len(logits) // _BLOCK) * _BLOCK, np.float32)
        weights = padded[: len(logits)]
        np.subtract(logits, logits[best], out=weights)
        np.maximum(weights, _LOWEST_EXPONENT * self._temperature, out=weights)
        weights *= 1 / self._temperature
        np.exp(weights, out=weights)
        weights *= weights >= max(self._cut(weights), self._min_p, math.exp(_LOWEST_EXPONENT + 1))
        return padded

    def _cut(self, weights: Floats) -> float:
        """The least weight that top-k and top-p keep. The greatest weight is 1."""
        kept, cut = weights, 0.0
        if 0 < self._top_k < len(weights):
            kept = np.partition(weights, -self._top_k)[-self._top_k :]
            cut = float(kept[0])
        if self._top_p < 1:
            total = float(kept.sum())
            # All the tokens under this floor together weigh less than what top-p drops.
            floor = min((1 - self._top_p) * total / len(kept), 1.0)
            ranked = np.sort(kept.compress(kept >= floor))[::-1]
            last = int(np.searchsorted(ranked.cumsum(dtype=np.float64), self._top_p * total))
            cut = float(ranked[min(last, len(ranked) - 1)])
        return cut


def _pick(weights: Floats, clocks: NDArray[np.float64]) -> int:
    """Picks a block, then a token in it, each by a race of exponential clocks.

    This takes a few hundred random numbers, the same count for every token. Unlike a search of the
    cumulative sum, its winner almost never changes with the rounding that batching brings.
    """
    blocks = weights.reshape(-1, _BLOCK)
    block = int((blocks.sum(axis=1) / clocks[_BLOCK:]).argmax())
    return block * _BLOCK + int((blocks[block] / clocks[:_BLOCK]).argmax())


def require_finite(largest: float | np.floating) -> None:
    if not math.isfinite(largest):
        raise InferenceError(
            "the model gave logits that are not finite; if it is an fp16 export, try bf16 or fp32"
        )


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


def log_probabilities(logits: Floats, token: int, top: int) -> list[tuple[int, float]]:
    """(token, log-probability) for `token`, then for the `top` likeliest tokens, best first."""
    largest = logits.max()
    require_finite(largest)
    weights = np.maximum(logits - largest, _LOWEST_EXPONENT)
    log_total = float(largest) + math.log(np.exp(weights, out=weights).sum())
    tokens = [token]
    if top := min(top, len(logits)):
        leaders = np.flatnonzero(logits >= np.partition(logits, -top)[-top])
        tokens += leaders[np.argsort(-logits[leaders], kind="stable")[:top]].tolist()
    values = (float(logits[t]) - log_total if t < len(logits) else -math.inf for t in tokens)
    return [(t, finite(value)) for t, value in zip(tokens, values, strict=True)]
