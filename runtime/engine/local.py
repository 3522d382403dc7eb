"""The engine of a model in this process: it checks a request, makes it a job and hands it over."""

import threading
import weakref
from array import array
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ssmrt.runtime.engine.batching import Batcher
from ssmrt.runtime.engine.cache.capacity import default_cache_bytes, plan_capacity
from ssmrt.runtime.engine.cache.prefix_cache import scope_of
from ssmrt.runtime.engine.cache.saved_state import from_state
from ssmrt.runtime.engine.cache.state_pools import footprint_of
from ssmrt.runtime.engine.continuation import Continuation, Job
from ssmrt.runtime.engine.gpu_runner import GpuRunner
from ssmrt.runtime.engine.lookahead import LookaheadBatcher
from ssmrt.runtime.engine.placement import default_step_tokens, pool_gpu, stored_layout
from ssmrt.runtime.engine.runner import make_runner
from ssmrt.runtime.engine.sampling.grammar import SchemaCompiler
from ssmrt.runtime.engine.worker import Worker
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
        batcher = self._make_batcher()
        self._max_length = batcher.capacity.max_length
        bounds = (limits.max_prompt_tokens, self.metadata.context_limit, self._max_length)
        self._longest_prompt = min((bound for bound in bounds if bound is not None), default=None)
        self._worker = Worker(batcher, limits.max_waiting)
        weakref.finalize(self, self._worker.retire)

    def _make_batcher(self) -> Batcher:
        layout, limits, gpu = self._layout, self._limits, pool_gpu(self.model)
        footprint = footprint_of(layout)
        host_bytes = available_memory()
        free_bytes = gpu.free_memory() if gpu else host_bytes
        capacity = plan_capacity(footprint, limits, free_bytes, self.metadata.context_limit)
        cache_bytes = limits.cache_bytes
        if cache_bytes is None:
            cache_bytes = default_cache_bytes(footprint, 4 * layout.vocabulary, host_bytes)
        runner = make_runner(self.model, layout, capacity, gpu)
        batcher = LookaheadBatcher if isinstance(runner, GpuRunner) else Batcher
        return batcher(runner, layout, capacity, cache_bytes, self._step_tokens)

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
        job, request = self._make_job(tokens, sampling, room)
        job.is_chat, job.keep_state = isinstance(prompt, Chat), keep_state
        job.scope = scope_of(cache_salt)
        if sampling.json_schema is not None:
            job.schema = self._schemas.compile(sampling.json_schema, job.scope)
        job.unfinished = [Continuation(job, index) for index in range(sampling.n)]
        first = job.unfinished[0]
        first.origin, first.private = origin, origin is not None
        first.scored = None if sampling.prompt_logprobs is None else 0
        self._worker.submit(job)
        return request

    def logits(self, prompt: Prompt) -> NDArray[np.float32]:
        tokens = self.encoder.encode(prompt, limit=self._longest_prompt)
        self._room(len(tokens), 0)
        # A job that only reads stops short of its last token, so give it one to spare.
        job, request = self._make_job(tokens + array("i", [0]), Sampling(), max_tokens=0)
        logits = job.all_logits = np.empty((len(tokens), self._layout.vocabulary), np.float32)
        reader = Continuation(job, 0)
        reader.scored, reader.private = 0, True
        job.unfinished = [reader]
        self._worker.submit(job)
        if request.result().finish_reason == "cancelled":
            raise InferenceError("the generator was closed before the logits were ready")
        return logits

    def _make_job(
        self, tokens: "array[int]", sampling: Sampling, max_tokens: int | None
    ) -> tuple[Job, Request]:
        worker, request = self._worker, Request(sampling.n, tokens)
        job: Job = Job(
            producer=Producer(request, lambda: worker.cancel(job)),
            prompt=tokens,
            sampling=sampling,
            max_tokens=max_tokens,
            metadata=self.metadata,
            tokenizer=self.tokenizer,
        )
        return job, request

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
        context, draws = self.metadata.context_limit, max_tokens != 0
        bounds = (
            (self._limits.max_prompt_tokens, "the limit is {}; shorten it"),
            (context and context - draws, "the model's context has room for {}; shorten it"),
            (self._max_length, "the key/value pool holds {}; shorten it or raise state_bytes"),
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
            rooms.append(self._max_length - length + 1)  # the last token drawn is never read
        return min((room for room in rooms if room is not None), default=None)

    def warm_up(self, seconds: float) -> None:
        warm_up(self.model, self.statistics().slots, self._step_tokens, seconds)

    def statistics(self) -> Statistics:
        return self._worker.statistics()

    def close(self) -> None:
        self._worker.close()
        self._schemas.close()
        self.model.close()
