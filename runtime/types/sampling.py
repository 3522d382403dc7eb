"""The options of one generation request."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real

from ssmrt.runtime.errors import InputError

MAX_TOP_LOGPROBS = 100

_CONSTRAINTS = ("json_schema", "regex", "choice", "grammar")


class DefaultMaxTokens(int):
    """A `max_tokens` that the caller did not choose, which the checkpoint's own limit may lower."""

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> dict[str, str]:
        """Lets the server's OpenAPI schema show the default as the integer that it is."""
        return {"type": "int"}


DEFAULT_MAX_TOKENS = DefaultMaxTokens(256)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to choose tokens and when to stop.

    Where `temperature`, `top_k`, `top_p`, `min_p` or `repetition_penalty` is None, the model's own
    default applies. The order is bias, penalties, schema, temperature, top-k, top-p, min-p.
    """

    max_tokens: int | None = DEFAULT_MAX_TOKENS
    """None runs to an end token or the context limit. 0 only prefills the prompt."""
    temperature: float | None = None
    """0 always takes the likeliest token."""
    top_k: int | None = None
    """0 keeps every token."""
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    """Divides the logits of tokens in the prompt or the reply, as transformers does."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    """This and `presence_penalty` count the reply's tokens only, as OpenAI's API does."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: str | Sequence[str] = ()
    """The reply ends before the first of these. Stored as a tuple."""
    stop_token_ids: Sequence[int] = ()
    """Further end tokens, which `ignore_end_tokens` leaves in force. Stored as a tuple."""
    ignore_end_tokens: bool = False
    min_tokens: int = 0
    """No end token is sampled, and no stop string counts, until the reply has this many tokens."""
    max_reasoning_tokens: int | None = None
    """After this many, the reasoning in a chat's reply is closed and the answer begins."""
    n: int = 1
    """How many replies to sample. They share one prefill of the prompt."""
    logprobs: int | None = None
    """Report each reply token's log-probability, with this many likeliest alternatives."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens."""
    json_schema: Mapping[str, object] | None = None
    """Allow only JSON that fits this schema."""
    regex: str | None = None
    """Allow only text that matches this pattern as a whole."""
    choice: Sequence[str] | None = None
    """Allow only one of these texts."""
    grammar: str | None = None
    """Allow only text of this grammar, in GBNF or Lark."""

    def __post_init__(self) -> None:
        _check_integer("max_tokens", self.max_tokens, 0)
        _check_integer("min_tokens", self.min_tokens, 0, optional=False)
        _check_integer("max_reasoning_tokens", self.max_reasoning_tokens, 0)
        _check_integer("top_k", self.top_k, 0)
        _check_integer("seed", self.seed, -math.inf)
        _check_integer("n", self.n, 1, optional=False)
        _check_integer("logprobs", self.logprobs, 0, MAX_TOP_LOGPROBS)
        _check_integer("prompt_logprobs", self.prompt_logprobs, 0, MAX_TOP_LOGPROBS)
        _check_number("temperature", self.temperature, 0, 1e6)
        _check_number("top_p", self.top_p, 0, 1)
        _check_number("min_p", self.min_p, 0, 1)
        _check_number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        _check_number("presence_penalty", self.presence_penalty, -1e6, 1e6, optional=False)
        _check_number("frequency_penalty", self.frequency_penalty, -1e6, 1e6, optional=False)
        if not isinstance(self.logit_bias, Mapping):
            raise InputError("logit_bias must map token ids to numbers")
        for token, bias in self.logit_bias.items():
            _check_integer("a logit_bias key", token, 0, optional=False)
            _check_number("a logit_bias value", bias, -math.inf, 1e6, optional=False)
        stop = (self.stop,) if isinstance(self.stop, str) else self.stop
        if not isinstance(stop, Sequence) or not all(isinstance(s, str) and s for s in stop):
            raise InputError("stop must be a string or a list of strings, none of them empty")
        if not isinstance(self.stop_token_ids, Sequence):
            raise InputError("stop_token_ids must be a list of token ids")
        for token in self.stop_token_ids:
            _check_integer("each of stop_token_ids", token, 0, optional=False)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(f"min_tokens is over max_tokens, {self.max_tokens}; raise max_tokens")
        self._check_constraint()
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids))
        object.__setattr__(self, "stop", tuple(stop))
        object.__setattr__(self, "logit_bias", dict(self.logit_bias))

    @property
    def is_constrained(self) -> bool:
        return any(getattr(self, name) is not None for name in _CONSTRAINTS)

    def _check_constraint(self) -> None:
        if len(given := [name for name in _CONSTRAINTS if getattr(self, name) is not None]) > 1:
            raise InputError(f"{' and '.join(given)} cannot be combined; give one of them")
        if self.json_schema is not None and not isinstance(self.json_schema, Mapping):
            raise InputError("json_schema must be a mapping, as json.loads returns it")
        if not isinstance(self.regex, str | None) or not isinstance(self.grammar, str | None):
            raise InputError(f"{given[0]} must be a string")
        if (choice := self.choice) is not None:
            is_list = isinstance(choice, Sequence) and not isinstance(choice, str)
            if not (is_list and choice and all(isinstance(text, str) for text in choice)):
                raise InputError("choice must be a list of at least one string")


def _check_integer(
    name: str, value: object, low: float, high: float = math.inf, *, optional: bool = True
) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputError(f"{name} must be an integer, not {value!r:.40}")
    if not low <= int(value) <= high:
        span = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{name} must be {span}, not {value!r:.40}")


def _check_number(
    name: str, value: object, low: float, high: float, *, optional: bool = True
) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Real) or value < low or not value <= high:
        raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {value!r:.40}")
