"""Giving a module's export a tokenizer, preprocessing and labels."""

import os
from collections.abc import Sequence
from dataclasses import replace

import onnx

from ssmrt.export.checkpoint.tokenizer import named_tokenizer
from ssmrt.export.errors import ExportError
from ssmrt.export.tasks.batching import find_batching
from ssmrt.export.tasks.tokenizing import prove_encoder, tokenizer_source
from ssmrt.models import CheckpointError
from ssmrt.runtime import InputError, Session
from ssmrt.runtime.format.model_file import ModelFile, read_model_file
from ssmrt.runtime.format.task import (
    MASK,
    TASK_KEY,
    TOKENIZER_KEY,
    Activation,
    AudioInput,
    Kind,
    Preprocessing,
    Task,
    TextInput,
    parse_task,
    write_task,
)
from ssmrt.runtime.replacing import replacing

_MAX_TOKENS = 512
_PADDING_TOLERANCE = 1e-5
_RESULTS: dict[Kind, str] = {
    "embedding": "embeddings",
    "classification": "labels",
    "token_classification": "entities",
    "transcription": "text",
    "features": "tensors",
}


def attach_task(
    model: str | os.PathLike[str],
    preprocessing: Preprocessing | None = None,
    *,
    tokenizer: str | os.PathLike[str] | None = None,
    tokenizer_revision: str | None = None,
    labels: Sequence[str] = (),
    activation: Activation = "softmax",
    output: str | None = None,
) -> Task:
    """Let an exported module take text, images or audio, in `Pipeline` and in the server.

    The task follows from the output's shape. With labels, (batch, labels) is a classifier, and
    (batch, length, labels) a token classifier for text or a CTC model for audio. Without them,
    (batch, width) is an embedding. On an `ExportError`, the file is untouched.

    Args:
        model: an ONNX file or an exported folder. Any task that it has is replaced.
        preprocessing: an `ImageInput`, an `AudioInput` or a `TextInput`. With a tokenizer, the
            default is text of up to the tokenizer's own limit, or else 512 tokens.
        tokenizer: a folder, a tokenizer.json, a hub id or "bytes".
        tokenizer_revision: a branch, tag or commit, if `tokenizer` is a hub id.
        labels: the name of each class. For CTC, the text of each token, with "" for the blank.
        activation: what turns a classifier's output into scores: "softmax", "sigmoid" or "none".
        output: the one that holds the result. The default is the first.
    """
    file = read_model_file(model)
    if file.language is not None:
        raise ExportError(f"{file.path} is a language model, which has its own tokenizer")
    source, vocabulary = None, None
    if tokenizer is not None:
        try:
            exported = named_tokenizer(tokenizer, tokenizer_revision)
        except CheckpointError as error:
            raise ExportError(str(error)) from error
        prove_encoder(exported)
        source, vocabulary = tokenizer_source(exported), exported.runtime.size
        stated = getattr(exported.reference, "model_max_length", _MAX_TOKENS)
        preprocessing = preprocessing or TextInput(
            max_tokens=stated if stated < 1 << 24 else _MAX_TOKENS,
            pad_token=getattr(exported.reference, "pad_token_id", None) or 0,
            split_special_tokens=exported.options.split_special_tokens,
        )
    if not isinstance(preprocessing, Preprocessing):
        raise ExportError("give a tokenizer, or an ImageInput, AudioInput or TextInput")
    if source is not None and not isinstance(preprocessing, TextInput):
        raise ExportError(f"a model of {preprocessing.modality} has no use for a tokenizer")
    if isinstance(labels, str):
        raise ExportError("labels must be a list, with a string for each class")

    output = output or file.outputs[0].name
    task = Task(
        kind=_kind(file, output, preprocessing, has_labels=len(labels) > 0),
        input=preprocessing,
        output=output,
        labels=tuple(map(str, labels)),
        activation="sigmoid" if len(labels) == 1 and activation == "softmax" else activation,
        rerank_activation="none" if activation == "none" else "sigmoid",
        tokenizer=source,
    )
    try:
        task = parse_task(write_task(task), file.inputs, file.outputs)
    except (InputError, TypeError) as error:
        raise ExportError(f"the task does not fit {file.path.name}: {error}") from None
    if task.kind == "transcription" and "" not in task.labels:
        raise ExportError('one of the labels of a CTC model must be "", for the blank')
    task = _with_batching(task, file, vocabulary)

    proto = onnx.load(file.graph_file.path, load_external_data=False)
    entries = {
        e.key: e.value for e in proto.metadata_props if e.key not in (TASK_KEY, TOKENIZER_KEY)
    }
    onnx.helper.set_model_props(proto, entries | write_task(task))
    with replacing(file.graph_file.path) as stream:
        stream.write(proto.SerializeToString())
    return task


def summary(task: Task) -> str:
    """A line for an export's report."""
    result = "relevance scores" if task.reranks and task.labels else _RESULTS[task.kind]
    count = f" ({len(task.labels)})" if result in ("labels", "entities") else ""
    return f"it takes {task.input.modality} and gives {result}{count}"


def _kind(file: ModelFile, output: str, given: Preprocessing, *, has_labels: bool) -> Kind:
    rank = next((len(spec.shape or ()) for spec in file.outputs if spec.name == output), 0)
    if not has_labels:
        return "embedding" if rank == 2 else "features"
    if rank == 3:
        return "transcription" if isinstance(given, AudioInput) else "token_classification"
    return "classification"


def _with_batching(task: Task, file: ModelFile, vocabulary: int | None) -> Task:
    independent = file.module.independent_rows and not any(
        size.axis == 0 and not condition.holds(_shapes(file, rows))
        for condition in file.module.conditions
        for size in condition.sizes
        for rows in (2, 3, 1024)
    )
    if isinstance(task.input, TextInput):
        vocabulary = task.input.vocabulary or vocabulary
    if file.has_bf16 or not vocabulary or all(spec.name != MASK for spec in file.inputs):
        return replace(
            task, batching="equal" if independent and task.kind != "features" else "none"
        )
    with Session(file.path, "cpu") as session:
        batching = find_batching(
            task,
            file.inputs,
            session.run,
            vocabulary,
            _PADDING_TOLERANCE,
            independent_rows=independent,
        )
    return replace(task, batching=batching)


def _shapes(file: ModelFile, rows: int) -> dict[str, tuple[int, ...]]:
    """Of the inputs for a batch of `rows`, with any other free size at 64."""
    return {
        spec.name: (rows, *(n if isinstance(n, int) else 64 for n in (spec.shape or ())[1:]))
        for spec in file.inputs
    }
