"""The texts, token ids or files that a request's body holds."""

import base64
import binascii
import re
from collections.abc import AsyncGenerator

import pydantic
from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from ssmrt.runtime import InputError
from ssmrt.server.http.errors import HttpError
from ssmrt.server.tasks.requests import (
    MAX_INPUTS,
    AudioPart,
    AudioUrlPart,
    ClassifyRequest,
    EmbeddingRequest,
    ImagePart,
    TextPart,
    TranscriptionForm,
)

MAX_FILES = 16  # in one request, as all of them are decoded before any runs

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)

Inputs = list[str] | list[list[int]] | list[bytes]


def inputs_of(asked: EmbeddingRequest | ClassifyRequest, modality: str) -> Inputs:
    """Texts or token ids for a model of text, and the files' content for any other."""
    given: list[str] | list[list[int]]
    if asked.messages is not None:
        content = asked.messages[0].content
        part = TextPart(type="text", text=content) if isinstance(content, str) else content[0]
        sent = {TextPart: "text", ImagePart: "image"}.get(type(part), "audio")
        if sent != modality:
            raise HttpError(400, f"the model takes {modality}, not {sent}", param="messages")
        if isinstance(part, AudioPart):
            return [_from_base64(part.input_audio.data)]
        if isinstance(part, TextPart):
            given = [part.text]
        else:
            given = [(part.audio_url if isinstance(part, AudioUrlPart) else part.image_url).url]
    elif isinstance(asked.input, str):
        given = [asked.input]
    elif not asked.input:
        raise HttpError(400, "input is empty; give at least one", param="input")
    else:
        given = [asked.input] if isinstance(asked.input[0], int) else asked.input
    most, things = (MAX_INPUTS, "texts") if modality == "text" else (MAX_FILES, "files")
    if len(given) > most:
        raise HttpError(413, f"a request may hold {most} {things}; send the rest in another")
    return given if modality == "text" else [_from_data_url(url, modality) for url in given]


def _from_data_url(url: object, modality: str) -> bytes:
    if not isinstance(url, str) or not (head := _DATA_URL.match(url)):
        raise InputError(
            f"the model takes {modality}, and the server opens no URL or path; put the file in the "
            "request as data:TYPE;base64,CONTENT"
        )
    return _from_base64(url[head.end() :])


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except (binascii.Error, ValueError):
        raise InputError("a file in the request is not valid base64; encode it again") from None


async def parse_form(headers: Headers, body: bytes) -> TranscriptionForm:
    async def stream() -> AsyncGenerator[bytes, None]:
        yield body

    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HttpError(415, "send multipart/form-data, with the audio as the field file")
    parser = MultiPartParser(headers, stream(), max_files=1, max_fields=32)
    parser.spool_max_size = len(body)  # it stays in memory
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError):
        raise InputError("the body is not valid multipart/form-data with one file") from None
    try:
        fields = {k: await v.read() if isinstance(v, UploadFile) else v for k, v in form.items()}
        return TranscriptionForm.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        if isinstance(cause := first.get("ctx", {}).get("error"), HttpError):
            raise cause from None
        name = str(first["loc"][0])
        raise HttpError(400, f"{name}: {first['msg'].lower()}", param=name) from None
    finally:
        await form.close()
