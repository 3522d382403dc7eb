"""From Mamba-3's projections to the coefficients of its recurrence."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmrt.custom_ops.core.op import widen
from ssmrt.custom_ops.ops.step_size import step_size

_DECAY_RATES: dict[str, Callable[[Tensor], Tensor]] = {
    "heavy_tail": lambda a: a.clamp(min=0) + 1 / (1 - a.clamp(max=0)),
    "softplus": F.softplus,
}


def steps(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    trap: Tensor,
    angles: Tensor,
    dt_bias: Tensor | None,
    decay: str,
    A_floor: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each token and head: the step, the log-decay, the turn of each pair, its own weight."""
    delta = step_size(x, dt, dt_bias, softplus=decay != "none")
    log_decay = widen(A, x)
    if decay != "none":
        log_decay = -_DECAY_RATES[decay](log_decay).clamp(min=A_floor) * delta
    turn = math.pi * torch.tanh(widen(angles, x)) * delta[..., None]
    own = torch.sigmoid(widen(trap, x)) * delta  # the trapezoid rule's weight of this token
    return delta, log_decay, turn, own
