"""The engine of a model in this process: it checks a request and hands it to its thread."""

import itertools
import threading
import weakref
from array import array
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ssmrt.runtime.engine.cache.capacity import default_cache_bytes, plan_capacity, with_spare_rows
from ssmrt.runtime.engine.cache.prefix_cache import Snapshot, scope_of
from ssmrt.runtime.engine.cache.rows import footprint_of
from ssmrt.runtime.engine.cache.saved_state import from_state
from ssmrt.runtime.engine.core import EngineCore
from ssmrt.runtime.engine.placement import (
    default_step_tokens,
    free_pool_memory,
    make_runner,
    spare_device_bytes,
    stored_layout,
)
from ssmrt.runtime.engine.planning import Planner, ReplyPlan
from ssmrt.runtime.engine.sampling.grammar import Matchers
from ssmrt.runtime.engine.sequence import Sequence, SequenceGroup
from ssmrt.runtime.engine.speculation.setup import head_page_bytes, make_speculator, open_head
from ssmrt.runtime.engine.thread import EngineThread
from ssmrt.runtime.errors import ContextLengthError, InferenceError, InputError, ModelError
from ssmrt.runtime.format.model_file import ModelFile
from ssmrt.runtime.host import available_memory
from ssmrt.runtime.ort.loaded_model import LoadedModel
from ssmrt.runtime.text.encoding import PromptEncoder
from ssmrt.runtime.text.tokenizer import load_tokenizer
from ssmrt.runtime.tools.tuning import warm_up
from ssmrt.runtime.types.limits import Limits, Statistics
from ssmrt.runtime.types.prompts import Prompt
from ssmrt.runtime.types.request import Producer, Request
from ssmrt.runtime.types.sampling import DefaultMaxTokens, Sampling
from ssmrt.runtime.types.state import State

_MAX_REPLIES = 4096


