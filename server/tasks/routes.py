"""/v1/embeddings, /v1/rerank, /classify and /v1/audio/transcriptions."""

import asyncio
import base64
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import cast

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from ssmrt.runtime import Usage
from ssmrt.runtime.tasks import results
from ssmrt.runtime.tasks.batches import Item
from ssmrt.runtime.tasks.text import Text
from ssmrt.runtime.types.tensors import Array
from ssmrt.server.http.bodies import body_schema, off_loop
from ssmrt.server.http.errors import HttpError, OpenAIError
from ssmrt.server.openai_api.responses import TokenUsage
from ssmrt.server.service import Call
from ssmrt.server.tasks import responses, token_ids
from ssmrt.server.tasks.inputs import inputs_of, parse_form
from ssmrt.server.tasks.requests import (
    ClassifyRequest,
    EmbeddingRequest,
    RerankRequest,
    TranscriptionForm,
)
from ssmrt.server.tasks.served import (
    CLASSIFY,
    EMBEDDINGS,
    RERANK,
    TRANSCRIPTIONS,
    Served,
    ServedLanguageModel,
    ServedTask,
)

_INLINE_BYTES = 4096  # under a millisecond of tokenizing, which a thread would not save
_FORM = {"content": {"multipart/form-data": {"schema": TranscriptionForm.model_json_schema()}}}

router = APIRouter(tags=["Tasks"], responses={"4XX": {"model": OpenAIError}})


@router.get("/ssmrt/tasks")
async def list_tasks(request: Request) -> list[responses.TaskCard]:
    return [
        responses.TaskCard(
            model=name,
            input=served.modality,
            routes=served.routes,
            labels=list(served.task.labels) if isinstance(served, ServedTask) else [],
        )
        for name, served in Call(request).service.tasks.items()
    ]


@router.post(
    EMBEDDINGS, response_model=responses.EmbeddingList, openapi_extra=body_schema(EmbeddingRequest)
)
async def create_embeddings(request: Request) -> Response:
    call = Call(request)
    asked = await call.parse(EmbeddingRequest)
    name, served = _choose(call, asked.model, EMBEDDINGS)
    inputs: Sequence[object] = await off_loop(
        len(call.exchange.body), lambda: inputs_of(asked, served.modality)
    )
    own = served.embedder if isinstance(served, ServedLanguageModel) else served.preprocessor.text
    if own is not None and isinstance(inputs[0], list) and asked.tokenizer != "model":
        ids, encoding = cast(list[list[int]], inputs), await token_ids.load_encoding()
        stated = asked.tokenizer is not None
        inputs = await call.tokenize(lambda: token_ids.resolve(ids, own, encoding, stated=stated))
    truncate, prompt = asked.truncate_prompt_tokens, asked.prompt_name
    if isinstance(served, ServedLanguageModel):
        rows = await _embed_with_engine(call, served, cast(list[Text], inputs), truncate, prompt)
    else:
        prepare = served.preprocessor.prepare
        _, rows = await _run(
            call, served, lambda: prepare(inputs, truncate, prompt), is_plain=truncate is None
        )
    vectors = results.shortened(np.stack(rows), asked.dimensions).astype("<f4", copy=False)

    def reply() -> BaseModel:
        in_base64 = asked.encoding_format == "base64"
        data = [
            responses.Embedding(
                index=index,
                embedding=base64.b64encode(vector.data).decode() if in_base64 else vector.tolist(),
            )
            for index, vector in enumerate(vectors)
        ]
        return responses.EmbeddingList(model=name, data=data, usage=_usage(call))

    return await _respond(vectors.nbytes, reply)


@router.post(RERANK, response_model=responses.Ranking, openapi_extra=body_schema(RerankRequest))
@router.post("/rerank", include_in_schema=False)
async def rerank(request: Request) -> Response:
    call = Call(request)
    asked = await call.parse(RerankRequest)
    name, served = _choose(call, asked.model, RERANK)
    documents = [each if isinstance(each, str) else each.text for each in asked.documents]
    truncate = asked.truncate_prompt_tokens
    if isinstance(served, ServedLanguageModel):
        rows = await _embed_with_engine(call, served, [asked.query, *documents], truncate)
    else:
        prepare = served.preprocessor.prepare_ranking
        _, rows = await _run(call, served, lambda: prepare(asked.query, documents, truncate))
    if isinstance(served, ServedTask) and served.task.kind == "classification":
        order = np.concatenate(rows)  # a sigmoid would round the best scores to one value
        is_raw = asked.use_activation is False
        scores = results.activate(order, "none" if is_raw else served.task.rerank_activation)
    else:
        similarity = served.task.similarity if isinstance(served, ServedTask) else "cosine"
        order = scores = results.similarities(np.stack(rows), similarity)

    def reply() -> BaseModel:
        shown = asked.return_documents is not False
        ranked = [
            responses.RankedDocument(
                index=index,
                document=responses.DocumentText(text=documents[index]) if shown else None,
                relevance_score=float(scores[index]),
            )
            for index in np.argsort(-order, kind="stable")[: asked.top_n or None].tolist()
        ]
        return responses.Ranking(
            id=_new_id("rerank"), model=name, usage=_usage(call), results=ranked
        )

    return await _respond(len(call.exchange.body), reply)


