"""Running a model on texts and on media files, for the command line."""

import codecs
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from ssmrt.runtime.backends import is_url
from ssmrt.runtime.errors import InputError, printable
from ssmrt.runtime.format.model_file import read_model_file
from ssmrt.runtime.tasks.audio import read_audio
from ssmrt.runtime.tasks.media import MediaLimits
from ssmrt.runtime.tasks.pipeline import Pipeline
from ssmrt.runtime.tools.array_files import UNNAMED, holds_arrays, read_arrays
from ssmrt.runtime.types.tensors import Array

_AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".webm", ".aiff", ".aif")
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
_WHOLE = 1 << 30  # characters, for text that is escaped and not cut


@dataclass(frozen=True)
class Results:
    """The same results for a program, for a person and for an .npz. A task may lack some."""

    records: list[dict[str, object]] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    arrays: dict[str, Array] = field(default_factory=dict)


def has_task(model: str) -> bool:
    if is_url(model):
        return False
    file = read_model_file(model)
    return file.task is not None or file.language is not None


def gather_inputs(pipeline: Pipeline, files: Sequence[Path], texts: Sequence[str]) -> list[str]:
    """Texts for a model of text, and paths for any other."""
    modality = pipeline.task.input.modality if pipeline.task else "text"
    if modality != "text":
        if texts:
            raise InputError(f"the model takes {modality}; give a file as --input")
        return list(map(str, files))
    lines = [line for path in files for line in _read_text(path).split("\n") if line.strip()]
    if not lines and not texts:
        raise InputError(f"{files[0]} holds no text")
    return [*lines, *texts]


def _read_text(path: Path) -> str:
    if not path.exists():
        raise InputError(f"there is no file {printable(str(path))}; give a text itself as --text")
    data = path.read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"the model takes text, and {path} is not UTF-8 text or an .npz of arrays")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def run_task(
    pipeline: Pipeline, inputs: list[str], query: str | None, top: int, truncate: int | None
) -> Results:
    if query is not None:
        scores = pipeline.rerank(query, inputs, truncate=truncate)
        order = np.argsort(-scores, kind="stable").tolist()
        return Results(
            [{"index": i, "score": float(scores[i]), "text": inputs[i]} for i in order],
            [f"{scores[i]:9.4f}  {printable(inputs[i])}" for i in order],
            {"scores": scores},
        )
    match pipeline.kind:
        case "embedding":
            vectors = pipeline.embed(inputs, truncate=truncate)
            rows = vectors.tolist()
            records: list[dict[str, object]] = [{"embedding": row} for row in rows]
            return Results(records, list(map(json.dumps, rows)), {"embeddings": vectors})
        case "classification":
            found = pipeline.classify(inputs, truncate=truncate)
            best = [each.top(top) for each in found]
            return Results(
                [{"label": f.label, "score": f.score, "top": f.top(top)} for f in found],
                _sections(inputs, [[f"{s:.4f}  {printable(n)}" for n, s in each] for each in best]),
                {
                    "labels": np.array([each.label for each in found]),
                    "scores": np.stack([each.scores for each in found]),
                },
            )
        case "token_classification":
            spans = pipeline.find_entities(inputs, truncate=truncate)
            shown = [[printable(f"{e.score:.4f}  {e.label}  {e.text}") for e in s] for s in spans]
            records = [{"entities": list(map(asdict, each))} for each in spans]
            return Results(records, _sections(inputs, shown))
        case "transcription":
            heard = pipeline.transcribe(inputs)
            lines = [printable(text, _WHOLE) for text in heard]
            return Results([{"text": text} for text in heard], lines, {"text": np.array(heard)})
    if len(inputs) > 1:
        raise InputError("the model gives tensors, so it takes one input at a time")
    return Results(arrays=pipeline.run(inputs[0], truncate=truncate))


def _sections(inputs: Sequence[str], parts: Sequence[Sequence[str]]) -> list[str]:
    if len(inputs) == 1:
        return list(parts[0])
    sections = zip(inputs, parts, strict=True)
    return [
        line for name, part in sections for line in (printable(name), *(f"  {p}" for p in part))
    ]


def read_tensors(model: str, path: Path, limits: MediaLimits) -> tuple[dict[str, Array], list[str]]:
    """The arrays of a NumPy file, or the samples of an audio file; and notes."""
    suffix = "" if holds_arrays(path) else path.suffix.lower()
    if suffix in _IMAGE_SUFFIXES or (suffix in _AUDIO_SUFFIXES and is_url(model)):
        raise InputError(
            f"the model does not say how to prepare {path.name}; give its file that with "
            "ssmrt.export.attach_task, or pass an .npz"
        )
    if suffix not in _AUDIO_SUFFIXES:
        return read_arrays(path), []
    samples, rate = read_audio(path, None, limits.max_seconds)
    rank = max((len(spec.shape or ()) for spec in read_model_file(model).inputs[:1]), default=1)
    note = f"the model states no sample rate, so it got the file's own, {rate} Hz"
    return {UNNAMED: samples.reshape([1] * (rank - 1) + [-1])}, [note]
