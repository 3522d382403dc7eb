"""A request inside the engine, and its sequences: from sampled tokens to the reader's chunks."""

import math
from array import array
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from ssmrt.runtime.chat.parser import Entry
from ssmrt.runtime.engine.cache.prefix_cache import Snapshot
from ssmrt.runtime.engine.output import ReplyOutput
from ssmrt.runtime.engine.planning import ReplyPlan
from ssmrt.runtime.engine.runners.base import Sample
from ssmrt.runtime.engine.sampling.grammar import Matcher, Matchers
from ssmrt.runtime.engine.sampling.params import SamplingParams, only
from ssmrt.runtime.engine.sampling.reference import (
    Floats,
    Logprobs,
    log_probabilities,
    require_finite,
)
from ssmrt.runtime.engine.sampling.rules import depend_on_tokens, rule_biases
from ssmrt.runtime.engine.scheduler import SequenceData
from ssmrt.runtime.engine.speculation.prompt_lookup import PromptLookup
from ssmrt.runtime.errors import InputError
from ssmrt.runtime.format.metadata import LanguageMetadata
from ssmrt.runtime.native.binding import LOGITS_NOT_FINITE, NO_TOKEN_ALLOWED
from ssmrt.runtime.text.tokenizer import Tokenizer
from ssmrt.runtime.types.prompts import Chat
from ssmrt.runtime.types.request import Producer
from ssmrt.runtime.types.results import Chunk, FinishReason, Logprob, join_chunks
from ssmrt.runtime.types.sampling import Sampling

_LOWEST_LOGPROB = -1e30  # JSON has no infinity

