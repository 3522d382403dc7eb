"""One HTTP request's generation: its prompts go in together, and their chunks come out as one."""

import asyncio
import dataclasses
import json
import threading
import time
from collections.abc import AsyncIterator, Sequence
from typing import Self

from opentelemetry import trace
from starlette.requests import Request as HttpRequest

from ssmrt.runtime import (
    Chat,
    Chunk,
    OverloadedError,
    Request,
    Sampling,
    SsmrtError,
    State,
    Usage,
)
from ssmrt.runtime.types.prompts import Prompt
from ssmrt.runtime.types.sampling import DefaultMaxTokens
from ssmrt.server.http.bodies import off_loop
from ssmrt.server.http.errors import HttpError
from ssmrt.server.service import Call
from ssmrt.server.storage.owners import states_of
from ssmrt.server.storage.shelves import Stamp
from ssmrt.server.storage.states import NamedStates

MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 1024
_BYTES_PER_LOGPROB = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """The one request that every API's own is translated into."""

    model: str | None
    prompts: Sequence[Prompt]
    sampling: Sampling
    is_open_ended: bool = False
    """A `max_tokens` of None means as many as the server allows, and not its default."""
    salts: tuple[str | None, str | None] = (None, None)
    """Requests share the prefix cache only if their API keys and both of these agree."""
    state: str | None = None
    save_state: str | None = None
    needs_reasoning: str | None = None
    """The field that asks the model to reason, to be refused if it cannot."""


