"""Quantising a language model on text that it writes itself, and measuring what that costs.

The model's own samples stand in for its training data, so nothing has to be downloaded or bundled,
and any vocabulary works.
"""

import hashlib
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ssmrt.export.checkpoint.check import relative_error
from ssmrt.export.checkpoint.narrowing import narrow_weights
from ssmrt.export.checkpoint.sample import LONGEST_TEXT, Sample
from ssmrt.export.checkpoint.subgraphs import SampleRun, fp32_subgraphs, run_subgraphs
from ssmrt.export.errors import ExportError
from ssmrt.export.io.saving import save
from ssmrt.export.passes.widening import widen
from ssmrt.export.quantization import Matrix, find_matrices, rewrite, round_matrix
from ssmrt.models import StateSpec
from ssmrt.models.checkpoint.weights import Storage
from ssmrt.runtime import Generator, Limits, Result, Sampling
from ssmrt.runtime.format.metadata import (
    MODEL_FILE,
    GenerationRules,
    LanguageMetadata,
    write_metadata,
)

_CALIBRATION_TEXTS = 32
_HELD_OUT_TEXTS, _HELD_OUT_LENGTH = 8, 64
_OPENINGS_PER_TEXT, _OPENING_LENGTH = 4, 8
# Our kernels and the portable bodies both round activations to 8 bits, but not quite alike. That
# leaves a few percent between the two after many layers, and misread weights leave far more. A
# model that amplifies rounding is allowed the factor times the whole effect of quantising.
_KERNEL_TOLERANCE, _KERNEL_FACTOR = 0.15, 2
# In nats. This much raises perplexity by about two thirds. int4 costs SmolLM2-135M, which is small
# enough to suffer from it, about a third of this.
_MAX_DIVERGENCE = 0.5


@dataclass(frozen=True)
class Quantized:
    graph: ir.Model
    bits: int
    size: int
    divergence: float
    """The mean KL divergence of its next-token distribution from the unquantised one, in nats."""
    agreement: float
    """How often the two have the same likeliest token."""

    def require_within(self, limit: float) -> None:
        if not self.divergence <= limit:
            milder = "int8 or " if self.bits < 8 else ""
            raise ExportError(
                f"in int{self.bits} the model diverges from the unquantised one by "
                f"{self.divergence:.2g} nats (KL) where {limit:.2g} is allowed, so nothing was "
                f"written; export it in {milder}a 16-bit type, or accept that with --tolerance"
            )

    def summary(self, unquantized_size: int) -> str:
        return (
            f"int{self.bits} makes it {self.size / unquantized_size:.0%} of the size. On text of "
            f"its own it diverges from the unquantised model by {self.divergence:.2g} nats (KL), "
            f"with the same likeliest token {self.agreement:.1%} of the time. The error above is "
            "that before quantising"
        )


def divergence_limit(tolerance: float | None, *, is_quantized: bool) -> float:
    """The user's `tolerance` once it is checked, or the default."""
    if tolerance is None:
        return _MAX_DIVERGENCE
    if not is_quantized:
        raise ExportError(
            "a checkpoint's tolerance limits what quantising may cost; add --quantize or omit it"
        )
    if not isinstance(tolerance, int | float) or not tolerance >= 0:
        raise ExportError(f"the tolerance must be a number of at least 0, not {tolerance!r}")
    return tolerance


def write_quantized(
    original: Path,
    target: Path,
    bits: int,
    metadata: LanguageMetadata,
    specs: tuple[StateSpec, ...],
    storage: Storage,
    progress: Callable[[float], None],
) -> Quantized:
    """Write the model at `original` to `target` with quantised weights, and compare the two."""
    graph = ir.load(original)
    matrices = find_matrices(graph)
    if not matrices:
        raise ExportError("the model has no matrix of at least 32 x 32; export it unquantised")
    quantized = {matrix.name: _round(matrix, 8) for matrix in matrices}
    lengths = [_HELD_OUT_LENGTH] * _HELD_OUT_TEXTS
    lengths += [LONGEST_TEXT] * _CALIBRATION_TEXTS if bits < 8 else []
    texts = _write_texts(original, quantized, metadata, lengths)
    progress(0.25)
    if bits < 8:
        quantized.clear()
        sample = Sample.of_texts(texts[_HELD_OUT_TEXTS:], specs)
        for matrix, moments in _with_moments(original, matrices, sample):
            quantized[matrix.name] = _round(matrix, bits, moments)
            progress(0.25 + 0.6 * len(quantized) / len(matrices))

    rewrite(graph, quantized, matrices)
    narrow_weights(graph, storage)
    graph.metadata_props.update(write_metadata(_describe(metadata, quantized, bits)))
    size = save(graph, target, external_data=True)
    held_out = Sample.of_texts(texts[:_HELD_OUT_TEXTS], specs)
    return Quantized(graph, bits, size, *_compare(original, target, held_out, metadata.token_count))


