"""The responses to the requests in `requests.py`."""

from typing import Literal

from pydantic import BaseModel

from ssmrt.server.openai_api.responses import TokenUsage


class InputUsage(BaseModel):
    prompt_tokens: int
    """Those that the model read, after any truncation. Images and audio count none."""
    total_tokens: int


class Embedding(BaseModel):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str
    """In base64, little-endian fp32."""


class EmbeddingList(BaseModel):
    object: Literal["list"] = "list"
    model: str
    data: list[Embedding]
    usage: InputUsage


class DocumentText(BaseModel):
    text: str


class RankedDocument(BaseModel):
    index: int
    document: DocumentText | None
    relevance_score: float


class Ranking(BaseModel):
    id: str
    model: str
    usage: InputUsage
    results: list[RankedDocument]
    """The most relevant first."""


class InputClass(BaseModel):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class LabelledSpan(BaseModel):
    label: str
    score: float
    text: str
    start: int
    """This and `end` count Unicode code points."""
    end: int


class InputEntities(BaseModel):
    """What a token classifier gives."""

    index: int
    entities: list[LabelledSpan]


class ClassList(BaseModel):
    id: str
    object: Literal["list"] = "list"
    created: int
    model: str
    data: list[InputClass] | list[InputEntities]
    usage: TokenUsage


class Transcription(BaseModel):
    text: str


class TaskCard(BaseModel):
    """What `GET /ssmrt/tasks` lists for each model that has a task."""

    model: str
    input: Literal["text", "image", "audio"]
    routes: list[str]
    """Those that it answers, its main one first."""
    labels: list[str]
    """In the order of `probs`."""
