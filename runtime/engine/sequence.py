"""A request inside the engine, and its sequences: from sampled tokens to the reader's chunks."""

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from ssmrt.runtime.engine.runners.base import Sample
from ssmrt.runtime.engine.sampling.grammar import SchemaMatcher
from ssmrt.runtime.engine.sampling.params import SamplingParams
from ssmrt.runtime.engine.sampling.reference import Logprobs, log_probabilities, require_finite
from ssmrt.runtime.engine.sampling.rules import depend_on_tokens, rule_biases
from ssmrt.runtime.engine.scheduler import SequenceData
from ssmrt.runtime.errors import InputError
from ssmrt.runtime.format.metadata import LanguageMetadata
from ssmrt.runtime.native.binding import LOGITS_NOT_FINITE, NO_TOKEN_ALLOWED
from ssmrt.runtime.text.reply_text import ReplyText
from ssmrt.runtime.text.tokenizer import Tokenizer
from ssmrt.runtime.types.request import Producer
from ssmrt.runtime.types.results import Chunk, FinishReason, Logprob
from ssmrt.runtime.types.sampling import Sampling

_LOWEST_LOGPROB = -1e30  # JSON has no infinity


@dataclass(eq=False, kw_only=True)
class SequenceGroup:
    """A request, as the engine sees it. It has a sequence for each of its `n` replies."""

    producer: Producer
    prompt: "array[int]"
    sampling: Sampling
    max_tokens: int | None
    """`sampling.max_tokens`, cut to the room that is left."""
    metadata: LanguageMetadata
    tokenizer: Tokenizer | None
    schema: Callable[[], SchemaMatcher] | None = None
    """Starts a matcher for one reply."""
    scope: bytes = b""
    is_chat: bool = False
    keep_state: bool = False
    output: str = "logits"
    """The model's output that it wants for the prompt's tokens, if it wants one."""
    output_rows: NDArray[np.float32] | None = None
    """If given, the request is a forward pass only, which fills a row for each prompt token."""

    unfinished: list["Sequence"] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    cached_tokens: int | None = None
    generated: int = 0

    def score(self, rows: NDArray[np.float32], position: int) -> None:
        """Takes the output for the prompt's tokens from `position` on."""
        if self.output_rows is not None:
            require_finite(np.abs(rows).max(initial=0))
            self.output_rows[position : position + len(rows)] = rows
        if (top := self.sampling.prompt_logprobs) is not None:
            following = self.prompt[position + 1 : position + 1 + len(rows)]
            for row, token in zip(rows, following, strict=False):
                ranked = log_probabilities(row[: self.metadata.token_count], token, top)
                self.prompt_logprobs.append(self.logprob(ranked))

    def logprob(self, ranked: Logprobs) -> Logprob:
        spell = self.tokenizer.token_bytes if self.tokenizer else lambda _: b""
        ranked = ranked[: 1 + self.metadata.token_count]
        (token, own), *others = ((t, max(value, _LOWEST_LOGPROB)) for t, value in ranked)
        return Logprob(token, spell(token), own, tuple(Logprob(t, spell(t), v) for t, v in others))


