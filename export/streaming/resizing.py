"""Linear upsampling in one dimension as one node.

PyTorch would write it as gathers at computed positions, in which a stream could not see that each
output reads only its neighbours.
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ssmrt.export.tracing.corrections.recording import aten, op, stock
from ssmrt.export.tracing.translations import Translations


def resizing_translations() -> Translations:
    return {aten.upsample_linear1d.vec: _upsample_linear}


def _upsample_linear(
    x: ir.Value, output_size: Any, align_corners: bool, scale_factors: Sequence[float] | None
) -> Any:
    if scale_factors is None:
        return stock.nn.aten_upsample_linear1d(x, output_size, align_corners)
    scales = op.Constant(value_floats=[1.0, 1.0, *scale_factors])
    origin = "align_corners" if align_corners else "half_pixel"
    return op.Resize(x, None, scales, mode="linear", coordinate_transformation_mode=origin)
