"""One HTTP request's generation: its prompts go in together, and their chunks come out as one."""

import asyncio
import dataclasses
import json
import threading
import time
from collections.abc import AsyncIterator, Sequence

from opentelemetry import trace

from ssmrt.runtime import (
    Chat,
    Chunk,
    Generator,
    OverloadedError,
    Request,
    Sampling,
    SsmrtError,
    Usage,
)
from ssmrt.runtime.types.prompts import Prompt
from ssmrt.runtime.types.sampling import DefaultMaxTokens
from ssmrt.server.http.bodies import off_loop
from ssmrt.server.http.errors import HttpError
from ssmrt.server.service import Call

MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 1024
_BYTES_PER_LOGPROB = 64


class Generation:
    """Choice `i` is reply `i % n` to prompt `i // n`. The work stops when the exchange ends."""

    def __init__(
        self, call: Call, generator: Generator, sampling: Sampling, *salts: str | None
    ) -> None:
        """Requests share the prefix cache only if their API keys and all their `salts` agree."""
        self._cache_salt = json.dumps([call.exchange.client, *salts])
        self._call, self._generator = call, generator
        self.sampling = call.settings.sampling.fill(sampling)
        self.requests: list[Request] = []
        self.usage = Usage(0, 0)
        self._cancelled = threading.Event()
        call.exchange.cleanup.callback(self._cancel)

    async def submit(self, prompts: Sequence[Prompt], default_tokens: int | None = None) -> None:
        """Queues every prompt, or raises. `default_tokens` stands in for no `max_tokens`."""
        self._apply_limits(len(prompts) * self.sampling.n, default_tokens)
        if self.sampling.json_schema is not None:
            await asyncio.wrap_future(self._call.service.schema_checks.submit(self._check_schema))
        if self.sampling.json_schema is not None or isinstance(prompts[0], Chat):
            await asyncio.to_thread(self._submit, prompts)  # reading either can take long
        else:
            await off_loop(len(self._call.exchange.body), lambda: self._submit(prompts))
        if (top := self.sampling.prompt_logprobs) is not None:
            scored = sum(request.n * len(request.prompt_ids) for request in self.requests)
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
            yield chunk

    def _apply_limits(self, choices: int, default_tokens: int | None) -> None:
        settings, sampling = self._call.settings, self.sampling
        if choices > settings.max_choices:
            message = f"prompts times n is {choices}, over the limit of {settings.max_choices}"
            raise HttpError(400, f"{message}; split the request", param="n")
        most = settings.max_tokens // choices
        if sampling.logprobs is not None:
            most = min(most, settings.max_logprobs // (choices * (1 + sampling.logprobs)))
        if sampling.max_tokens is None:
            default = DefaultMaxTokens(min(most, default_tokens or most))
            self.sampling = dataclasses.replace(sampling, max_tokens=default)
        elif sampling.max_tokens > most:
            message = f"the reply could be over the limit on its size; lower max_tokens to {most}"
            raise HttpError(400, message, param="max_tokens")
        if len(sampling.stop) > MAX_STOP_STRINGS or any(
            len(s) > MAX_STOP_LENGTH for s in sampling.stop
        ):
            message = f"stop takes up to {MAX_STOP_STRINGS} strings of {MAX_STOP_LENGTH} characters"
            raise HttpError(400, message, param="stop")

    def _check_schema(self) -> None:
        assert self.sampling.json_schema is not None
        self._generator.check_schema(
            self.sampling.json_schema, cache_salt=self._cache_salt, cancelled=self._cancelled
        )

    def _submit(self, prompts: Sequence[Prompt]) -> None:
        for prompt in prompts:
            try:
                self.requests.append(
                    self._generator.submit(prompt, self.sampling, cache_salt=self._cache_salt)
                )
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
