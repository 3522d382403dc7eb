"""From a row of a model's output to vectors, labels, entities or text."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ssmrt.runtime.errors import InputError
from ssmrt.runtime.format.task import Activation, Similarity, Task
from ssmrt.runtime.text.detokenizer import clean_up_spaces
from ssmrt.runtime.types.tensors import Array

Floats = NDArray[np.float32]

_OUTSIDE = "O"


@dataclass(frozen=True, eq=False)
class Classification:
    label: str
    score: float
    scores: Floats = field(repr=False)
    """For every label, in the model's order."""
    labels: tuple[str, ...] = field(repr=False)

    def top(self, count: int = 5) -> list[tuple[str, float]]:
        order = np.argsort(-self.scores, kind="stable")[:count]
        return [(self.labels[index], float(self.scores[index])) for index in order]


@dataclass(frozen=True)
class Entity:
    label: str
    """Without its B- or I-, or the E-, S-, L- or U- of other tagging schemes."""
    score: float
    """The mean over its tokens."""
    text: str
    start: int
    end: int


def activate(logits: Array, activation: Activation) -> Floats:
    if activation == "sigmoid":
        logits = np.exp(-np.logaddexp(0, -logits))
    elif activation == "softmax":
        logits = np.exp(logits - logits.max(-1, keepdims=True))
        logits /= logits.sum(-1, keepdims=True)
    return logits.astype(np.float32)


def classification(task: Task, logits: Array, *, raw: bool = False) -> Classification:
    """With `raw`, the scores are the logits."""
    scores, best = activate(logits, "none" if raw else task.activation), int(logits.argmax())
    return Classification(task.labels[best], float(scores[best]), scores, task.labels)


def entities(
    task: Task, logits: Array, text: str, spans: Sequence[tuple[int, int] | None]
) -> list[Entity]:
    """Neighbouring tokens of one label are joined, unless a B- label begins a new entity."""
    probabilities = activate(logits, "softmax")
    groups: list[tuple[str, list[tuple[float, tuple[int, int]]]]] = []
    for scores, span in zip(probabilities, spans, strict=True):
        if span is None:
            continue
        tag = task.labels[scores.argmax()]
        label = tag[2:] if tag.startswith(("B-", "I-")) else tag
        if tag.startswith("B-") or not groups or groups[-1][0] != label:
            groups.append((label, []))
        groups[-1][1].append((float(scores.max()), span))
    found = []
    for label, tokens in groups:
        start, end = tokens[0][1][0], tokens[-1][1][1]
        if label != _OUTSIDE:
            mean = sum(score for score, _ in tokens) / len(tokens)
            name = label[2:] if label.startswith(("E-", "S-", "L-", "U-")) else label
            found.append(Entity(name, mean, text[start:end], start, end))
    return found


def transcript(task: Task, logits: Array) -> str:
    """Greedy CTC decoding. The blank's label is empty."""
    tokens = (token for token, _ in itertools.groupby(logits.argmax(-1).tolist()))
    text = "".join(task.labels[token] for token in tokens).strip()
    return clean_up_spaces(text) if task.clean_up_spaces else text


def unit_length(vectors: Array) -> Floats:
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.maximum(norms, 1e-12), np.float32)


def shortened(vectors: Floats, dimensions: int | None) -> Floats:
    """The first `dimensions` of each vector, scaled back to the length that it had."""
    if dimensions is None or dimensions == vectors.shape[1]:
        return vectors
    if not 1 <= dimensions <= vectors.shape[1]:
        raise InputError(f"dimensions must be from 1 to {vectors.shape[1]}, not {dimensions}")
    norms: Floats = np.linalg.norm(vectors, axis=1, keepdims=True)
    return unit_length(vectors[:, :dimensions]) * norms


def similarities(vectors: Floats, similarity: Similarity) -> Floats:
    """Of the first vector to each of the others."""
    if similarity in ("euclidean", "manhattan"):
        order = 2 if similarity == "euclidean" else 1
        scores = -np.linalg.norm(vectors[1:] - vectors[0], order, axis=1)
    else:
        vectors = unit_length(vectors) if similarity == "cosine" else vectors
        scores = vectors[1:] @ vectors[0]
    return np.asarray(scores, np.float32)
