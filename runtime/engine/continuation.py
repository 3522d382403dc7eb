"""One reply being written: from rows of logits to chunks."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ssmrt.runtime.engine.sampling.grammar import SchemaMatcher
from ssmrt.runtime.engine.sampling.rules import depend_on_tokens, rule_biases
from ssmrt.runtime.engine.sampling.sampler import Sampler, finite, log_probabilities, require_finite
from ssmrt.runtime.engine.scheduler import Sequence
from ssmrt.runtime.format.metadata import LanguageMetadata
from ssmrt.runtime.text.reply_text import ReplyText
from ssmrt.runtime.text.tokenizer import Tokenizer
from ssmrt.runtime.types.request import Producer
from ssmrt.runtime.types.results import Chunk, FinishReason, Logprob
from ssmrt.runtime.types.sampling import Sampling


@dataclass(eq=False, kw_only=True)
class Job:
    """A request, as the engine sees it: what its replies have in common."""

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
    all_logits: NDArray[np.float32] | None = None
    """Filled with the logits after each prompt token but the last, if given."""

    unfinished: list["Continuation"] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    cached_tokens: int | None = None
    drawn: int = 0

    def score(self, logits: NDArray[np.float32], position: int) -> None:
        """Takes the logits that follow the prompt's tokens from `position` on."""
        if self.all_logits is not None:
            require_finite(np.abs(logits).max(initial=0))
            self.all_logits[position : position + len(logits)] = logits
        if (top := self.sampling.prompt_logprobs) is not None:
            following = self.prompt[position + 1 : position + 1 + len(logits)]
            for row, token in zip(logits, following, strict=False):
                ranked = log_probabilities(row[: self.metadata.token_count], token, top)
                self.prompt_logprobs.append(self.logprob(ranked))

    def logprob(self, ranked: list[tuple[int, float]]) -> Logprob:
        """From a token's log-probability, followed by those of the likeliest."""
        spell = self.tokenizer.token_bytes if self.tokenizer else lambda _: b""
        (token, own), *others = ranked[: 1 + self.metadata.token_count]
        return Logprob(token, spell(token), own, tuple(Logprob(t, spell(t), v) for t, v in others))


class Continuation(Sequence):
    """Reply number `index` of a job."""

    def __init__(self, job: Job, index: int) -> None:
        super().__init__(tokens=job.prompt[:], reads_only=job.max_tokens == 0, scope=job.scope)
        self.job = job
        self.index = index
        self._sampler = Sampler(job.sampling, job.metadata.defaults, job.prompt, index)
        self.matcher: SchemaMatcher | None = None
        self.cached_logits: NDArray[np.float32] | None = None
        """The prefix cache's logits for its first token, kept while it waits for its first mask."""
        self._rules_vary = depend_on_tokens(job.metadata.rules)
        self._apply_rules()
        ignores_ends = job.sampling.ignore_end_tokens and job.schema is None
        self._end_tokens = () if ignores_ends else job.metadata.end_tokens
        stop = (*job.sampling.stop, *(() if ignores_ends else job.metadata.rules.stop_strings))
        self._text = job.tokenizer and ReplyText(job.tokenizer, stop, starts_text=job.is_chat)

    @property
    def drawn(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    @property
    def may_run_ahead(self) -> bool:
        """Whether its next two draws can be asked for before the first is known."""
        wants_logits = self.drawn == 0 and (self.job.sampling.n > 1 or self.scored is not None)
        needs_this_step = wants_logits or self.marks or self.suspect or self.job.keep_state
        return not (needs_this_step or self.matcher or self._sampler.penalises or self._rules_vary)

    def start_matcher(self) -> None:
        """If there is a schema, starts to follow it, and pauses until the first mask arrives."""
        if self.job.schema is not None and self.matcher is None and not self.reads_only:
            self.matcher, self.paused = self.job.schema(), True

    def resume(self) -> Chunk | None:
        """Takes the matcher's answer, and returns the last chunk if the reply is now over."""
        assert self.matcher is not None
        self.matcher.receive()
        self.paused = False
        if not (self.matcher.is_complete or self.drawn == self.job.max_tokens):
            return None
        text = self._flush_text()
        is_stopped = self.matcher.is_complete or self._hit_stop_string
        return Chunk(self.index, text, finish_reason="stop" if is_stopped else "length")

    def extend(self, logits: NDArray[np.float32]) -> Chunk:
        """Draws the next token. Raises `SsmrtError` if there is none to draw."""
        real, top = logits[: self.job.metadata.token_count], self.job.sampling.logprobs
        token = self._sampler.draw(real, self.matcher.forbidden() if self.matcher else None)
        return self._append(token, None if top is None else log_probabilities(real, token, top))

    def request(self, *, ahead: bool = False) -> bytes:
        """The first half of `extend`, for a GPU that draws. `accept` takes its answer."""
        forbidden = self.matcher.forbidden() if self.matcher else None
        return self._sampler.request(self.job.metadata.token_count, forbidden, ahead)

    def accept(self, token: int, ranked: list[tuple[int, float]] | None) -> Chunk:
        self._sampler.accept(token)
        return self._append(token, ranked and [(t, finite(value)) for t, value in ranked])

    def _append(self, token: int, ranked: list[tuple[int, float]] | None) -> Chunk:
        job = self.job
        prompt_logprobs = self._prompt_logprobs()
        self.tokens.append(token)
        job.drawn += 1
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
        elif is_over or self.drawn == job.max_tokens:
            text += self._flush_text()
            reason = "stop" if is_over or self._hit_stop_string else "length"
        logprobs = () if ranked is None else (job.logprob(ranked),)
        return Chunk(self.index, text, (token,), logprobs, prompt_logprobs, reason)

    def end(self, reason: FinishReason) -> Chunk:
        """The last chunk of a reply that ends without another token."""
        scores = () if reason == "cancelled" else self._prompt_logprobs()
        return Chunk(self.index, self._flush_text(), prompt_logprobs=scores, finish_reason=reason)

    def _apply_rules(self) -> None:
        self._sampler.set_rule_biases(
            rule_biases(self.job.metadata, self.tokens, len(self.job.prompt))
        )

    @property
    def _hit_stop_string(self) -> bool:
        return self._text is not None and self._text.stopped

    def _flush_text(self) -> str:
        return self._text.flush() if self._text else ""

    def _prompt_logprobs(self) -> tuple[Logprob, ...]:
        return () if self.drawn else tuple(self.job.prompt_logprobs)
