"""Running an exported model on text, images or audio."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, overload

import numpy as np

from ssmrt.runtime.backends import is_url
from ssmrt.runtime.errors import InputError, ModelError
from ssmrt.runtime.format.model_file import read_model_file
from ssmrt.runtime.format.task import Kind, Task
from ssmrt.runtime.generator import Generator
from ssmrt.runtime.ort.loaded_model import LoadedModel
from ssmrt.runtime.session import Session, session_over
from ssmrt.runtime.tasks import results
from ssmrt.runtime.tasks.batches import Batch, Item, feeds_for, require_finite, rows_of
from ssmrt.runtime.tasks.language import CONCURRENT_TEXTS, LanguageEmbedder
from ssmrt.runtime.tasks.media import MediaLimits
from ssmrt.runtime.tasks.preprocessor import Preprocessor
from ssmrt.runtime.tasks.results import Classification, Entity, Floats
from ssmrt.runtime.types.limits import Limits
from ssmrt.runtime.types.tensors import Array

_METHODS: dict[Kind, str] = {
    "embedding": "embed",
    "classification": "classify",
    "token_classification": "find_entities",
    "transcription": "transcribe",
    "features": "run",
}
_MEDIA_AT_ONCE = 128  # decoded inputs that are held in memory


class Pipeline:
    """A model with its tokenizer, preprocessing and labels. Any number of threads may use it.

    Each method takes one input and gives one result, or takes a list and gives one for each.

    - Text is a string, a tuple of two, or the token ids of one in a list of inputs.
    - An image is a path, a file's bytes, a Pillow image or a uint8 array (height, width, channels).
    - Audio is a path, a file's bytes, or a flat float array at the model's sample rate.

    `truncate` cuts each text to that many tokens, or with -1 to the model's limit. `device` and
    `threads` are as for `Session`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        device: str = "auto",
        threads: int | None = None,
        *,
        limits: MediaLimits | None = None,
    ) -> None:
        if is_url(model):
            raise InputError("a Pipeline runs local models; call a server's routes over HTTP")
        file = read_model_file(model)
        self.task: Task | None = file.task
        """None for a language model, which gives embeddings."""
        self._model: Session | Generator
        if file.language is not None:
            engine_limits = Limits(max_sequences=CONCURRENT_TEXTS, cache_bytes=0, draft_tokens=0)
            self._model = Generator(model, device, threads, limits=engine_limits)
        elif file.task is not None:
            self._preprocessor = Preprocessor(file.task, limits or MediaLimits())
            self._model = session_over(LoadedModel(file, device, threads))
        else:
            raise ModelError(
                f"{file.path} has no tokenizer or preprocessing, so it takes only tensors; give "
                "it those with ssmrt.export.attach_task"
            )

    @property
    def kind(self) -> Kind:
        return "embedding" if self.task is None else self.task.kind

    @property
    def device(self) -> str:
        """The device in use; never "auto"."""
        return self._model.device

    def embed(
        self,
        inputs: Any,
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: int | None = None,
    ) -> Floats:
        """(dimensions) for one input, and (inputs, dimensions) for a list."""
        self._require("embedding")
        if not (given := _listed(inputs)):
            raise InputError("there is nothing to embed; give at least one input")
        if isinstance(self._model, Generator):
            embedder = LanguageEmbedder(self._model)
            with ThreadPoolExecutor(CONCURRENT_TEXTS) as pool:
                rows = list(pool.map(embedder.embed, embedder.encode(given, truncate, prompt_name)))
        else:
            rows = [row for _, row in self._outputs(given, truncate, prompt_name)]
        vectors = results.shortened(np.stack(rows), dimensions)
        return vectors if isinstance(inputs, list) else vectors[0]

    @overload
    def classify(  # type: ignore[overload-overlap]
        self, inputs: list[Any], *, truncate: int | None = None
    ) -> list[Classification]: ...

    @overload
    def classify(self, inputs: object, *, truncate: int | None = None) -> Classification: ...

    def classify(
        self, inputs: object, *, truncate: int | None = None
    ) -> Classification | list[Classification]:
        """The best label, with the scores of all."""
        self._require("classification")
        task, outputs = self._preprocessor.task, self._outputs(_listed(inputs), truncate)
        found = [results.classification(task, row) for _, row in outputs]
        return found if isinstance(inputs, list) else found[0]

    @overload
    def find_entities(self, texts: str, *, truncate: int | None = None) -> list[Entity]: ...

    @overload
    def find_entities(
        self, texts: list[str], *, truncate: int | None = None
    ) -> list[list[Entity]]: ...

    def find_entities(
        self, texts: str | list[str], *, truncate: int | None = None
    ) -> list[Entity] | list[list[Entity]]:
        """The spans that a token classifier labels."""
        self._require("token_classification")
        task, given = self._preprocessor.task, _listed(texts)
        found = [
            results.entities(task, row, text, item.spans or ())
            for text, (item, row) in zip(given, self._outputs(given, truncate), strict=True)
        ]
        return found if isinstance(texts, list) else found[0]

    @overload
    def transcribe(self, audio: list[Any]) -> list[str]: ...  # type: ignore[overload-overlap]

    @overload
    def transcribe(self, audio: object) -> str: ...

    def transcribe(self, audio: object) -> str | list[str]:
        self._require("transcription")
        task = self._preprocessor.task
        texts = [results.transcript(task, row) for _, row in self._outputs(_listed(audio))]
        return texts if isinstance(audio, list) else texts[0]

    def rerank(
        self, query: str, documents: Sequence[str], *, truncate: int | None = None
    ) -> Floats:
        """Each document's relevance, in the order given. Higher is better."""
        task = self.task
        if task is not None and not task.reranks:
            raise InputError("ranking needs a text embedder, or a classifier with one score")
        if isinstance(documents, str) or len(documents) == 0:
            raise InputError("documents must be a list of at least one string")
        if task is None:
            vectors = self.embed([query, *documents], truncate=truncate)
            return results.similarities(vectors, "cosine")
        rows = np.stack(self._run(self._preprocessor.prepare_ranking(query, documents, truncate)))
        if task.kind == "embedding":
            return results.similarities(rows, task.similarity)
        return results.activate(rows, task.rerank_activation)[:, 0]

    def run(self, source: object, *, truncate: int | None = None) -> dict[str, Array]:
        """Every output of the graph for one input, each with a batch axis of 1."""
        if not isinstance(self._model, Session):
            raise InputError("a language model's outputs come from Generator")
        items = self._preprocessor.prepare([source], truncate)
        return self._model.run(feeds_for(self._preprocessor.task, self._model.inputs, items))

    def close(self) -> None:
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require(self, kind: Kind) -> None:
        if self.kind != kind:
            raise InputError(f"the model's task is {self.kind}; call {_METHODS[self.kind]}()")

    def _outputs(
        self, inputs: Sequence[object], truncate: int | None = None, prompt_name: str | None = None
    ) -> Iterator[tuple[Item, Array]]:
        step = max(len(inputs), 1) if self._preprocessor.text else _MEDIA_AT_ONCE
        for start in range(0, len(inputs), step):
            items = self._preprocessor.prepare(inputs[start : start + step], truncate, prompt_name)
            yield from zip(items, self._run(items), strict=True)

    def _run(self, items: Sequence[Item]) -> list[Array]:
        """Items of like size share a run."""
        assert isinstance(self._model, Session)
        task, session = self._preprocessor.task, self._model
        order = sorted(range(len(items)), key=lambda index: items[index].values.shape)
        batches: list[Batch] = []
        for item in (items[index] for index in order):
            if not (batches and batches[-1].add(item)):
                batches.append(Batch(task, item, on_gpu=session.device.startswith("cuda")))
        rows = []
        for batch in batches:
            outputs = session.run(feeds_for(task, session.inputs, batch.items), [task.output])
            rows += rows_of(task, outputs, batch.items)
        require_finite(task, rows)
        return [rows[place] for place in np.argsort(order)]


def _listed(inputs: object) -> list[Any]:
    return inputs if isinstance(inputs, list) else [inputs]
