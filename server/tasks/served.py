"""The models that answer the routes in `routes.py`."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from ssmrt.runtime import Generator, MediaLimits, ModelError, OverloadedError, Session
from ssmrt.runtime.format.task import Kind
from ssmrt.runtime.host import default_threads, physical_cores
from ssmrt.runtime.ort.loaded_model import LoadedModel
from ssmrt.runtime.session import backend_of, session_over
from ssmrt.runtime.tasks.language import CONCURRENT_TEXTS, LanguageEmbedder
from ssmrt.runtime.tasks.preprocessor import Preprocessor
from ssmrt.runtime.tasks.results import Floats
from ssmrt.server.catalog import Catalog
from ssmrt.server.settings import Settings
from ssmrt.server.tasks.queueing import TaskQueue

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
CLASSIFY, TRANSCRIPTIONS = "/classify", "/v1/audio/transcriptions"

_SMALL_MODEL_BYTES = 256 << 20
_ROUTES: dict[Kind, list[str]] = {
    "embedding": [EMBEDDINGS],
    "classification": [CLASSIFY],
    "token_classification": [CLASSIFY],
    "transcription": [TRANSCRIPTIONS],
    "features": [],
}


class ServedTask:
    def __init__(self, preprocessor: Preprocessor, queue: TaskQueue) -> None:
        self.task, self.preprocessor, self.queue = preprocessor.task, preprocessor, queue
        own, ranking = _ROUTES[self.task.kind], [RERANK] * self.task.reranks
        self.routes = [*ranking, *own] if self.task.labels else [*own, *ranking]
        self.modality = self.task.input.modality
        self.decoding = ThreadPoolExecutor(2, "ssmrt-media")
        """A large image takes hundreds of megabytes while it is decoded."""


class ServedLanguageModel:
    modality: Literal["text"] = "text"

    def __init__(self, name: str, generator: Generator, settings: Settings) -> None:
        self.routes = [EMBEDDINGS, RERANK]
        self.embedder = LanguageEmbedder(generator)
        self._name, self._settings, self._open = name, settings, 0
        self._threads = ThreadPoolExecutor(CONCURRENT_TEXTS, "ssmrt-embed")

    async def embed(self, texts: Sequence[Sequence[int]]) -> list[Floats]:
        """A request queues only a few texts at a time, so that others get their turns."""
        if self._open > self._settings.max_queue:
            raise OverloadedError(f"the queue of {self._name} is full; try again shortly")
        loop, vectors = asyncio.get_running_loop(), list[Floats]()
        self._open += 1
        try:
            for start in range(0, len(texts), CONCURRENT_TEXTS):
                vectors += await asyncio.gather(
                    *(
                        loop.run_in_executor(self._threads, self.embedder.embed, ids)
                        for ids in texts[start : start + CONCURRENT_TEXTS]
                    )
                )
        finally:
            self._open -= 1
        return vectors


Served = ServedTask | ServedLanguageModel


class TaskMetrics(Collector):
    def __init__(self, models: Mapping[str, Served]) -> None:
        self.models = models

    def collect(self) -> Iterator[Metric]:
        inputs = CounterMetricFamily(
            "ssmrt_task_inputs", "Texts, images and clips that have run.", labels=["model"]
        )
        runs = CounterMetricFamily(
            "ssmrt_task_runs", "The runs that they shared.", labels=["model"]
        )
        for name, served in self.models.items():
            if isinstance(served, ServedTask):
                inputs.add_metric([name], served.queue.inputs)
                runs.add_metric([name], served.queue.runs)
        yield from (inputs, runs)


def serve_tasks(
    catalog: Catalog, settings: Settings, kept: Mapping[str, Served]
) -> dict[str, Served]:
    """`kept` are those of the models that a reload has left as they were."""
    limits = MediaLimits(
        max_pixels=settings.max_image_pixels, max_seconds=settings.max_audio_seconds
    )
    served: dict[str, Served] = {}
    for name, session in catalog.sessions.items():
        if name in kept:
            served[name] = kept[name]
        elif name in catalog.generators:
            served[name] = ServedLanguageModel(name, catalog.generators[name], settings)
        elif (task := session.task) is not None:
            queue = TaskQueue(name, task, session, settings, _lanes(session))
            served[name] = ServedTask(Preprocessor(task, limits), queue)
    return served


def _lanes(session: Session) -> list[Session]:
    """onnxruntime fixes a session's threads, so this takes a second copy of the weights."""
    model, task = backend_of(session), session.task
    if not (isinstance(model, LoadedModel) and task and task.input.modality == "text"):
        return []
    cores = model.threads or default_threads() or physical_cores()
    if model.device != "cpu" or cores == 1 or model.file.size > _SMALL_MODEL_BYTES:
        return []
    try:
        return [session_over(model.single_threaded())] * cores
    except ModelError:  # its files have changed since it was loaded, or memory is short
        return []