Outcome = Sample | Floats
"""What is known of a token before it is appended: its sample, or the logits to sample it from."""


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
    plan: ReplyPlan = field(default_factory=ReplyPlan)
    matchers: Matchers | None = None
    """Needed if the plan has constraints."""
    scope: bytes = b""
    base: Snapshot | None = None
    """The saved state that the prompt begins with."""
    keep_state: bool = False
    output: str = "logits"
    """The model's output that it wants for the prompt's tokens, if it wants one."""
    output_rows: NDArray[np.float32] | None = None
    """If given, the request is a forward pass only, which fills a row for each prompt token."""

    unfinished: list["Sequence"] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    cached_tokens: int | None = None
    generated: int = 0
    reasoning_tokens: int = 0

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
        super().__init__(tokens=group.prompt[:], scope=group.scope, base=group.base)
        self.prefill_only = group.max_tokens == 0
        self.held_back = int(self.prefill_only and group.output_rows is None)
        self.group = group
        self.index = index
        self.generated = 0
        self.matcher: Matcher | None = None
        self.forks: list[Sequence] = []
        """The request's other sequences, until they start from its state after the prompt."""
        self.outcomes: deque[tuple[int | None, Outcome]] = deque()
        """Of its next tokens. Each after the first holds only if it follows the draft beside it."""
        self.lookup = PromptLookup(self.tokens)
        sampling, plan, metadata = group.sampling, group.plan, group.metadata
        self._params = SamplingParams.of(sampling, metadata.defaults, index)
        self._params.history, self._params.prompt_length = self.tokens, len(group.prompt)
        self._output = ReplyOutput(index, sampling, plan, metadata, group.tokenizer)
        self._chunks: list[Chunk] | None = [] if group.keep_state and plan.chat else None
        ignores_ends = sampling.ignore_end_tokens and not plan.constraints
        self._end_tokens = {
            *sampling.stop_token_ids,
            *(() if ignores_ends else metadata.end_tokens),
        }
        self._has_begun = False
        self._reasoning_tokens = 0
        self._forced: deque[int] = deque()
        """The tokens that close reasoning which has used up its budget."""
        self._rules_vary = depend_on_tokens(metadata.rules)
        self._bans_ends = False
        self._prepare_next_token(is_first=True)

    @property
    def forced_tokens(self) -> deque[int]:
        """Its next tokens, for as long as a constraint or its reasoning's budget dictates them."""
        return self._forced if self.matcher is None else self.matcher.forced

    def awaits_token(self, end: int) -> bool:
        """Whether its next token comes from the logits of a chunk that ends at `end`."""
        return end == len(self.tokens) and self.slot >= 0 and not self.prefill_only

    def expect(self, drafts: Iterable[int], outcomes: Iterable[Outcome]) -> None:
        """Takes a step's outcomes: that of its next token, and one for after each draft."""
        self.outcomes.extend(zip((None, *drafts), outcomes, strict=True))

    def next_outcome(self) -> Outcome | None:
        """None if its next token needs another step. A draft is accepted if it was sampled too."""
        if self.outcomes:
            draft, outcome = self.outcomes.popleft()
            if draft is None:
                return outcome
            if draft == self.tokens[-1]:
                self.computed += 1
                return outcome
            self.outcomes.clear()
        if (forced := self.forced_tokens) and self._may_skip(forced[0]):
            return forced[0], None
        return None

    def _may_skip(self, token: int) -> bool:
        """Whether a forced token can be appended without the logits before it.

        Otherwise it is verified as a draft. A state to keep must not lag behind the tokens.
        """
        group = self.group
        needs_logits = not self.generated or group.sampling.logprobs is not None or group.keep_state
        is_banned = token >= group.metadata.token_count or self._params.bias.get(token) == -math.inf
        return not (needs_logits or is_banned)

    def begin(self) -> None:
        """If a grammar holds from the first token, pauses until its first mask arrives."""
        if not (self._has_begun or self.prefill_only):
            self._has_begun = True
            self._start_matcher(self.group.plan.first_entry)

    def stop_matcher(self) -> None:
        if self.matcher is not None:
            self.matcher.close()
        self.matcher, self.paused = None, False

    def resume(self) -> Chunk | None:
        """Takes the matcher's answer, and returns the last chunk if the reply is now over."""
        assert self.matcher is not None
        self.matcher.receive()
        self.paused = False
        reason = self._follow(self.matcher)
        return reason and self._chunk(reason)

    def _follow(self, matcher: Matcher) -> FinishReason | None:
        """Acts on what the matcher says of the tokens so far."""
        output = self._output
        if output.entry is not None:
            output.resume(matcher.accepted)
        if matcher.is_complete:
            output.flush()
            if not output.is_reasoning:
                return "stop"
            self.stop_matcher()  # all that it matched was the opening marker
            self._prepare_next_token()
        return "length" if self.generated == self.group.max_tokens else None

    def sampling_params(self) -> SamplingParams:
        """For its next token."""
        params = self._params
        params.allowed = None if self.matcher is None else self.matcher.allowed()
        if self._forced and self.matcher is None:
            allowed = only(self._forced[0], self.group.metadata.token_count)
            return replace(params, allowed=allowed, bias={})
        return params

    def append(self, sample: Sample) -> Chunk:
        """Takes the next token. Raises `SsmrtError` if sampling found none."""
        token, ranked = sample
        if token == LOGITS_NOT_FINITE:
            require_finite(math.nan)
        if token == NO_TOKEN_ALLOWED:
            raise InputError(
                "logit_bias, min_tokens, the constraint and the model's rules leave no token to "
                "choose"
            )
        group, output, params = self.group, self._output, self._params
        prompt_logprobs = () if self.generated else tuple(group.prompt_logprobs)
        self.tokens.append(token)
        self.generated += 1
        group.generated += 1
        if self._forced:
            self._forced.popleft()

        was_reasoning, is_over = output.is_reasoning, token in self._end_tokens
        if not is_over:
            is_over = output.push(token, may_stop=self.generated > group.sampling.min_tokens)
        if was_reasoning or output.is_reasoning:
            self._reasoning_tokens += 1
            group.reasoning_tokens += 1
            self.stop_matcher()

        reason: FinishReason | None = None
        if self.matcher is not None and not is_over:
            self.matcher.accept(token)
            self.paused = self.matcher.asked_at is not None
            reason = None if self.paused else self._follow(self.matcher)
        elif is_over or self.generated == group.max_tokens:
            reason = "stop" if is_over else "length"
        elif output.entry is not None:
            output.flush()
            self._start_matcher(output.entry, output.unread)
        if self._bans_ends or self._rules_vary or was_reasoning or output.is_reasoning:
            self._prepare_next_token()
        is_sampled_ahead = self.outcomes and isinstance(self.outcomes[0][1], tuple)
        if is_sampled_ahead and (self._params is not params or self.matcher or self._forced):
            self.outcomes.clear()  # they were sampled by rules that no longer hold
        logprobs = () if ranked is None else (group.logprob(ranked),)
        return self._chunk(reason, (token,), logprobs, prompt_logprobs)

    def end(self, reason: FinishReason) -> Chunk:
        """The last chunk of a reply that ends without another token."""
        scores = (
            () if reason == "cancelled" or self.generated else tuple(self.group.prompt_logprobs)
        )
        return self._chunk(reason, prompt_logprobs=scores)

    def conversation(self) -> Chat | None:
        """The chat in which its tokens end, for a saved state."""
        chat = self.group.plan.chat
        if chat is None or not self.group.plan.adds_message:
            return chat
        reply = join_chunks(self._chunks or [Chunk()])
        is_whole = reply.finish_reason == "stop"  # or its last call may lack its end
        message = replace(reply, tool_calls=reply.tool_calls if is_whole else ()).message
        return replace(chat, messages=[*chat.messages, message])

    def _chunk(
        self,
        reason: FinishReason | None,
        token_ids: tuple[int, ...] = (),
        logprobs: tuple[Logprob, ...] = (),
        prompt_logprobs: tuple[Logprob, ...] = (),
    ) -> Chunk:
        chunk = self._output.chunk(reason, token_ids, logprobs, prompt_logprobs)
        if self._chunks is not None:
            self._chunks.append(chunk)
        return chunk

    def _start_matcher(self, entry: Entry | None, written: str = "") -> None:
        group = self.group
        if entry is not None and (constraint := group.plan.constraints.get(entry)) is not None:
            assert group.matchers is not None
            self.matcher, self.paused = group.matchers.start(constraint, written), True

    def _prepare_next_token(self, *, is_first: bool = False) -> None:
        """A reply that owes a call or a constrained answer may not end in its reasoning."""
        sampling, plan = self.group.sampling, self.group.plan
        is_reasoning = self._output.is_reasoning
        bans_ends = self.generated < sampling.min_tokens or (is_reasoning and plan.shape.is_bound)
        if is_first or self._rules_vary or bans_ends != self._bans_ends:
            self._bans_ends = bans_ends
            self._apply_rules()
        budget = sampling.max_reasoning_tokens
        if not is_reasoning:
            self._forced.clear()
        elif budget is not None and self._reasoning_tokens >= budget and not self._forced:
            self._forced.extend(plan.reasoning_end)

    def _apply_rules(self) -> None:
        """Adds the biases that the checkpoint's rules now ask for to the request's own."""
        own = self.group.sampling.logit_bias
        ruled = rule_biases(self.group.metadata, self.tokens, len(self.group.prompt))
        total = {token: own.get(token, 0) + ruled.get(token, 0) for token in (*own, *ruled)}
        banned = [*self.group.plan.banned, *(self._end_tokens if self._bans_ends else ())]
        if (bias := total | dict.fromkeys(banned, -math.inf)) != self._params.bias:
            self._params = replace(self._params, bias=bias)
