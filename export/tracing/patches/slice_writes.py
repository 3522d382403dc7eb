"""`y[:, 1:3] = x` as a Concat of what lies before, `x`, and what lies after.

torch.onnx writes scatters, which onnxruntime runs an element or a row at a time. Code that fills
an empty tensor piece by piece, as VMamba's cross scan does, then reduces to one Concat.
"""

from typing import Any

import onnx_ir as ir
import torch

from ssmrt.export.tracing.corrections.recording import op, stock
from ssmrt.export.tracing.translations import Translations


def slice_write_translations() -> Translations:
    return {
        torch.ops.aten.select_scatter.default: _select_scatter,
        torch.ops.aten.slice_scatter.default: _slice_scatter,
    }


def _select_scatter(whole: ir.Value, part: ir.Value, dim: int, index: Any) -> Any:
    size = _fixed_size(whole, dim)
    if size is None or not isinstance(index, int):
        return stock.core.aten_select_scatter(whole, part, dim, index)
    start = index % size
    return _spliced(whole, op.Unsqueeze(part, [dim]), dim, start, start + 1)


def _slice_scatter(
    whole: ir.Value, part: ir.Value, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Any:
    size = _fixed_size(whole, dim)
    if size is not None and not any(isinstance(n, ir.Value) for n in (start, end, step)):
        written = range(size)[start:end:step]
        if written and step == 1:
            return _spliced(whole, part, dim, written.start, written.stop)
    return stock.core.aten_slice_scatter(whole, part, dim, start, end, step)


def _fixed_size(value: ir.Value, axis: int) -> int | None:
    size = None if value.shape is None else value.shape[axis]
    return size if isinstance(size, int) else None


def _spliced(whole: ir.Value, part: ir.Value, axis: int, start: int, end: int) -> Any:
    assert whole.shape is not None
    size = _fixed_size(whole, axis)
    before = [op.Slice(whole, [0], [start], [axis])] if start else []
    after = [op.Slice(whole, [end], [size], [axis])] if end != size else []
    return op.Concat(*before, part, *after, axis=axis % len(whole.shape))
