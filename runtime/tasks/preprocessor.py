"""From inputs of any kind to items for a task's graph."""

from collections.abc import Sequence

from ssmrt.runtime.errors import InputError
from ssmrt.runtime.format.task import AudioInput, ImageInput, Task, TextInput
from ssmrt.runtime.tasks.audio import prepare_audio, read_audio
from ssmrt.runtime.tasks.batches import Item
from ssmrt.runtime.tasks.images import prepare_image
from ssmrt.runtime.tasks.media import MediaLimits
from ssmrt.runtime.tasks.text import TextEncoder


class Preprocessor:
    """Safe across threads."""

    def __init__(self, task: Task, limits: MediaLimits) -> None:
        self.task, self._limits = task, limits
        self.text: TextEncoder | None = None
        if isinstance(task.input, TextInput):
            with_spans = task.kind == "token_classification"
            self.text = TextEncoder(task.input, task.tokenizer, with_spans=with_spans)

    def prepare(
        self, inputs: Sequence[object], truncate: int | None = None, prompt_name: str | None = None
    ) -> list[Item]:
        spec = self.task.input
        if self.task.kind == "token_classification" and not all(isinstance(i, str) for i in inputs):
            raise InputError("a token classifier finds entities in text; give it strings")
        if self.text is not None:
            return self.text.encode(inputs, truncate, prompt_name)
        if truncate is not None or prompt_name is not None:
            raise InputError(
                f"truncation and prompts are for text; the model takes {spec.modality}"
            )
        if isinstance(spec, ImageInput):
            return [Item(prepare_image(each, spec, self._limits.max_pixels)) for each in inputs]
        assert isinstance(spec, AudioInput)
        clips = (read_audio(each, spec.sample_rate, self._limits.max_seconds) for each in inputs)
        return [Item(prepare_audio(samples, spec)) for samples, _ in clips]

    def prepare_ranking(
        self, query: str, documents: Sequence[str], truncate: int | None = None
    ) -> list[Item]:
        """For a cross-encoder, a pair for each document. For an embedder, the query comes first."""
        if not all(isinstance(text, str) for text in (query, *documents)):
            raise InputError("the query and the documents must be strings")
        spec = self.task.input
        if self.task.kind != "embedding":
            return self.prepare([(query, document) for document in documents], truncate)
        assert isinstance(spec, TextInput)

        def prompt(*names: str) -> str | None:
            return next((name for name in names if name in spec.prompts), None)

        return [
            *self.prepare([query], truncate, prompt("query")),
            *self.prepare(documents, truncate, prompt("document", "passage", "corpus")),
        ]
