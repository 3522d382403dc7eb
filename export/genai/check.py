"""The proof that genai computes from a folder what our own runtime does."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from ssmrt.export.checkpoint.check import relative_error
from ssmrt.export.checkpoint.sample import Sample
from ssmrt.export.checkpoint.subgraphs import Subgraph, run_subgraphs
from ssmrt.export.errors import ExportError
from ssmrt.export.genai.config import Vocabulary
from ssmrt.export.genai.process import GenaiError, ask
from ssmrt.models import StateSpec
from ssmrt.runtime.format.metadata import MODEL_FILE

# A prompt that crosses a page of the KV cache, decode steps until one is replayed, and a new turn.
_STEP_ENDS = (67, 68, 69, 70, 79, 80)
# Both sides run the same kernels on the same steps, in whatever type the model has.
_TOLERANCE = 1e-4


def prove_model(
    folder: Path, specs: tuple[StateSpec, ...], vocabulary: Vocabulary, context: int | None
) -> float:
    """Returns the relative error of genai's logits. Raises ExportError if it is too large."""
    tokens = np.random.default_rng(0).integers(vocabulary.token_count, size=_STEP_ENDS[-1])
    cut = (tokens[:context][first:end].tolist() for first, end in pairwise((0, *_STEP_ENDS)))
    steps: Sequence[list[int]] = list(filter(None, cut))
    try:
        actual = np.array(ask("logits", folder, steps=steps))
    except GenaiError as error:
        raise ExportError(
            f"onnxruntime-genai cannot run the exported model ({error}), so nothing was written; "
            "install the versions that ssmrt's [genai] extra names"
        ) from error
    sample = Sample.of_one_sequence(steps, specs)
    expected = run_subgraphs([Subgraph(folder / MODEL_FILE)], sample, ["cpu"], fp32=False)["cpu"]
    allowed = np.setdiff1d(np.arange(vocabulary.token_count), vocabulary.banned)
    deviation = relative_error(actual[:, allowed], expected[:, allowed])
    if not deviation <= _TOLERANCE or (np.delete(actual, allowed, axis=1) != -np.inf).any():
        raise ExportError(
            f"in onnxruntime-genai, the model's logits differ from ssmrt's own by {deviation:.1e}, "
            "so nothing was written; please report this with the checkpoint's config.json"
        )
    return deviation
