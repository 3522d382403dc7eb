"""The engine of a model in this process: it checks a request and hands it to its thread."""

import threading
import weakref
from array import array
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ssmrt.runtime.engine.cache.capacity import default_cache_bytes, plan_capacity
from ssmrt.runtime.engine.cache.prefix_cache import scope_of
from ssmrt.runtime.engine.cache.rows import footprint_of
from ssmrt.runtime.engine.cache.saved_state import from_state
from ssmrt.runtime.engine.core import EngineCore
from ssmrt.runtime.engine.placement import (
    default_step_tokens,
    free_pool_memory,
    make_runner,
    stored_layout,
)
from ssmrt.runtime.engine.sampling.grammar import SchemaCompiler
from ssmrt.runtime.engine.sequence import Sequence, SequenceGroup
from ssmrt.runtime.engine.thread import EngineThread
from ssmrt.runtime.errors import InferenceError, InputError, ModelError
from ssmrt.runtime.format.model_file import ModelFile
from ssmrt.runtime.host import available_memory
from ssmrt.runtime.ort.loaded_model import LoadedModel
from ssmrt.runtime.text.encoding import PromptEncoder
from ssmrt.runtime.text.tokenizer import load_tokenizer
from ssmrt.runtime.tools.tuning import warm_up
from ssmrt.runtime.types.limits import Limits, Statistics
from ssmrt.runtime.types.prompts import Chat, Prompt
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
        self._schemas = SchemaCompiler(self.encoder, self.metadata)
        core = self._make_core()
        self._output_widths = core.output_widths
        self._max_length = core.capacity.max_length
        bounds = (limits.max_prompt_tokens, self.metadata.context_limit, self._max_length)
        self._longest_prompt = min((bound for bound in bounds if bound is not None), default=None)
        self._thread = EngineThread(core, limits.max_waiting)
        weakref.finalize(self, self._thread.retire)

    def _make_core(self) -> EngineCore:
        layout, limits = self._layout, self._limits
        footprint = footprint_of(layout)
        host_bytes = available_memory()
        free_bytes = free_pool_memory(self.model)
        capacity = plan_capacity(footprint, limits, free_bytes, self.metadata.context_limit)
        cache_bytes = limits.cache_bytes
        if cache_bytes is None:
            cache_bytes = default_cache_bytes(footprint, 4 * layout.vocabulary, host_bytes)
        runner = make_runner(self.model, layout, capacity)
        return EngineCore(runner, layout, capacity, cache_bytes, self._step_tokens)

    def check_schema(
        self,
        schema: Mapping[str, object],
        cache_salt: str | None,
        cancelled: threading.Event | None,
    ) -> None:
        self._schemas.compile(schema, scope_of(cache_salt), cancelled)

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
        tokens = self.encoder.encode(prompt, is_start=state is None, limit=self._longest_prompt)
        origin = None
        if state is not None:
            if not isinstance(state, State):
                raise InputError("state must be a State; read a saved one with State.load")
            if isinstance(prompt, Chat):
                raise InputError("a Chat is a whole conversation, so it cannot follow a state")
            if state.fingerprint == self.metadata.fingerprint:
                tokens = self.encoder.encode(state.token_ids) + tokens
            origin = from_state(state, self._layout, self.metadata.fingerprint)
        room = self._room(len(tokens), sampling.max_tokens)
        group, request = self._make_group(tokens, sampling, room)
        group.is_chat, group.keep_state = isinstance(prompt, Chat), keep_state
        group.scope = scope_of(cache_salt)
        if sampling.json_schema is not None:
            group.schema = self._schemas.compile(sampling.json_schema, group.scope)
        group.unfinished = [Sequence(group, index) for index in range(sampling.n)]
        first = group.unfinished[0]
        first.origin, first.private = origin, origin is not None
        first.scored = None if sampling.prompt_logprobs is None else 0
        self._thread.submit(group)
        return request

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
        if (token := max(sampling.logit_bias, default=0)) >= self.metadata.token_count:
            raise InputError(
                f"logit_bias names token {token}, which is outside the vocabulary "
                f"(0 to {self.metadata.token_count - 1})"
            )

    def _room(self, length: int, max_tokens: int | None) -> int | None:
        """`max_tokens`, cut to what fits after a prompt of this length; refuses if nothing does."""
        if length == 0:
            raise InputError("the prompt is empty; give at least one token")
        context, samples = self.metadata.context_limit, max_tokens != 0
        bounds = (
            (self._limits.max_prompt_tokens, "the limit is {}; shorten it"),
            (context and context - samples, "the model's context has room for {}; shorten it"),
            (self._max_length, "the KV cache holds {}; shorten it or raise state_bytes"),
        )
        for limit, reason in sorted((most, why) for most, why in bounds if most is not None):
            if length > limit:
                raise InputError(f"the prompt has {length} tokens and {reason.format(limit)}")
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
        self._schemas.close()
        self.model.close()
