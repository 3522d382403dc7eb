"""The scan methods of mambapy's blocks, which unroll or pad to a power of two when traced.

People copy that file into their projects, so a method is known by its name and parameters.
"""

import inspect
from collections.abc import Iterator

from torch import Tensor, nn

from ssmrt.custom_ops import selective_scan
from ssmrt.export.tracing.patches.patch import Patch

_METHODS = ("selective_scan", "selective_scan_seq")
_PARAMETERS = ["delta", "A", "B", "C", "D"]


def mambapy_patches(module: nn.Module) -> Iterator[Patch]:
    for block in module.modules():
        for name in _METHODS:
            method = getattr(block, name, None)
            if (
                inspect.ismethod(method)
                and [*inspect.signature(method).parameters][1:] == _PARAMETERS
            ):
                yield Patch(block, name, _scan)


def _scan(
    x: Tensor,  # (batch, length, channels)
    delta: Tensor,  # like x, after the softplus
    A: Tensor,  # (channels, d_state)
    B: Tensor,  # (batch, length, d_state)
    C: Tensor,  # like B
    D: Tensor,  # (channels)
) -> Tensor:
    B, C = (matrix.unsqueeze(2).to(x.dtype) for matrix in (B, C))
    return selective_scan(x, delta.to(x.dtype), A.float(), B, C, D.float(), dt_softplus=False)[0]
