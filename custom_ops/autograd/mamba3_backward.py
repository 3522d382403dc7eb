"""The backward pass of the SISO Mamba-3 scan, through the SSD scan's kernels.

With B and C rotated into k and q, a token's log-decay a, its `own` weight, and the weight `carry`
with which later tokens see it, the scan is

    o = ssd_scan(x * carry / -a, dt=-a, A=-1, B=k, C=q) + ((own - carry) (k . q) + D) x

The kernel's step is both a weight and a decay, and the division undoes the first. That leaves a
rounding error of the order of 1 / a in the gradient of a. It is harmless because a's derivatives by
the op's inputs are of the order of a, which does not hold for `decay="none"`.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmrt.custom_ops.autograd.scan_backward import scan_gradients
from ssmrt.custom_ops.autograd.segments import Arguments, Shortcut
from ssmrt.custom_ops.core import native
from ssmrt.custom_ops.ops.mamba3_steps import steps
from ssmrt.custom_ops.ops.ssd_scan import ssd_scan

_LEAST_STEP = 1e-12  # decays nothing in fp32, and can be divided by twice
# Of x, k and q. Guesses: 546 tokens of one 130m sequence, and on a GPU enough to hide the launches.
_SEGMENT_ELEMENTS = {"cpu": 2**22, "cuda": 2**25}
_SSD_ATTRIBUTES: Arguments = {"dt_softplus": False, "dt_min": 0.0, "dt_max": math.inf}


def _takes(given: Arguments) -> bool:
    rank, _, d_state = given["B"].shape[-3:]
    return (
        native.has_kernels_for(given["x"])
        and rank == 1
        and all(given[name] is None for name in ("mimo_x", "mimo_z", "mimo_o"))
        and given["interleaved"]
        and d_state % 2 == 0
        and given["decay"] != "none"
    )


def _length(given: Arguments) -> int:
    """Each segment but the last costs one more forward pass, so they are as long as fits."""
    *tokens, heads, head_dim = given["x"].shape
    per_token = math.prod(tokens[:-1]) * heads * (head_dim + 2 * given["B"].shape[-1])
    fitting: int = _SEGMENT_ELEMENTS[given["x"].device.type] // max(per_token, 1)
    return min(max(fitting, 128), 2048)


def _gradients(given: Arguments, upstream: Sequence[Tensor]) -> dict[str, Tensor]:
    y_gradient, angle_gradient, state_gradient, k_state_gradient, x_state_gradient = upstream
    x = given["x"].float()
    names = [name for name in ("dt", "A", "trap", "angles", "dt_bias") if given[name] is not None]
    (turn, step, weight, excess, rest), pull_coefficients = torch.func.vjp(
        partial(_coefficients, given), {name: given[name] for name in names}
    )[:2]
    phase = _phase(given["angle_state"], turn)
    k, q = (_rotated(given[name], given[f"{name}_bias"], phase) for name in "BC")
    last_k, last_x = given["k_state"][:, 0, :, None, :], given["x_state"][..., None]
    core: Arguments = dict.fromkeys(ssd_scan.inputs) | {
        "x": x * weight[..., None],
        "dt": step,
        "A": x.new_full(x.shape[-2:-1], -1),
        "B": k,
        "C": q,
        "state": given["state"] + rest[..., None, None] * last_x * last_k,
    }
    overlap = torch.linalg.vecdot(k, q)
    skip = (excess * overlap + (0 if given["D"] is None else given["D"]))[..., None]
    o = ssd_scan(**core, **_SSD_ATTRIBUTES)[0].addcmul_(skip, x)

    o_gradient, found = _through_norm_and_gate(given, o, y_gradient.float())
    inner = scan_gradients(
        ssd_scan.op_type, core, ssd_scan.row_axes, _SSD_ATTRIBUTES, [o_gradient, state_gradient]
    )
    skip_gradient, weight_gradient = (torch.linalg.vecdot(g, x) for g in (o_gradient, inner["x"]))
    found["D"] = skip_gradient.sum((0, 1))
    found["x"] = inner["x"].mul_(weight[..., None]).addcmul_(skip, o_gradient)
    found["x"][:, -1] += x_state_gradient

    found["state"] = inner["state"]
    along_k = inner["state"] @ last_k.mT
    rest_gradient = (along_k * last_x).sum((-2, -1))
    found["x_state"] = rest[..., None] * along_k[..., 0]
    found["k_state"] = (rest[..., None, None] * (last_x.mT @ inner["state"])).transpose(1, 2)

    inner["B"][:, -1] += k_state_gradient[:, 0]
    theta_gradient = torch.zeros_like(turn)
    theta_gradient[:, -1] = angle_gradient
    overlap_gradient = (skip_gradient * excess)[..., None]
    for name, rotated, partner in (("B", k, q), ("C", q, k)):
        gradient = inner[name].addcmul_(overlap_gradient, partner)
        theta_gradient += (_pairs(gradient, phase) * _pairs(rotated, phase).conj()).imag
        _pairs(gradient, phase).mul_(phase.conj())
        found[f"{name}_bias"] = gradient.sum((0, 1))[:, None]
        found[name] = gradient.unflatten(2, (1, given[name].shape[-2], -1)).sum(-2)
    turn_gradient = theta_gradient.flip(1).cumsum(1).flip(1)
    found["angle_state"] = turn_gradient[:, 0]

    (of_coefficients,) = pull_coefficients(
        (turn_gradient, inner["dt"], weight_gradient, skip_gradient * overlap, rest_gradient)
    )
    return {**found, **of_coefficients}


def _coefficients(given: Arguments, varied: Arguments) -> tuple[Tensor, ...]:
    """The turns, -a, carry / -a, own - carry, and the weight of the token before the segment."""
    names = ("x", "dt", "A", "trap", "angles", "dt_bias", "decay", "A_floor")
    delta, log_decay, turn, own = steps(*(varied.get(name, given[name]) for name in names))
    rest = delta - own
    later = F.pad(rest[:, 1:], (0, 0, 0, 1))
    step = (-log_decay).clamp(min=_LEAST_STEP)
    return turn, step, (own + later) / step, -later, rest[:, 0]


def _phase(start: Tensor, turn: Tensor) -> Tensor:
    """e^(i theta). A segment's turns add up to too much for fp32 to keep the fraction."""
    revolutions = turn.double().cumsum_(1).add_(start[:, None]).div_(2 * math.pi)
    theta = revolutions.frac_().float().mul_(2 * math.pi)
    return torch.complex(theta.cos(), theta.sin())


