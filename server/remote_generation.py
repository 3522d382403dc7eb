"""The routes that a remote `Generator` calls: its own arguments in, its own chunks out."""

import functools
from collections.abc import AsyncIterator

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from ssmrt.runtime import Chunk
from ssmrt.runtime.remote.generation_wire import ROUTE, Event, GenerateRequest, PromptRequest
from ssmrt.server.generation import Generation, Task, json_size
from ssmrt.server.http.bodies import body_schema, off_loop
from ssmrt.server.http.errors import PlainError
from ssmrt.server.http.events import EventStream
from ssmrt.server.inference.requests import check_size
from ssmrt.server.inference.routes import tensor_response
from ssmrt.server.service import Call

router = APIRouter(
    prefix=ROUTE, tags=["Remote Generator"], responses={"4XX": {"model": PlainError}}
)


@router.post(
    "/{name}/generate",
    response_class=Response,
    responses={200: {"content": {EventStream.media_type: {}}}},
    openapi_extra=body_schema(GenerateRequest),
)
async def generate(name: str, request: Request) -> Response:
    call = Call(request)
    call.generator(name)
    asked = await call.parse(GenerateRequest)
    prompts, salts = [asked.local_prompt()], (asked.cache_salt, None)
    task = Task(
        model=name, prompts=prompts, sampling=asked.sampling, is_open_ended=True, salts=salts
    )
    generation = await Generation.start(request, task)

    async def events() -> AsyncIterator[str]:
        async for chunk in generation.chunks():
            yield await off_loop(json_size(chunk), functools.partial(_event, chunk))

    return EventStream(events())


@router.post(
    "/{name}/logits",
    response_class=Response,
    responses={200: {"content": {"application/octet-stream": {}}}},
    openapi_extra=body_schema(PromptRequest),
)
async def logits(name: str, request: Request) -> Response:
    """Every position's logits, as an inference response with one binary tensor."""
    call = Call(request)
    generator = call.generator(name)
    prompt = (await call.parse(PromptRequest)).local_prompt()
    token_ids = await call.tokenize(lambda: generator.encode(prompt))
    check_size("the logits", len(token_ids) * generator.metadata.token_count * 4, call.settings)
    # This waits for the engine, so it stays out of the few threads that parse and tokenize.
    result = await run_in_threadpool(generator.logits, token_ids)
    return await tensor_response(name, {"logits": result}, binary=lambda _: True)


def _event(chunk: Chunk) -> str:
    return Event.of(chunk).model_dump_json(exclude_defaults=True)
