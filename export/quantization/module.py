"""Quantising a module's graph once it has been proved, and measuring what that cost."""

import math
from pathlib import Path

import onnx_ir as ir

from ssmrt.export.errors import ExportError
from ssmrt.export.quantization import find_matrices, rewrite, round_matrix
from ssmrt.export.verification.cases import Case
from ssmrt.export.verification.comparison import largest_distance
from ssmrt.export.verification.running import devices_for, open_session, run_file, runnable


def quantize_matrices(model: ir.Model, bits: int) -> None:
    matrices = find_matrices(model)
    if not matrices:
        raise ExportError(
            "the model has no linear layer or embedding large enough to quantise; "
            "export it without that option"
        )
    tiles = {m.name: round_matrix(m.read()[..., : m.rows, :], bits) for m in matrices}
    rewrite(model, tiles, matrices)


def divergence(model: ir.Model, path: Path, example: Case) -> float:
    """The relative L2 distance from the unquantised model, at the worse of the file's speeds."""
    distances = []
    with runnable(model, path) as file:
        for device in devices_for(model):
            with open_session(model, file, device) as session:
                outputs = run_file(session, example.call)
            distances.append(largest_distance(outputs, example.expected))
    if math.isinf(max(distances)):
        raise ExportError("quantised, the model's outputs are not finite; export it unquantised")
    return max(distances)
