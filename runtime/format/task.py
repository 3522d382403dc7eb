"""What turns text, an image or audio into a graph's inputs, and its output into a result.

All of it, the tokenizer included, is in the model's ONNX metadata, so it cannot be left behind.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Literal

import pydantic
from pydantic import Field, PositiveInt

from ssmrt.runtime.errors import InputError, ModelError, printable
from ssmrt.runtime.format.checksums import checksum
from ssmrt.runtime.types.tensors import TensorSpec

VERSION = 1
TASK_KEY, TOKENIZER_KEY = "ssmrt.task", "ssmrt.tokenizer"
MASK, TOKEN_TYPES = "attention_mask", "token_type_ids"

Kind = Literal["embedding", "classification", "token_classification", "transcription", "features"]
Activation = Literal["softmax", "sigmoid", "none"]
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]
Batching = Literal["packed", "padded", "equal", "none"]

_Side = Annotated[int, Field(ge=1, le=1 << 14)]
_OUTPUT_RANKS = {"embedding": 2, "classification": 2, "token_classification": 3, "transcription": 3}


@dataclass(frozen=True, kw_only=True)
class TextInput:
    """The graph's first input is token ids. It may also take `MASK` and `TOKEN_TYPES`."""

    max_tokens: Annotated[int, Field(ge=1, le=1 << 24)]
    """Special tokens included."""
    truncate: bool = False
    """Cut a longer text, as sentence-transformers does. Otherwise it is refused."""
    truncation_side: Literal["right", "left"] = "right"
    pad_token: Annotated[int, Field(ge=0)] = 0
    vocabulary: PositiveInt | None = None
    """The ids that the model has. By default, those of its tokenizer."""
    split_special_tokens: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    """Prefixes by name, such as {"query": "query: "}."""
    default_prompt: str | None = None
    """The name of the one that a text gets unless another is asked for."""
    modality: Literal["text"] = "text"


@dataclass(frozen=True, kw_only=True)
class ImageInput:
    """Resize, crop the centre, and normalise, to (batch, channels, height, width)."""

    resize: _Side | tuple[_Side, _Side] | None = None
    """The shorter side, or (height, width)."""
    crop: tuple[_Side, _Side] | None = None
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"] = (
        "bilinear"
    )
    crop_rounding: Literal["nearest", "down"] = "nearest"
    """Of half an odd margin: torchvision rounds to the nearest even, and transformers down."""
    channels: Literal["RGB", "BGR", "L"] = "RGB"
    mean: tuple[float, ...] = (0.0,)
    """This and `std` apply to values from 0 to 1. Each has one entry, or one for each channel."""
    std: tuple[float, ...] = (1.0,)
    modality: Literal["image"] = "image"


@dataclass(frozen=True, kw_only=True)
class LogMel:
    """A log-mel spectrogram."""

    style: Literal["kaldi", "whisper", "seamless"]
    """Kaldi's is (frames, mels), and Whisper's (mels, frames). That of Seamless is Kaldi's, with
    each mel normalised over the clip, and two frames in a row."""
    window: Annotated[tuple[float, ...], Field(min_length=2)] = field(repr=False)
    hop: _Side
    filters: Annotated[tuple[tuple[float, ...], ...], Field(min_length=1)] = field(repr=False)
    """(mels, frequencies), which also gives the size of the FFT."""
    frames: _Side | None = None
    """A fixed length, to which a clip is padded or, as in transformers, cut."""
    mean: float = 0.0
    std: Annotated[float, Field(gt=0)] = 1.0


@dataclass(frozen=True, kw_only=True)
class AudioInput:
    """Mono samples from -1 to 1, as (batch, samples) or (batch, 1, samples), or a spectrogram."""

    sample_rate: Annotated[int, Field(ge=1000, le=384_000)]
    normalize: bool = False
    """To zero mean and unit variance, over each clip."""
    spectrogram: LogMel | None = None
    modality: Literal["audio"] = "audio"


Preprocessing = TextInput | ImageInput | AudioInput


@dataclass(frozen=True, kw_only=True)
class Task:
    kind: Kind
    """With "features", the outputs have no meaning that is known here."""
    input: Annotated[Preprocessing, Field(discriminator="modality")]
    output: str
    """The output that holds the result."""
    batching: Batching = "none"
    """Which inputs may share a run and still give their solo results: texts of any lengths, which
    the graph packs end to end or computes with their padding; inputs of equal shape; or none."""
    labels: tuple[str, ...] = ()
    """For each class, its name; for each CTC token, its text."""
    activation: Activation = "softmax"
    rerank_activation: Activation = "sigmoid"
    """A reranker's sentence-transformers files may state another than its config implies."""
    similarity: Similarity = "cosine"
    """How an embedder ranks documents. A distance is negated, so that higher is better."""
    clean_up_spaces: bool = False
    """Of a transcription, as in `TokenizerOptions`."""
    tokenizer: str | None = field(default=None, repr=False)
    """The text of a tokenizer.json. A text model without one takes only token ids."""

    @property
    def reranks(self) -> bool:
        """A cross-encoder scores a pair. An embedder ranks by its `similarity`."""
        scores_pairs = self.kind == "classification" and len(self.labels) == 1
        return self.tokenizer is not None and (scores_pairs or self.kind == "embedding")


