"""Exporting a checkpoint's prediction head, as a graph of its own beside the model.

Its matrices are always stored in 8 bits. The model verifies every draft, so their rounding cannot
change a reply. It shrinks the head's copy of the embedding and of the LM head, which is most of the
file, and most of what drafting a token reads.
"""

from dataclasses import replace
from pathlib import Path

from ssmrt.export.checkpoint.check import pytorch_references, relative_error
from ssmrt.export.checkpoint.graph import packed_graph
from ssmrt.export.checkpoint.subgraphs import fp32_subgraphs, run_subgraphs
from ssmrt.export.errors import ExportError
from ssmrt.export.io.saving import save
from ssmrt.export.io.staging import data_path
from ssmrt.export.quantization import find_matrices, rewrite, round_matrix
from ssmrt.models import CheckpointError, LanguageModel
from ssmrt.models.loading import Checkpoint
from ssmrt.models.prediction_head import PredictionHead, read_prediction_head
from ssmrt.runtime.format.metadata import LanguageMetadata, write_metadata
from ssmrt.runtime.format.prediction_head import HEAD_FILE, write_head_metadata

_BITS = 8
# Relative L2 error of the logits. Rounding to 8 bits leaves about 1e-2, and a wrong graph about 1.
_TOLERANCE = 0.15


class HeadExport:
    """Does nothing for a checkpoint without a head. One that is of no use only earns a note."""

    def __init__(self, checkpoint: Checkpoint, model: LanguageModel) -> None:
        self.notes: tuple[str, ...] = ()
        try:
            self._head = read_prediction_head(checkpoint, model)
        except CheckpointError as error:
            self._leave_out(error)

    @property
    def names(self) -> tuple[str, ...]:
        """The files that it will write."""
        return () if self._head is None else (HEAD_FILE, data_path(Path(HEAD_FILE)).name)

    def add_to(self, folder: Path, model: LanguageMetadata) -> dict[str, str]:
        """Writes and checks the files. Returns the entries for the model's own metadata."""
        head, path = self._head, folder / HEAD_FILE
        if head is None:
            return {}
        self._head = None  # which holds the model's embedding
        try:
            size = _write(head, path, model)
        except ExportError as error:
            self._leave_out(error)
            for file in (path, data_path(path)):
                file.unlink(missing_ok=True)
            return {}
        self.notes = (f"{HEAD_FILE} ({size / 1e6:,.1f} MB) drafts tokens for speculative decoding",)
        return write_head_metadata(model.fingerprint)

    def _leave_out(self, error: Exception) -> None:
        self._head = None
        self.notes = (f"the prediction head is left out, which changes no reply: {error}",)


def _write(head: PredictionHead, path: Path, model: LanguageMetadata) -> int:
    references = pytorch_references(head)
    graph = packed_graph(head)
    matrices = find_matrices(graph)
    tiles = {m.name: round_matrix(m.read()[..., : m.rows, :], _BITS) for m in matrices}
    rewrite(graph, tiles, matrices)
    own = LanguageMetadata(
        family=model.family,
        dtype=model.dtype,
        token_count=model.token_count,
        fingerprint=model.fingerprint,
    )
    graph.metadata_props.update(write_metadata(replace(own, notes=("this is a prediction head",))))
    size = save(graph, path, external_data=True)
    runs = (
        (run_subgraphs(fp32_subgraphs(path), reference.sample, ["cpu"])["cpu"], reference.logits)
        for reference in references
    )
    if not any(relative_error(*run) <= _TOLERANCE for run in runs):
        raise ExportError("its exported logits differ from PyTorch's; please report this")
    return size
