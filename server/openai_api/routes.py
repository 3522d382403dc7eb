"""/v1/models, /v1/completions and /v1/chat/completions."""

import functools
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TypeVar

from fastapi import APIRouter, Request, Response

from ssmrt.runtime import Chunk, Generator, InputError, Logprob, Result
from ssmrt.runtime.types.prompts import Prompt
from ssmrt.server.generation import Generation, json_size
from ssmrt.server.http.bodies import body_schema, off_loop
from ssmrt.server.http.errors import OpenAIError
from ssmrt.server.http.events import MAY_STREAM, EventStream
from ssmrt.server.openai_api.chat_requests import ChatRequest
from ssmrt.server.openai_api.choices import ChatWriter, Echo, TextWriter
from ssmrt.server.openai_api.requests import CompletionRequest, GenerationRequest
from ssmrt.server.openai_api.responses import (
    ChatCompletion,
    ChatCompletionChunk,
    Choice,
    Completion,
    Envelope,
    ModelCard,
    ModelList,
    TokenUsage,
)
from ssmrt.server.service import Call

_Choice = TypeVar("_Choice", bound=Choice)

router = APIRouter(prefix="/v1", tags=["OpenAI"], responses={"4XX": {"model": OpenAIError}})


@router.get("/models")
async def list_models(request: Request) -> ModelList:
    call = Call(request)
    return ModelList(data=[_card(call, name) for name in call.service.catalog.sessions])


@router.get("/models/{name}")
async def retrieve_model(name: str, request: Request) -> ModelCard:
    call = Call(request)
    return _card(call, call.graph(name).name)


@router.post(
    "/completions",
    response_model=Completion,
    responses=MAY_STREAM,
    openapi_extra=body_schema(CompletionRequest),
)
async def create_completion(request: Request) -> Response:
    call = Call(request)
    asked = await call.parse(CompletionRequest)
    generator, task = call.generator(asked.model), asked.task()
    generation = await Generation.start(request, task)

    size = len(call.exchange.body)
    writer = await off_loop(size, lambda: _text_writer(asked, generator, generation, task.prompts))
    envelope = Completion(
        id=_new_id("cmpl"), created=int(time.time()), model=generation.model, choices=[]
    )
    if asked.stream:
        return EventStream(_stream(asked, generation, envelope, writer.choice))
    return await _whole(generation, envelope, writer.choice)


@router.post(
    "/chat/completions",
    response_model=ChatCompletion,
    responses=MAY_STREAM,
    openapi_extra=body_schema(ChatRequest),
)
async def create_chat_completion(request: Request) -> Response:
    asked = await Call(request).parse(ChatRequest)
    generation = await Generation.start(request, asked.task())

    writer = ChatWriter(logprobs=bool(asked.logprobs), ids=bool(asked.return_token_ids))
    name, reply_id, now = generation.model, _new_id("chatcmpl"), int(time.time())
    if asked.stream:
        envelope = ChatCompletionChunk(id=reply_id, created=now, model=name, choices=[])
        openings = list(map(writer.opening, range(generation.sampling.n)))
        events = _stream(asked, generation, envelope, writer.delta, openings)
        return EventStream(events, keep_alive=bool(asked.tools))  # a call may be held until whole
    whole = ChatCompletion(id=reply_id, created=now, model=name, choices=[])
    return await _whole(generation, whole, writer.choice)


async def _whole(
    generation: Generation, envelope: Envelope[_Choice], write: Callable[[Chunk], _Choice]
) -> Response:
    chunks = [chunk async for chunk in generation.chunks()]

    def render() -> str:
        prompt_logprobs = {c.index: c.prompt_logprobs for c in chunks if c.prompt_logprobs}
        result = Result.from_chunks(chunks, len(generation.requests) * generation.sampling.n)
        for index, reply in enumerate(result.replies):
            joined = Chunk(
                index=index,
                text=reply.text,
                token_ids=tuple(reply.token_ids),
                logprobs=reply.logprobs,
                prompt_logprobs=prompt_logprobs.get(index, ()),
                finish_reason=reply.finish_reason,
                reasoning=reply.reasoning,
                content=reply.content,
                tool_calls=reply.tool_calls,
            )
            envelope.choices.append(write(joined))
        envelope.usage = TokenUsage.of(generation.usage)
        return envelope.model_dump_json()

    return Response(
        await off_loop(sum(map(json_size, chunks)), render), media_type="application/json"
    )


async def _stream(
    asked: GenerationRequest,
    generation: Generation,
    envelope: Envelope[_Choice],
    write: Callable[[Chunk], _Choice],
    openings: Sequence[_Choice] = (),
) -> AsyncIterator[str]:
    def event(choice: _Choice) -> str:
        envelope.choices = [choice]
        return envelope.model_dump_json()

    def chunk_event(chunk: Chunk) -> str:
        return event(write(chunk))

    for opening in openings:
        yield event(opening)
    async for chunk in generation.chunks():
        is_chat = isinstance(asked, ChatRequest)
        written = (chunk.content or chunk.reasoning or chunk.tool_calls) if is_chat else chunk.text
        if written or chunk.logprobs or chunk.finish_reason or asked.return_token_ids:
            yield await off_loop(json_size(chunk), functools.partial(chunk_event, chunk))
    if asked.stream_options and asked.stream_options.include_usage:
        envelope.choices, envelope.usage = [], TokenUsage.of(generation.usage)
        yield envelope.model_dump_json()
    yield "[DONE]"


def _text_writer(
    asked: CompletionRequest,
    generator: Generator,
    generation: Generation,
    prompts: Sequence[Prompt],
) -> TextWriter:
    tokenizer, logprobs = generator.tokenizer, asked.logprobs is not None
    if tokenizer is None and not (asked.return_token_ids or logprobs):
        raise InputError(
            "the model has no tokenizer, so it cannot write text; set return_token_ids, "
            "or export it with --tokenizer"
        )
    offsets: list[int] = []
    echoes: list[Echo] = []
    for prompt, request in zip(prompts, generation.requests, strict=True):
        text = prompt if isinstance(prompt, str) else ""
        if tokenizer and not text and (asked.echo or logprobs):
            own = prompt if isinstance(prompt, list) else []  # and not those of a state
            text = tokenizer.decode(
                own if asked.state else request.prompt_ids, skip_special_tokens=False
            )
        offsets += [len(text)] * request.n
        if asked.echo:
            first = request.prompt_ids[0]
            spelled = tokenizer.token_bytes(first) if tokenizer else b""
            echoes += [Echo(text, Logprob(first, spelled, 0.0))] * request.n
    return TextWriter(
        tokenizer,
        offsets,
        echoes or None,
        logprobs=logprobs,
        ids=bool(asked.return_token_ids),
    )


def _card(call: Call, name: str) -> ModelCard:
    generator = call.service.catalog.generators.get(name)
    return ModelCard(
        id=name,
        created=call.service.started,
        max_model_len=generator.metadata.context_limit if generator else None,
        generates=generator is not None,
        chat=generator is not None and generator.metadata.chat_template is not None,
    )


def _new_id(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(12)}"