_ADAPTER = pydantic.TypeAdapter(Task)


def write_task(task: Task) -> dict[str, str]:
    """The entries to add to a model's `metadata_props`."""
    values = asdict(task) | {"version": VERSION}
    if task.tokenizer is None:
        return {TASK_KEY: json.dumps(values)}
    values["tokenizer"] = checksum(task.tokenizer.encode())
    return {TASK_KEY: json.dumps(values), TOKENIZER_KEY: task.tokenizer}


def read_task(
    entries: Mapping[str, str], inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> Task | None:
    """None for a model that takes and gives only tensors."""
    if TASK_KEY not in entries:
        return None
    try:
        version = pydantic.TypeAdapter(_Versioned).validate_json(entries[TASK_KEY]).version
        if version > VERSION:
            raise ModelError(
                f"the model's task has version {version!s:.20} and this ssmrt reads up to "
                f"{VERSION}; upgrade ssmrt or export the model again"
            )
        return parse_task(entries, inputs, outputs)
    except (pydantic.ValidationError, InputError) as error:
        fault = printable(str(error)) if isinstance(error, InputError) else TASK_KEY
        raise ModelError(f"the model's metadata is damaged ({fault}); export it again") from None


@dataclass(frozen=True)
class _Versioned:
    version: int


def parse_task(
    entries: Mapping[str, str], inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> Task:
    """Raises `InputError` unless the task is well formed and fits the graph."""
    try:
        task = _ADAPTER.validate_json(entries[TASK_KEY])
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, first['loc'][:3]))}: {first['msg']}") from None
    tokenizer = entries.get(TOKENIZER_KEY)
    if task.tokenizer != (tokenizer and checksum(tokenizer.encode())):
        raise InputError("the tokenizer does not match its checksum")
    _check_inputs(task.input, inputs)
    _check_output(task, outputs)
    return replace(task, tokenizer=tokenizer)


def _check_inputs(given: Preprocessing, inputs: Sequence[TensorSpec]) -> None:
    ranks = {"text": (2,), "image": (4,), "audio": (2, 3)}[given.modality]
    if not inputs or len(inputs[0].shape or ()) not in ranks or inputs[0].dtype is None:
        raise InputError(
            f"for {given.modality}, the first input must have {' or '.join(map(str, ranks))} axes"
        )
    if (inputs[0].dtype.kind in "iu") != isinstance(given, TextInput):
        raise InputError(f"{given.modality} does not fit the first input, which is {inputs[0]}")
    known = (MASK, TOKEN_TYPES) if isinstance(given, TextInput) else ()
    if other := next((spec.name for spec in inputs[1:] if spec.name not in known), None):
        names = f"; after the ids, name them {MASK} and {TOKEN_TYPES}" if known else ""
        raise InputError(f"{given.modality} gives no value for the input {other!r}{names}")
    if isinstance(given, TextInput) and given.default_prompt not in (None, *given.prompts):
        raise InputError("default_prompt must be the name of one of the prompts")
    if isinstance(given, ImageInput):
        if not {len(given.mean), len(given.std)} <= {1, len(given.channels)} or 0 in given.std:
            raise InputError(
                "mean and std need one entry, or one for each channel, and no std of 0"
            )
        size = given.crop or (given.resize if isinstance(given.resize, tuple) else (None, None))
        made = (len(given.channels), *size)
        sizes = zip(made, (inputs[0].shape or ())[1:], strict=True)
        if any(isinstance(wanted, int) and ours != wanted for ours, wanted in sizes):
            shown = ", ".join(str(size or "any") for size in made)
            raise InputError(f"the images would be ({shown}) and the input is {inputs[0]}")


def _check_output(task: Task, outputs: Sequence[TensorSpec]) -> None:
    spec = next((spec for spec in outputs if spec.name == task.output), None)
    if spec is None:
        raise InputError(f"the model has no output {task.output!r}")
    if task.kind == "features":
        return
    shape, rank = spec.shape or (), _OUTPUT_RANKS[task.kind]
    if len(shape) != rank:
        raise InputError(f"for {task.kind}, {task.output!r} must have {rank} axes; it is {spec}")
    if task.kind != "embedding" and len(task.labels) != shape[-1]:
        raise InputError(f"there are {len(task.labels)} labels and {task.output!r} is {spec}")
    needed = {"token_classification": "text", "transcription": "audio"}.get(task.kind)
    if needed not in (None, task.input.modality):
        raise InputError(f"{task.kind} takes {needed}")