def _pairs(u: Tensor, phase: Tensor) -> Tensor:
    """A view of the pairs that turn, as complex numbers."""
    return torch.view_as_complex(u.unflatten(-1, (-1, 2)))[..., : phase.shape[-1]]


def _rotated(m: Tensor, bias: Tensor, phase: Tensor) -> Tensor:
    """(batch, length, 1, groups, d_state) to (batch, length, heads, d_state)."""
    groups, d_state = m.shape[-2:]
    u = (m.transpose(2, 3) + bias.reshape(groups, -1, d_state)).flatten(2, 3).contiguous()
    _pairs(u, phase).mul_(phase)
    return u


def _through_norm_and_gate(
    given: Arguments, o: Tensor, gradient: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """From y's gradient to o's, and to those of z and of the norm's weight. Overwrites `o`."""
    found, z, weight = {}, given["z"], given["norm_weight"]
    if weight is not None:
        scale = torch.rsqrt(o.square().mean(-1, keepdim=True) + given["eps"])
        unit = o * scale
        o = unit * weight
    if z is not None:
        found["z"] = torch.ops.aten.silu_backward(o.mul_(gradient), z.float())
        gradient = F.silu(z.float()).mul_(gradient)
    if weight is not None:
        found["norm_weight"] = (gradient * unit).sum((0, 1))
        gradient = gradient * weight
        gradient = (gradient - unit * (gradient * unit).mean(-1, keepdim=True)) * scale
    return gradient, found


THROUGH_SSD = Shortcut(_takes, _gradients, _length)
