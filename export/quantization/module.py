"""Quantising a module's graph once it has been proved, and measuring what that cost."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ssmrt.export.errors import ExportError
from ssmrt.export.quantization import find_matrices, rewrite, round_matrix
from ssmrt.export.quantization.filters import find_filters, store_in_8_bits
from ssmrt.export.verification.cases import Case
from ssmrt.export.verification.comparison import distance, largest_distance
from ssmrt.export.verification.running import DEVICES, open_session, run_file, runnable
from ssmrt.runtime.types.tensors import Array

# Rounding one matrix moves its product by about 0.006 in 8 bits, and 0.08 in 4.
_FAR_OFF = {8: 0.1, 4: 0.3}


def quantize_weights(model: ir.Model, bits: int) -> None:
    matrices, filters = find_matrices(model), find_filters(model)
    if not matrices and not filters:
        raise ExportError(
            "the model has no linear layer, embedding or convolution large enough to quantise; "
            "export it without that option"
        )
    for each in filters:
        store_in_8_bits(model.graph, each)
    tiles = {m.name: round_matrix(m.read()[..., : m.rows, :], bits) for m in matrices}
    rewrite(model, tiles, matrices)


def divergence(
    model: ir.Model, path: Path, cases: Sequence[Case], bits: int, tolerance: float | None
) -> float:
    """The relative L2 distance from PyTorch on the first case, at the worse of the file's speeds.

    Raises if the file is far off there, or on the cases as a whole. Labels and other integers count
    only in the whole, so that one changed label among a few is not taken for half.
    """
    first, worst = 0.0, 0.0
    example, expected = cases[0].expected, _pooled([case.expected for case in cases])
    reals = [index for index, output in enumerate(example) if output.dtype.kind == "f"]
    with runnable(model, path) as file:
        for device in DEVICES:
            with open_session(model, file, device) as session:
                outputs = [run_file(session, case.call) for case in cases]
            first = max(first, largest_distance(outputs[0], example))
            on_example = (distance(outputs[0][index], example[index]) for index in reals)
            worst = max(worst, largest_distance(_pooled(outputs), expected), *on_example)
    if math.isinf(worst):
        raise ExportError("quantised, the model's outputs are not finite; export it unquantised")
    if worst > (limit := max(_FAR_OFF[bits], tolerance or 0)):
        raise ExportError(
            f"quantised to int{bits}, the model's outputs move by {worst:.2g} (relative L2), past "
            f"the limit of {limit:g}; export it with more bits, or give a tolerance to accept that"
        )
    return first


def _pooled(runs: Sequence[Sequence[Array]]) -> list[Array]:
    return [np.concatenate(outputs, axis=None) for outputs in zip(*runs, strict=True)]
