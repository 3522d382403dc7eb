"""Prompt lookup: if a text's last tokens occurred before, the draft is what followed them then.

The longer the match, the likelier it is to go on. How likely is learnt for each sequence, by
comparing the match with the tokens that really come. That needs no verified drafts, so the estimate
stays current while speculation is backed off.
"""

import bisect
import itertools
from array import array

from ssmrt.runtime.engine.cache.prefix_cache import TOKEN_BYTES
from ssmrt.runtime.engine.speculation.acceptance import AcceptanceRate, Proposal

# From a match's least length to the first guess at how often it goes on for one more token.
_PRIORS = {2: 0.25, 3: 0.4, 4: 0.55, 8: 0.75, 16: 0.88, 32: 0.96}
_PRIOR_WEIGHT = 3
_LENGTHS = tuple(_PRIORS)
_SHORTEST, _LONGEST = _LENGTHS[0], _LENGTHS[-1]
_LEAST_CHANCE = 0.05


class PromptLookup:
    """Follows `tokens`, which may only grow."""

    def __init__(self, tokens: "array[int]") -> None:
        self._tokens = tokens
        self._text = bytearray()
        """The tokens that it has seen, in a form that can be searched at C's speed."""
        self._source = self._matched = 0
        """The last `_matched` of those tokens also come just before position `_source`."""
        self._rates = [AcceptanceRate(prior, _PRIOR_WEIGHT) for prior in _PRIORS.values()]

    def propose(self, most: int) -> Proposal:
        self._catch_up()
        if not self._matched:
            return Proposal()
        chances, chance = [], 1.0
        for length in range(self._matched, self._matched + most):
            if (chance := chance * self._rate(length).value) < _LEAST_CHANCE:
                break
            chances.append(chance)
        # A copy that reaches the end of the text has a period, and goes on with its own start.
        following = itertools.cycle(self._tokens[self._source : self._source + len(chances)])
        return Proposal(list(itertools.islice(following, len(chances))), chances)

    def _rate(self, length: int) -> AcceptanceRate:
        return self._rates[bisect.bisect_right(_LENGTHS, length) - 1]

    def _catch_up(self) -> None:
        new = self._tokens[len(self._text) // TOKEN_BYTES :]
        self._text += new
        for token in new:
            if not self._matched:
                break
            is_hit = token == self._tokens[self._source]
            self._rate(self._matched).record(is_hit)
            self._source += 1
            self._matched = self._matched + 1 if is_hit else 0
        if new:
            self._find_longer_match()

    def _find_longer_match(self) -> None:
        """The longest, and of equals the latest. All its searches make one pass over the text."""
        tokens, text = self._tokens, self._text
        length, end = max(self._matched + 1, _SHORTEST), len(text) - TOKEN_BYTES
        while length <= _LONGEST and (at := text.rfind(text[-TOKEN_BYTES * length :], 0, end)) >= 0:
            end = at + TOKEN_BYTES * length - 1
            if at % TOKEN_BYTES:  # these bytes straddle tokens
                continue
            source = self._source = at // TOKEN_BYTES + length
            most = min(source, _LONGEST)
            while length < most and tokens[source - length - 1] == tokens[-length - 1]:
                length += 1
            self._matched, length = length, length + 1
