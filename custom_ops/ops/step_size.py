"""The step that each scan takes at a token."""

import torch.nn.functional as F
from torch import Tensor

from ssmrt.custom_ops.core.op import widen


def step_size(x: Tensor, dt: Tensor, dt_bias: Tensor | None, softplus: bool) -> Tensor:
    """`dt` with its bias and softplus, in the type that references compute in for `x`."""
    delta = widen(dt, x) if dt_bias is None else widen(dt, x) + dt_bias
    return F.softplus(delta) if softplus else delta