@router.post(
    CLASSIFY, response_model=responses.ClassList, openapi_extra=body_schema(ClassifyRequest)
)
async def classify(request: Request) -> Response:
    call = Call(request)
    asked = await call.parse(ClassifyRequest)
    name, served = _choose(call, asked.model, CLASSIFY)
    assert isinstance(served, ServedTask)
    task, truncate, is_raw = (
        served.task,
        asked.truncate_prompt_tokens,
        asked.use_activation is False,
    )
    if is_raw and task.kind == "token_classification":
        raise HttpError(400, "an entity's score is always a probability", param="use_activation")
    inputs = await off_loop(len(call.exchange.body), lambda: inputs_of(asked, served.modality))
    items, rows = await _run(
        call,
        served,
        lambda: served.preprocessor.prepare(inputs, truncate),
        is_plain=truncate is None,
    )

    def with_label(index: int) -> responses.InputClass:
        found = results.classification(task, rows[index], raw=is_raw)
        probs = found.scores.tolist()
        return responses.InputClass(
            index=index, label=found.label, probs=probs, num_classes=len(probs)
        )

    def with_entities(index: int) -> responses.InputEntities:
        found = results.entities(task, rows[index], str(inputs[index]), items[index].spans or ())
        spans = [responses.LabelledSpan(**asdict(entity)) for entity in found]
        return responses.InputEntities(index=index, entities=spans)

    def reply() -> BaseModel:
        indices, is_whole = range(len(rows)), task.kind == "classification"
        return responses.ClassList(
            id=_new_id("classify"),
            created=int(time.time()),
            model=name,
            data=[*map(with_label, indices)] if is_whole else [*map(with_entities, indices)],
            usage=TokenUsage.of(call.exchange.usage or Usage(0, 0, 0)),
        )

    return await _respond(sum(row.nbytes for row in rows), reply)


@router.post(
    TRANSCRIPTIONS,
    response_model=responses.Transcription,
    openapi_extra={"requestBody": {"required": True, **_FORM}},
)
async def create_transcription(request: Request) -> Response:
    call = Call(request)
    asked = await parse_form(request.headers, call.exchange.body)
    _, served = _choose(call, asked.model, TRANSCRIPTIONS)
    assert isinstance(served, ServedTask)
    _, (logits,) = await _run(call, served, lambda: served.preprocessor.prepare([asked.file]))
    text = results.transcript(served.task, logits)
    if asked.response_format == "text":
        return Response(
            text, media_type="text/plain", headers={"X-Content-Type-Options": "nosniff"}
        )
    return await _respond(0, lambda: responses.Transcription(text=text))


def _choose(call: Call, name: str | None, route: str) -> tuple[str, Served]:
    """The named model, or with no name the only one for this route."""
    models = call.service.tasks
    if not name:
        able = [each for each, served in models.items() if route in served.routes]
        fitting = [each for each in able if models[each].routes[0] == route] or able
        fitting = [each for each in fitting if isinstance(models[each], ServedTask)] or fitting
        if len(fitting) != 1:
            known = f"; name one of {', '.join(fitting)}" if fitting else ""
            count = "several models answer" if fitting else "no model here answers"
            raise HttpError(400, f"{count} {route}{known}", param="model")
        name = fitting[0]
    name = call.graph(name).name
    if name not in models or route not in models[name].routes:
        other = (models[name].routes if name in models else []) or [f"/v2/models/{name}/infer"]
        raise HttpError(400, f"{name} does not answer {route}; call {other[0]}", param="model")
    most = call.settings.max_text_bytes
    if models[name].modality == "text" and len(call.exchange.body) > most:
        raise HttpError(
            413, f"the body is over the limit of {most} bytes; send less in one request"
        )
    return name, models[name]


async def _run(
    call: Call, served: ServedTask, prepare: Callable[[], list[Item]], *, is_plain: bool = False
) -> tuple[list[Item], list[Array]]:
    """`is_plain` says that each text is tokenized once, and at the model's own limit."""
    if served.modality != "text":
        items = await asyncio.get_running_loop().run_in_executor(served.decoding, prepare)
    elif is_plain and len(call.exchange.body) <= _INLINE_BYTES:
        items = prepare()
    else:
        items = await call.tokenize(prepare)
    _count(call, sum(item.tokens for item in items))
    return items, await served.queue.run(items, call.exchange.client)


async def _embed_with_engine(
    call: Call,
    served: ServedLanguageModel,
    texts: Sequence[Text],
    truncate: int | None,
    prompt_name: str | None = None,
) -> list[Array]:
    encoded = await call.tokenize(lambda: served.embedder.encode(texts, truncate, prompt_name))
    _count(call, sum(map(len, encoded)))
    return list(await served.embed(encoded))


def _count(call: Call, tokens: int) -> None:
    if tokens > (most := call.settings.max_tokens):
        raise HttpError(413, f"the inputs are over the limit of {most} tokens; send fewer at once")
    call.exchange.usage = Usage(tokens, 0, 0)


def _usage(call: Call) -> responses.InputUsage:
    tokens = call.exchange.usage.prompt_tokens if call.exchange.usage else 0
    return responses.InputUsage(prompt_tokens=tokens, total_tokens=tokens)


async def _respond(size: int, reply: Callable[[], BaseModel]) -> Response:
    body = await off_loop(size, lambda: reply().model_dump_json())
    return Response(body, media_type="application/json")


def _new_id(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(12)}"