class LocalEngine:
    """The local `GeneratorBackend`."""

    def __init__(
        self,
        file: ModelFile,
        device: str,
        threads: int | None,
        limits: Limits,
        *,
        trace_folder: Path | None = None,
    ) -> None:
        if file.language is None:
            raise ModelError(
                f"{file.path} is not an exported language model; use Session or 'ssmrt run'"
            )
        self.metadata = file.language
        self.tokenizer = load_tokenizer(file)
        self.model = LoadedModel(file, device, threads, trace_folder=trace_folder)
        self.device = self.model.device
        self._layout = stored_layout(self.model, limits.state_dtype)
        self._limits = limits
        self._step_tokens = limits.step_tokens or default_step_tokens(self.model)
        self.encoder = PromptEncoder(self.metadata, self.tokenizer, self._layout.vocabulary)
        self._planner = Planner(self.encoder, self.metadata)
        self._matchers = Matchers(self.encoder, self.metadata)
        self._checked_states: weakref.WeakSet[State] = weakref.WeakSet()
        core = self._make_core()
        self._output_widths = core.output_widths
        self._max_length = core.capacity.max_length
        bounds = (limits.max_prompt_tokens, self.metadata.context_limit, self._max_length)
        self._longest_prompt = min((bound for bound in bounds if bound is not None), default=None)
        self._thread = EngineThread(core, limits.max_waiting)
        weakref.finalize(self, self._thread.retire)

    def _make_core(self) -> EngineCore:
        model, layout, limits = self.model, self._layout, self._limits
        info = None if model.native is None else model.native.info()
        drafts = info.max_drafts if info else 0
        drafts = drafts if limits.draft_tokens is None else min(drafts, limits.draft_tokens)
        head = open_head(model) if drafts else None
        footprint = replace(
            footprint_of(layout),
            ring_bytes=info.ring_bytes if info else 0,
            head_bytes=head_page_bytes(head),
        )
        free_bytes = free_pool_memory(model)
        capacity = plan_capacity(footprint, limits, free_bytes, self.metadata.context_limit)
        cache_bytes, spare = limits.cache_bytes, spare_device_bytes(model, free_bytes, capacity)
        if cache_bytes is None:
            logits_bytes = 4 * layout.vocabulary
            cache_bytes = default_cache_bytes(footprint, logits_bytes, available_memory(), spare)
        capacity = with_spare_rows(capacity, spare, cache_bytes)
        runner = make_runner(model, layout, capacity)
        speculator = make_speculator(model, head, capacity, drafts, self._step_tokens)
        return EngineCore(runner, layout, capacity, cache_bytes, self._step_tokens, speculator)

    def check(
        self,
        prompt: Prompt,
        sampling: Sampling,
        state: State | None,
        cache_salt: str | None,
        cancelled: threading.Event | None,
    ) -> None:
        self._check_plan(self._planner.plan(prompt, sampling, state), cache_salt, cancelled)

    def check_state(self, state: State) -> None:
        self._resume(state)

    def submit(
        self,
        prompt: Prompt,
        sampling: Sampling,
        state: State | None = None,
        keep_state: bool = False,
        *,
        cache_salt: str | None = None,
    ) -> Request:
        self._check_options(sampling)
        base = None if state is None else self._resume(state)
        plan = self._planner.plan(prompt, sampling, state)
        is_saved = keep_state and sampling.max_tokens == 0
        tokens, plan, branch_points = self._planner.encode(
            prompt, plan, state, self._longest_prompt, is_saved=is_saved
        )
        room = self._room(len(tokens), sampling.max_tokens, len(state.token_ids) if state else 0)
        self._check_plan(plan, cache_salt)
        group, request = self._make_group(tokens, sampling, room)
        group.plan, group.matchers, group.keep_state = plan, self._matchers, keep_state
        # What follows a state is cached apart, as nothing shows that its tensors match its tokens.
        group.base, group.scope = base, scope_of(cache_salt) + (state.identity if state else b"")
        group.unfinished = [Sequence(group, index) for index in range(sampling.n)]
        first = group.unfinished[0]
        first.branch_points = branch_points
        first.scored = None if sampling.prompt_logprobs is None else 0
        self._thread.submit(group)
        return request

    def _resume(self, state: State) -> Snapshot | None:
        if not isinstance(state, State):
            raise InputError("state must be a State; read a saved one with State.load")
        if state.fingerprint == self.metadata.fingerprint and state not in self._checked_states:
            self.encoder.encode(state.token_ids)
            self._checked_states.add(state)
        return from_state(state, self._layout, self.metadata.fingerprint)

    def _check_plan(
        self, plan: ReplyPlan, cache_salt: str | None, cancelled: threading.Event | None = None
    ) -> None:
        for constraint in itertools.islice(plan.constraints.values(), 1):  # it includes the others
            self._matchers.check(constraint, scope_of(cache_salt), cancelled)

    def logits(self, prompt: Prompt) -> NDArray[np.float32]:
        return self.forward(prompt, "logits")

    def forward(self, prompt: Prompt, output: str) -> NDArray[np.float32]:
        """A row of one of the model's outputs for each token, without sampling.

        A compiled model also has "hidden_states", the input of its head, which is then skipped.
        """
        if output not in (widths := self._output_widths):
            raise InputError(
                f"on device '{self.device}' the model has no output {output!r}; "
                f"it has {', '.join(widths)}"
            )
        tokens = self.encoder.encode(prompt, limit=self._longest_prompt)
        self._room(len(tokens), 0)
        group, request = self._make_group(tokens, Sampling(), max_tokens=0)
        group.output = output
        rows = group.output_rows = np.empty((len(tokens), widths[output]), np.float32)
        sequence = Sequence(group, 0)
        sequence.scored, sequence.private = 0, True
        group.unfinished = [sequence]
        self._thread.submit(group)
        if request.result().finish_reason == "cancelled":
            raise InferenceError(f"the generator was closed before the {output} were ready")
        return rows

    def _make_group(
        self, tokens: "array[int]", sampling: Sampling, max_tokens: int | None
    ) -> tuple[SequenceGroup, Request]:
        thread, request = self._thread, Request(sampling.n, tokens)
        group: SequenceGroup = SequenceGroup(
            producer=Producer(request, lambda: thread.cancel(group)),
            prompt=tokens,
            sampling=sampling,
            max_tokens=max_tokens,
            metadata=self.metadata,
            tokenizer=self.tokenizer,
        )
        return group, request

    def _check_options(self, sampling: Sampling) -> None:
        if sampling.stop:
            self.encoder.require_tokenizer("a stop string")
        if sampling.n > _MAX_REPLIES:
            raise InputError(f"n must be at most {_MAX_REPLIES}, not {sampling.n}")
        for name in ("logit_bias", "stop_token_ids"):
            if (token := max(getattr(sampling, name), default=0)) >= self.metadata.token_count:
                raise InputError(
                    f"{name} names token {token}, which is outside the vocabulary "
                    f"(0 to {self.metadata.token_count - 1})"
                )

    def _room(self, length: int, max_tokens: int | None, saved: int = 0) -> int | None:
        """`max_tokens`, cut to what fits after a prompt of this length; refuses if nothing does.

        The first `saved` tokens come from a state. They take room, but cost no work.
        """
        if length == 0:
            raise InputError("the prompt is empty; give at least one token")
        context, samples = self.metadata.context_limit, max_tokens != 0
        most_new = self._limits.max_prompt_tokens
        bounds = (
            (most_new and most_new + saved, "the limit is {}; shorten it"),
            (context and context - samples, "the model's context has room for {}; shorten it"),
            (self._max_length, "the KV cache holds {}; shorten it or raise state_bytes"),
        )
        for limit, reason in sorted((most, why) for most, why in bounds if most is not None):
            if length > limit:
                message = f"the prompt has {length} tokens and {reason.format(limit)}"
                raise ContextLengthError(message, limit)
        rooms = [max_tokens]
        if isinstance(max_tokens, DefaultMaxTokens):
            rules = self.metadata.rules
            rooms.append(rules.max_new_tokens)
            if rules.max_length is not None and length < rules.max_length:
                rooms.append(rules.max_length - length)
        if context is not None:
            rooms.append(context - length)
        if self._max_length is not None:
            rooms.append(self._max_length - length + 1)  # the last sampled token takes no room
        return min((room for room in rooms if room is not None), default=None)

    def warm_up(self, seconds: float) -> None:
        warm_up(self.model, self.statistics().slots, self._step_tokens, seconds)

    def statistics(self) -> Statistics:
        return self._thread.statistics()

    def close(self) -> None:
        self._thread.close()
        self._matchers.close()
        self.model.close()
