"""Functions that are traced as others, because torch.onnx has no right translation of them."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmrt.export.tracing.patches.interception import Interceptors


def _clamp(function: Callable[..., Tensor], input: Tensor, min: Any = None, max: Any = None) -> Any:
    """torch.onnx fails on bounds of two types, as in `x.clamp(0, 0.5)`."""
    if min is None or max is None or type(min) is type(max):
        return None
    if {type(min), type(max)} == {int, float}:
        return function(input, float(min), float(max))
    return function(function(input, min), max=max)


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """Tracing the function fixes every size."""
    if dim is None:
        input, indices, dim = input.flatten(), indices.flatten(), 0
    shapes = [[*x.shape] for x in (input, indices)]
    for shape in shapes:
        shape[dim] = 1
    shape = [*torch.broadcast_shapes(*shapes)]
    shape[dim] = -1
    return input.expand(shape).gather(dim, indices.expand(shape))


def _tensor_split(input: Tensor, sections: Any, dim: int = 0) -> Any:
    """Tracing the function fixes the remainder of the size."""
    if type(sections) is not int:
        return None
    least, extra = input.shape[dim] // sections, input.shape[dim] % sections
    cuts = [n * least + torch.sym_min(n, extra) for n in range(sections + 1)]
    return tuple(input.narrow(dim, start, end - start) for start, end in pairwise(cuts))


def _is_free(size: object) -> bool:
    return isinstance(size, torch.SymInt)


def _arange(start: Any, end: Any = None, step: Any = 1, **options: Any) -> Any:
    """A trace fails on `arange(0.5, length)`."""
    if type(start) is not float or not _is_free(end) or step != 1:
        return None
    options["dtype"] = options.get("dtype") or torch.get_default_dtype()
    first = math.floor(start)
    return (torch.arange(first, end, **options) + (start - first)).to(options["dtype"])


def _linspace(start: Any, end: Any, steps: int, **options: Any) -> Any:
    """Tracing fixes the length in `linspace(0.5, length - 0.5, length)`."""
    if not isinstance(start, torch.SymFloat) and not isinstance(end, torch.SymFloat):
        return None
    places = torch.arange(steps, dtype=torch.float64, device=options.get("device"))
    values = places / torch.sym_max(steps - 1, 1) * (end - start) + start
    return values.to(options.get("dtype") or torch.get_default_dtype())


def _fill_diagonal(x: Tensor, fill_value: float) -> Tensor | None:
    if x.dim() != 2:
        return None
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    return x.masked_fill_(rows[:, None] == columns, fill_value)


def _median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of the middle values, or NaN if there is one."""
    x, axis = (input.flatten(), 0) if dim is None else (input, dim)
    middle = x.argsort(dim=axis, stable=True).narrow(axis, (x.shape[axis] - 1) // 2, 1)
    is_nan = (x != x).int()
    has_nan = is_nan.amax(axis, keepdim=True) > 0
    index = torch.where(has_nan, is_nan.argmax(axis, keepdim=True), middle)
    values, index = (y if keepdim else y.squeeze(axis) for y in (x.gather(axis, index), index))
    return values if dim is None else torch.return_types.median((values, index))


def _cdist(
    x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist"
) -> Any:
    """PyTorch too multiplies out a Euclidean distance, unless there are few points."""
    counts = (x1.shape[-2], x2.shape[-2])
    has_many = any(isinstance(count, int) and count > 25 for count in counts)
    if p != 2 or compute_mode.startswith("donot") or not has_many:
        return torch.linalg.vector_norm(x1[..., None, :] - x2[..., None, :, :], p, -1)
    squares = x1.square().sum(-1)[..., None] + x2.square().sum(-1)[..., None, :]
    return (squares - 2 * (x1 @ x2.mT)).relu().sqrt()


def _cross_entropy(
    input: Tensor, target: Tensor, label_smoothing: float = 0.0, **options: Any
) -> Any:
    """torch.onnx ignores `label_smoothing`."""
    if not label_smoothing:
        return None
    if target.is_floating_point() or options.get("weight") is not None:
        raise NotImplementedError("ONNX has no label smoothing with weights or soft targets")
    axis = min(input.dim() - 1, 1)
    scores = input.log_softmax(axis)
    scores = torch.lerp(scores, scores.mean(axis, keepdim=True), label_smoothing)
    return F.nll_loss(scores, target, **options)


_CLAMPS = [
    getattr(owner, n) for owner in (torch, Tensor) for n in ("clamp", "clamp_", "clip", "clip_")
]
RESPELLINGS: Interceptors = {
    **{function: partial(_clamp, function) for function in _CLAMPS},
    **dict.fromkeys((torch.take_along_dim, Tensor.take_along_dim), _take_along_dim),
    **dict.fromkeys((torch.median, Tensor.median), _median),
    **dict.fromkeys((torch.tensor_split, Tensor.tensor_split), _tensor_split),
    Tensor.fill_diagonal_: _fill_diagonal,
    torch.arange: _arange,
    torch.linspace: _linspace,
    torch.cdist: _cdist,
    F.cross_entropy: _cross_entropy,
}
