"""Functions that are traced as others, because no translation of theirs can be right."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmrt.export.tracing.patches.interception import Interceptors

Size = int | Sequence[int]


def _angle(input: Tensor) -> Tensor | None:
    """torch.onnx takes no translation for complex inputs, and its own is wrong on the real axis."""
    return torch.atan2(input.imag, input.real) if input.is_complex() else None


def _max_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """Tracing the 1-D function fixes the length."""

    def pair(neutral: int, size: Size) -> tuple[int, int]:
        return neutral, size if isinstance(size, int) else size[0]

    sizes = (
        pair(1, kernel_size),
        pair(1, stride or kernel_size),
        pair(0, padding),
        pair(1, dilation),
    )
    pooled: Tensor = F.max_pool2d(input.unsqueeze(-2), *sizes, ceil_mode)
    return pooled.squeeze(-2)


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


RESPELLINGS: Interceptors = {
    **dict.fromkeys((torch.angle, Tensor.angle, torch.ops.aten.angle.default), _angle),
    **dict.fromkeys((F.max_pool1d, torch.max_pool1d), _max_pool1d),
    **dict.fromkeys((torch.take_along_dim, Tensor.take_along_dim), _take_along_dim),
}