class Sequence(SequenceData):
    """Reply number `index` of a request."""

    def __init__(self, group: SequenceGroup, index: int) -> None:
        super().__init__(tokens=group.prompt[:], scope=group.scope)
        self.prefill_only = group.max_tokens == 0
        self.held_back = int(self.prefill_only and group.output_rows is None)
        self.group = group
        self.index = index
        self._params = SamplingParams.of(group.sampling, group.metadata.defaults, index)
        self.matcher: SchemaMatcher | None = None
        self.cached_logits: NDArray[np.float32] | None = None
        """The prefix cache's logits for its first token, kept while it waits for its first mask."""
        self._rules_vary = depend_on_tokens(group.metadata.rules)
        self._apply_rules()
        ignores_ends = group.sampling.ignore_end_tokens and group.schema is None
        self._end_tokens = () if ignores_ends else group.metadata.end_tokens
        stop = (*group.sampling.stop, *(() if ignores_ends else group.metadata.rules.stop_strings))
        self._text: ReplyText | None = None
        if group.tokenizer is not None:
            self._text = ReplyText(group.tokenizer, stop, starts_text=group.is_chat)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.group.prompt)

    @property
    def may_run_ahead(self) -> bool:
        """Whether the step after its next can be submitted before the next token is known."""
        wants_logits = self.generated == 0 and (
            self.group.sampling.n > 1 or self.scored is not None
        )
        needs_this_step = (
            wants_logits or self.snapshot_points or self.suspect or self.group.keep_state
        )
        return not (needs_this_step or self.matcher or self._params.penalises or self._rules_vary)

    def start_matcher(self) -> None:
        """If there is a schema, starts to follow it, and pauses until the first mask arrives."""
        if self.group.schema is not None and self.matcher is None and not self.prefill_only:
            self.matcher, self.paused = self.group.schema(), True

    def resume(self) -> Chunk | None:
        """Takes the matcher's answer, and returns the last chunk if the reply is now over."""
        assert self.matcher is not None
        self.matcher.receive()
        self.paused = False
        if not (self.matcher.is_complete or self.generated == self.group.max_tokens):
            return None
        text = self._flush_text()
        is_stopped = self.matcher.is_complete or self._hit_stop_string
        return Chunk(self.index, text, finish_reason="stop" if is_stopped else "length")

    def sampling_params(self) -> SamplingParams:
        """For its next token."""
        params = self._params
        if params.penalises:
            params = replace(params, history=self.tokens[:], prompt_length=len(self.group.prompt))
        if self.matcher is not None:
            params = replace(params, forbidden=self.matcher.forbidden())
        return params

    def append(self, sample: Sample) -> Chunk:
        """Takes the next token. Raises `SsmrtError` if sampling found none."""
        token, ranked = sample
        if token == LOGITS_NOT_FINITE:
            require_finite(math.nan)
        if token == NO_TOKEN_ALLOWED:
            raise InputError(
                "logit_bias, the schema and the model's rules leave no token to choose"
            )
        group = self.group
        prompt_logprobs = self._prompt_logprobs()
        self.tokens.append(token)
        group.generated += 1
        if self._rules_vary:
            self._apply_rules()

        text, is_over = "", token in self._end_tokens
        if not is_over:
            text = self._text.push(token) if self._text else ""
            is_over = self._hit_stop_string
        reason: FinishReason | None = None
        if self.matcher is not None and not is_over:
            self.matcher.accept(token)
            self.paused = True  # `resume` decides whether that was the last token
        elif is_over or self.generated == group.max_tokens:
            text += self._flush_text()
            reason = "stop" if is_over or self._hit_stop_string else "length"
        logprobs = () if ranked is None else (group.logprob(ranked),)
        return Chunk(self.index, text, (token,), logprobs, prompt_logprobs, reason)

    def end(self, reason: FinishReason) -> Chunk:
        """The last chunk of a reply that ends without another token."""
        scores = () if reason == "cancelled" else self._prompt_logprobs()
        return Chunk(self.index, self._flush_text(), prompt_logprobs=scores, finish_reason=reason)

    def _apply_rules(self) -> None:
        """Adds the biases that the checkpoint's rules now ask for to the request's own."""
        own = self.group.sampling.logit_bias
        ruled = rule_biases(self.group.metadata, self.tokens, len(self.group.prompt))
        total = {token: own.get(token, 0) + ruled.get(token, 0) for token in (*own, *ruled)}
        self._params = replace(self._params, bias=total)

    @property
    def _hit_stop_string(self) -> bool:
        return self._text is not None and self._text.stopped

    def _flush_text(self) -> str:
        return self._text.flush() if self._text else ""

    def _prompt_logprobs(self) -> tuple[Logprob, ...]:
        return () if self.generated else tuple(self.group.prompt_logprobs)
