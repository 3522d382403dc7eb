"""Sampling in numpy: the definition of csrc/ops/sampling.h, also used for uncompiled models."""

import math

import numpy as np
from numpy.typing import NDArray

from ssmrt.runtime.engine.sampling.params import GOLDEN_RATIO, SamplingParams
from ssmrt.runtime.errors import InferenceError
from ssmrt.runtime.native.binding import LOGITS_NOT_FINITE, NO_TOKEN_ALLOWED

Floats = NDArray[np.float32]
Logprobs = list[tuple[int, float]]
"""(token, log-probability) for one token, and then for the likeliest tokens, best first."""

_BLOCK = 256
_GREEDY_BELOW = 1e-6
# Below this the exponential is nearly denormal, which is slow, and no sample could tell it from 0.
_LOWEST_EXPONENT = -80.0
_LARGEST_FLOAT = 1e30


def sample(logits: Floats, params: SamplingParams, position: int) -> int:
    """The token at `position`, or the C API's negative code for a failure."""
    best = int(logits.argmax())  # which is the first NaN, if there is one
    if not math.isfinite(logits[best]):
        return LOGITS_NOT_FINITE
    if params.penalises or params.bias or params.allowed is not None:
        logits = _adjusted(logits, params)
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            return NO_TOKEN_ALLOWED
    if params.temperature < _GREEDY_BELOW or params.top_k == 1:
        return best
    # An exponential race among the blocks, and then within the winner. Unlike a search of the
    # cumulative sum, its outcome almost never changes with the rounding that batching brings.
    blocks = _weights(logits, best, params).reshape(-1, _BLOCK)
    times = _exponentials(params.seed, position + params.position_offset, _BLOCK + len(blocks))
    block = int((blocks.sum(axis=1) / times[_BLOCK:]).argmax())
    return block * _BLOCK + int((blocks[block] / times[:_BLOCK]).argmax())


def _adjusted(logits: Floats, params: SamplingParams) -> Floats:
    logits, history = logits.copy(), np.array(params.history)
    tokens, values = map(np.asarray, params.bias_arrays)
    logits[tokens] += values
    if (repetition := min(params.repetition_penalty, _LARGEST_FLOAT)) != 1:
        seen = history[history < len(logits)]  # a prompt may hold padding ids
        values = logits[seen]
        logits[seen] = np.where(values > 0, values / repetition, values * repetition)
    if params.presence_penalty or params.frequency_penalty:
        tokens, counts = np.unique(history[params.prompt_length :], return_counts=True)
        logits[tokens] -= params.presence_penalty + params.frequency_penalty * counts.astype("f")
    if params.allowed is not None:
        bits = np.frombuffer(params.allowed, np.uint8)
        logits[np.unpackbits(bits, count=len(logits), bitorder="little") == 0] = -np.inf
    return logits


def _weights(logits: Floats, best: int, params: SamplingParams) -> Floats:
    """Probabilities up to a factor, zero where they are cut off, padded to whole blocks."""
    temperature = params.temperature
    padded = np.zeros(-(-len(logits) // _BLOCK) * _BLOCK, np.float32)
    weights = padded[: len(logits)]
    np.subtract(logits, logits[best], out=weights)
    np.maximum(weights, _LOWEST_EXPONENT * temperature, out=weights)
    weights *= 1 / temperature
    np.exp(weights, out=weights)
    least = _least_kept(weights, params.top_k, params.top_p)
    weights *= weights >= max(least, params.min_p, math.exp(_LOWEST_EXPONENT + 1))
    return padded


def _least_kept(weights: Floats, top_k: int, top_p: float) -> float:
    """The least weight that top-k and top-p keep. The greatest weight is 1."""
    kept, least = weights, 0.0
    if 0 < top_k < len(weights):
        kept = np.partition(weights, -top_k)[-top_k:]
        least = float(kept[0])
    if top_p < 1:
        total = float(kept.sum())
        # All the tokens under this floor together weigh less than what top-p drops.
        floor = min((1 - top_p) * total / len(kept), 1.0)
        ranked = np.sort(kept.compress(kept >= floor))[::-1]
        last = int(np.searchsorted(ranked.cumsum(dtype=np.float64), top_p * total))
        least = float(ranked[min(last, len(ranked) - 1)])
    return least


def _exponentials(seed: int, position: int, count: int) -> NDArray[np.float64]:
    """Random numbers of mean 1, from SplitMix64. They depend on nothing but the arguments."""
    key = _mix_bits(_mix_bits(np.array([seed], np.uint64)) + np.uint64(position))
    bits = _mix_bits(key + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(GOLDEN_RATIO))
    times: NDArray[np.float64] = -np.log(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)
    return times


def _mix_bits(z: NDArray[np.uint64]) -> NDArray[np.uint64]:
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


def require_finite(largest: float | np.floating) -> None:
    if not math.isfinite(largest):
        raise InferenceError(
            "the model gave logits that are not finite; if it is an fp16 export, try bf16 or fp32"
        )


def log_probabilities(logits: Floats, token: int, top: int) -> Logprobs:
    largest = logits.max()
    require_finite(largest)
    weights = np.maximum(logits - largest, _LOWEST_EXPONENT)
    log_total = float(largest) + math.log(np.exp(weights, out=weights).sum())
    tokens = [token]
    if top := min(top, len(logits)):
        leaders = np.flatnonzero(logits >= np.partition(logits, -top)[-top])
        tokens += leaders[np.argsort(-logits[leaders], kind="stable")[:top]].tolist()
    return [(t, float(logits[t]) - log_total if t < len(logits) else -math.inf) for t in tokens]