class Generation:
    """Choice `i` is reply `i % n` to prompt `i // n`. The work stops when the exchange ends."""

    def __init__(self, request: HttpRequest, task: Task) -> None:
        call = self._call = Call(request)
        self._task, self._cache_salt = task, json.dumps([call.exchange.client, *task.salts])
        self._generator = call.generator(task.model)
        self.sampling = call.settings.sampling.fill(task.sampling)
        self.model = call.exchange.model or ""
        self.requests: list[Request] = []
        self.usage = Usage(0, 0)
        self.saved: tuple[Stamp, State] | None = None
        """What was kept under `save_state`, once the reply has ended."""
        self._states = states_of(request) if task.state or task.save_state else None
        self.state: State | None = None
        """What the task's `state` named when the request began."""
        self._cancelled = threading.Event()
        call.exchange.cleanup.callback(self._cancel)

    @classmethod
    async def start(cls, request: HttpRequest, task: Task) -> Self:
        """Queues every prompt, or raises."""
        generation = cls(request, task)
        await generation._start()
        return generation

    async def _start(self) -> None:
        call, prompts = self._call, self._task.prompts
        chat = prompts[0] if isinstance(prompts[0], Chat) else None
        default_tokens = None if self._task.is_open_ended else call.settings.default_reply_tokens
        self._apply_limits(len(prompts) * self.sampling.n, default_tokens)
        if self._states is not None:
            await asyncio.to_thread(self._open_states, self._states)
        tools = chat and (chat.tools or (self.state and self.state.chat and self.state.chat.tools))
        if self.sampling.is_constrained or tools:
            await asyncio.wrap_future(call.service.schema_checks.submit(self._check_constraints))
        if self.sampling.is_constrained or chat or self.state:
            await asyncio.to_thread(self._submit, prompts)  # reading any of them can take long
        else:
            await off_loop(len(call.exchange.body), lambda: self._submit(prompts))
        if (top := self.sampling.prompt_logprobs) is not None:
            scored = sum(request.n * request.prompt_length for request in self.requests)
            if scored * (1 + top) > (limit := self._call.settings.max_logprobs):
                message = f"the prompts' log-probabilities are over the limit of {limit} values"
                raise HttpError(400, f"{message}; ask for fewer alternatives", param="logprobs")

    async def chunks(self) -> AsyncIterator[Chunk]:
        """Every choice's chunks as they come, with `index` counting choices."""
        exchange, metrics = self._call.exchange, self._call.service.metrics
        token_latency = metrics.token_latency.labels(exchange.model)
        latest: dict[int, float] = {}
        async for chunk in self.requests[0] if len(self.requests) == 1 else self._merge():
            now = time.perf_counter()
            if not latest:
                metrics.first_token.labels(exchange.model).observe(now - exchange.started)
                trace.get_current_span().add_event("first token")
            elif chunk.index in latest and chunk.token_ids:
                token_latency.observe(now - latest[chunk.index])
            latest[chunk.index] = now
            if chunk.usage is not None:
                counts = zip(*map(dataclasses.astuple, (self.usage, chunk.usage)), strict=True)
                exchange.usage = self.usage = Usage(*map(sum, counts))
            if chunk.finish_reason == "cancelled":
                raise HttpError(503, "the server is stopping; send the request again")
            if chunk.state is not None:  # before the client sees the end, and may ask for it
                await asyncio.to_thread(self._save, chunk.state)
            yield chunk

    def _apply_limits(self, choices: int, default_tokens: int | None) -> None:
        settings, sampling = self._call.settings, self.sampling
        if choices > settings.max_choices:
            message = f"prompts times n is {choices}, over the limit of {settings.max_choices}"
            raise HttpError(400, f"{message}; split the request", param="n")
        if choices > 1 and self._task.save_state:
            raise HttpError(400, "save_state needs one prompt and n of 1", param="save_state")
        most = settings.max_tokens // choices
        if sampling.logprobs is not None:
            most = min(most, settings.max_logprobs // (choices * (1 + sampling.logprobs)))
        if sampling.max_tokens is None:
            default = DefaultMaxTokens(min(most, max(default_tokens or most, sampling.min_tokens)))
            self.sampling = dataclasses.replace(sampling, max_tokens=default)
        elif sampling.max_tokens > most:
            message = f"the reply could be over the limit on its size; lower max_tokens to {most}"
            raise HttpError(400, message, param="max_tokens")
        if len(sampling.stop) > MAX_STOP_STRINGS or any(
            len(s) > MAX_STOP_LENGTH for s in sampling.stop
        ):
            message = f"stop takes up to {MAX_STOP_STRINGS} strings of {MAX_STOP_LENGTH} characters"
            raise HttpError(400, message, param="stop")

    def _open_states(self, states: NamedStates) -> None:
        if self._task.state is not None:
            self.state = states.get(self._task.state)
        if self._task.save_state is not None:
            states.require_room(self._task.save_state)

    def _save(self, state: State) -> None:
        assert self._states is not None and self._task.save_state is not None
        data = state.to_bytes()
        self._call.exchange.nbytes += len(data)
        self.saved = self._states.write(self._task.save_state, data), state

    def _check_constraints(self) -> None:
        self._generator.check(
            self._task.prompts[0],
            self.sampling,
            state=self.state,
            cache_salt=self._cache_salt,
            cancelled=self._cancelled,
        )

    def _submit(self, prompts: Sequence[Prompt]) -> None:
        if (field := self._task.needs_reasoning) is not None and not self._generator.reasons:
            message = f"{field} asks for reasoning, and this model has none; leave it out"
            raise HttpError(400, message, param=field, code="unsupported_parameter")
        for prompt in prompts:
            try:
                request = self._generator.submit(
                    prompt,
                    self.sampling,
                    state=self.state,
                    keep_state=self._task.save_state is not None,
                    cache_salt=self._cache_salt,
                )
                self.requests.append(request)
            except OverloadedError:
                self._refuse_if_alone()
                raise
            if self._cancelled.is_set():  # the client left while this thread was tokenizing
                self._cancel()
                return

    def _refuse_if_alone(self) -> None:
        """A request that fills the queue by itself would get 429 however often it was sent."""
        load, own = self._generator.statistics(), sum(not r.done for r in self.requests)
        if own >= load.slots and load.running + load.waiting <= own:
            message = f"the model's queue holds {own} prompts; split the request"
            raise HttpError(400, message, param="prompt") from None

    def _cancel(self) -> None:
        self._cancelled.set()
        for request in self.requests:
            request.cancel()

    async def _merge(self) -> AsyncIterator[Chunk]:
        arrivals = asyncio.Queue[Chunk | SsmrtError | None](len(self.requests))

        async def forward(request: Request, first_choice: int) -> None:
            try:
                async for chunk in request:
                    await arrivals.put(dataclasses.replace(chunk, index=first_choice + chunk.index))
                await arrivals.put(None)
            except SsmrtError as error:
                await arrivals.put(error)

        for position, request in enumerate(self.requests):
            task = asyncio.create_task(forward(request, position * request.n))
            self._call.exchange.cleanup.callback(task.cancel)
        for _ in self.requests:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, SsmrtError):
                    raise arrival
                yield arrival


def json_size(chunk: Chunk) -> int:
    """Roughly the bytes of JSON that the chunk becomes."""
    scored = (*chunk.prompt_logprobs[:1], *chunk.logprobs)
    alternatives = len(scored[0].top) if scored else 0
    tokens = len(chunk.prompt_logprobs) + len(chunk.logprobs)
    return len(chunk.text) + _BYTES_PER_LOGPROB * tokens * (1 + alternatives)
