"""/v1/responses."""

import asyncio
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from ssmrt.server.generation import Generation
from ssmrt.server.http.bodies import body_schema
from ssmrt.server.http.errors import OpenAIError
from ssmrt.server.http.events import MAY_STREAM, EventStream
from ssmrt.server.responses_api.archive import Archive, Record, checksum_of
from ssmrt.server.responses_api.items import Item
from ssmrt.server.responses_api.output import ResponseObject, ResponseWriter
from ssmrt.server.responses_api.requests import ResponseRequest
from ssmrt.server.service import Call
from ssmrt.server.storage.owners import holdings_of

router = APIRouter(
    prefix="/v1/responses", tags=["OpenAI"], responses={"4XX": {"model": OpenAIError}}
)


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response.deleted"] = "response.deleted"
    deleted: bool = True


@router.post(
    "",
    response_model=ResponseObject,
    responses=MAY_STREAM,
    openapi_extra=body_schema(ResponseRequest),
)
async def create_response(request: Request) -> Response:
    call, archive = Call(request), _archive(request)
    asked = await call.parse(ResponseRequest)

    def recall() -> tuple[list[Item], Record | None]:
        items = archive.resolve(asked.items(), call.settings.max_text_bytes)
        if asked.previous_response_id is None:
            return items, None
        previous = archive.get(asked.previous_response_id, "previous_response_id")
        return [*previous.history, *items], previous

    items, previous = await asyncio.to_thread(recall)
    state = asked.state or (previous.state if previous else None)
    task = asked.model_copy(update={"state": state}).task(items)
    generation = await Generation.start(request, task)
    if previous is not None and previous.state == state:
        previous.require_state(generation.state)
    writer = ResponseWriter(asked, generation, store=asked.store is not False and archive.can_store)

    async def store() -> None:
        if writer.response.store:
            kept = generation.saved[1] if generation.saved else generation.state
            record = Record(
                response=writer.response,
                state=asked.save_state or state,
                state_checksum=checksum_of(kept),
                input=items,
                is_in_state=asked.save_state is not None,
            )
            await asyncio.to_thread(archive.add, record)

    if asked.stream:
        return EventStream(writer.events(store), error_name="error", keep_alive=True)
    await writer.read_all()
    await store()
    return Response(writer.response.model_dump_json(), media_type="application/json")


@router.get("/{name}")
async def retrieve_response(name: str, request: Request) -> ResponseObject:
    return (await asyncio.to_thread(_archive(request).get, name)).response


@router.delete("/{name}")
async def delete_response(name: str, request: Request) -> DeletedResponse:
    await asyncio.to_thread(_archive(request).remove, name)
    return DeletedResponse(id=name)


def _archive(request: Request) -> Archive:
    holdings = holdings_of(request)
    return Archive(holdings.responses if holdings else None)