def _round(matrix: Matrix, bits: int, moments: Tensor | None = None) -> Tensor:
    if moments is not None and any(node.op_type == "Gather" for node in matrix.users):
        # A tied head's rows are also the embeddings, where an error in any direction counts, so the
        # two uses get equal weight. Rounding for the head alone can be worse than rounding blindly.
        moments.diagonal().add_(moments.diagonal().mean())
    return round_matrix(matrix.read()[..., : matrix.rows, :], bits, moments)


def _write_texts(
    original: Path,
    quantized: Mapping[str, Tensor],
    metadata: LanguageMetadata,
    lengths: Sequence[int],
) -> list[list[int]]:
    """Samples from the 8-bit model, which is nearly the original and much quicker."""
    draft = ir.load(original)
    rewrite(draft, quantized, find_matrices(draft))
    widen(draft)
    unruled = replace(metadata, dtype="fp32", tokenizer=None, rules=GenerationRules())
    draft.metadata_props.update(write_metadata(unruled))
    random = np.random.default_rng(0)
    limits = Limits(max_sequences=min(len(lengths), 16), cache_bytes=0, draft_tokens=0)
    with tempfile.TemporaryDirectory(dir=original.parent) as folder:
        save(draft, Path(folder, MODEL_FILE), external_data=True)
        with Generator(folder, device="cpu", limits=limits) as generator:
            # After a token that it was never trained on, a model may never produce real text. So
            # it first continues random tokens briefly, and the texts start from the last tokens of
            # the continuations to which it gave the highest probability.
            count = _OPENINGS_PER_TEXT * len(lengths)
            anywhere = random.integers(metadata.token_count, size=count).tolist()
            openings = _continue(generator, anywhere, [_OPENING_LENGTH] * count)
            openings.sort(key=lambda reply: -sum(token.logprob for token in reply.logprobs or ()))
            starts = [reply.token_ids[-1] for reply in openings[: len(lengths)]]
            replies = _continue(generator, starts, lengths)
    return [[start, *reply.token_ids] for start, reply in zip(starts, replies, strict=True)]


def _continue(generator: Generator, starts: list[int], lengths: Sequence[int]) -> list[Result]:
    plain = Sampling(
        temperature=1,
        top_k=0,
        top_p=1,
        min_p=0,
        repetition_penalty=1,
        ignore_end_tokens=True,
        logprobs=0,
    )
    limit = generator.metadata.context_limit or LONGEST_TEXT
    samplings = [
        replace(plain, max_tokens=min(n, limit) - 1, seed=i) for i, n in enumerate(lengths)
    ]
    return generator.generate([[start] for start in starts], samplings)


def _with_moments(
    original: Path, matrices: Sequence[Matrix], sample: Sample
) -> Iterator[tuple[Matrix, Tensor | None]]:
    """Each matrix with the sum of x x^T over its inputs, as soon as all of them have been seen."""
    exposed = {name for matrix in matrices for name in matrix.inputs}
    sample_run = SampleRun(sample, "cpu")
    sums: dict[str, Tensor] = {}
    waiting = list(matrices)
    for subgraph in fp32_subgraphs(original, exposed):
        for results in sample_run.through(subgraph):
            for name in exposed & results.keys():
                x = torch.from_numpy(results[name])
                if name not in sums:
                    sums[name] = torch.zeros(x.shape[1], x.shape[1])
                sums[name].addmm_(x.T, x)
        ready = [matrix for matrix in waiting if sums.keys() >= set(matrix.inputs)]
        waiting = [matrix for matrix in waiting if matrix not in ready]
        for matrix in ready:
            parts = [sums[name] for name in matrix.inputs]
            yield matrix, torch.stack(parts).sum(0) if parts else None
        sums = {name: sums[name] for matrix in waiting for name in matrix.inputs if name in sums}


def _describe(
    metadata: LanguageMetadata, quantized: Mapping[str, Tensor], bits: int
) -> LanguageMetadata:
    digest = hashlib.sha256(metadata.fingerprint.encode())
    for name in sorted(quantized):
        digest.update(quantized[name].numpy().data)
    notes = (*metadata.notes, f"the weights are int{bits}")
    return replace(metadata, fingerprint=digest.hexdigest(), notes=notes)


def _compare(original: Path, target: Path, sample: Sample, token_count: int) -> tuple[float, float]:
    logits = run_subgraphs(fp32_subgraphs(target), sample, ("cpu", "portable"))
    expected = run_subgraphs(fp32_subgraphs(original), sample, ("cpu",))
    from_weights = relative_error(logits["portable"], expected["cpu"])
    gap = relative_error(logits["cpu"], logits["portable"])
    if not gap <= max(_KERNEL_TOLERANCE, _KERNEL_FACTOR * from_weights):
        raise ExportError(
            f"the quantised model's logits on cpu and on portable differ by {gap:.1e}, so nothing "
            "was written; export it unquantised, and please report this"
        )
    before, after = (
        torch.from_numpy(run["cpu"])[:, :token_count].log_softmax(-1) for run in (expected, logits)
    )
    divergence = (before.exp() * (before - after)).sum(-1).mean().clamp(min=0)
    return float(divergence), float((before.argmax(-1) == after.argmax(-1)).float().mean())
