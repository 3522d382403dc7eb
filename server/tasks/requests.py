"""The requests of OpenAI's embeddings and transcriptions, and of vLLM's rerank and classify.

An image or a clip is part of the body: a `data:` URL in `input`, a part of `messages`, or the
`file` of a form. The server opens no other URL, and no path.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ssmrt.runtime import InputError
from ssmrt.server.openai_api.requests import Fields, TokenIds

MAX_INPUTS = 2048  # OpenAI's limit

_Texts = Annotated[list[str], Field(fail_fast=True)]
_TokenLists = Annotated[list[TokenIds], Field(fail_fast=True)]


class TextPart(Fields):
    type: Literal["text"]
    text: str


class Url(Fields):
    url: str
    detail: Literal["auto"] | None = None


class ImagePart(Fields):
    type: Literal["image_url"]
    image_url: Url


class AudioUrlPart(Fields):
    type: Literal["audio_url"]
    audio_url: Url


class Audio(Fields):
    data: str
    """The file, in base64."""
    format: str | None = None
    """Not needed: the file's content says what it is."""


class AudioPart(Fields):
    type: Literal["input_audio"]
    input_audio: Audio


Part = TextPart | ImagePart | AudioUrlPart | AudioPart


class UserMessage(Fields):
    role: Literal["user"]
    content: str | Annotated[list[Part], Field(min_length=1, max_length=1)]


class TaskRequest(Fields):
    model: str | None = None
    user: str | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    """Cut each text to this many tokens, or with -1 to the model's limit."""


class _InputsRequest(TaskRequest):
    messages: Annotated[list[UserMessage], Field(min_length=1, max_length=1)] | None = None
    """vLLM's way to send one image or clip."""

    @model_validator(mode="after")
    def _require_one_form(self) -> Self:
        if (getattr(self, "input", None) is None) == (self.messages is None):
            raise InputError("give either input or messages")
        return self


class EmbeddingRequest(_InputsRequest):
    input: str | _Texts | TokenIds | _TokenLists | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None
    """Keep the first ones, and scale each vector back to its length."""
    prompt_name: str | None = None
    """One of the prompts in the model's sentence-transformers files, such as "query"."""
    tokenizer: Literal["model", "cl100k_base"] | None = None
    """Whose token ids `input` holds. It is needed only where both could have written them."""


class ClassifyRequest(_InputsRequest):
    input: str | _Texts | TokenIds | _TokenLists | None = None
    """Token ids are the model's own."""
    use_activation: bool | None = None
    """False gives the logits as `probs`."""


class Document(Fields):
    text: str


class RerankRequest(TaskRequest):
    query: str
    documents: Annotated[
        list[str | Document], Field(fail_fast=True, min_length=1, max_length=MAX_INPUTS)
    ]
    top_n: Annotated[int, Field(ge=0)] | None = None
    """0 gives all of them."""
    return_documents: bool | None = None
    use_activation: bool | None = None


class TranscriptionForm(Fields):
    """The fields of a multipart/form-data body."""

    file: bytes
    model: str | None = None
    response_format: Literal["json", "text"] = "json"
    temperature: Literal["0", "0.0"] | None = None
    stream: Literal["false"] | None = None
