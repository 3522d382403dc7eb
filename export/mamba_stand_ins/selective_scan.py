"""The Mamba-1 functions of mamba_ssm and of Vim's fork."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmrt.custom_ops import selective_scan
from ssmrt.export.mamba_stand_ins.arguments import cast, common_type, wide
from ssmrt.export.mamba_stand_ins.conv import convolve
from ssmrt.export.mamba_stand_ins.norms import normalise


@dataclass(frozen=True)
class Scan:
    """The inputs of a scan, channels last as for `custom_ops.selective_scan`, in any types."""

    x: Tensor
    dt: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None
    z: Tensor | None
    dt_bias: Tensor | None
    dt_softplus: bool

    def run(self, state: Tensor | None = None, reverse: bool = False) -> tuple[Tensor, Tensor]:
        """The output in the type of `x`, and the final state."""
        if self.A.is_complex():
            raise NotImplementedError("a complex A is not supported; the scan takes a real one")
        dtype = common_type(self.x, self.dt, self.B, self.C, self.z)
        B, C = self.B, self.C
        if B.shape[-2] != C.shape[-2]:
            B, C = (m.repeat_interleave(len(self.A) // m.shape[-2], -2) for m in (B, C))
        y, state = selective_scan(
            cast(self.x, dtype),
            cast(self.dt, dtype),
            cast(self.A, wide(dtype)),
            cast(B, dtype),
            cast(C, dtype),
            cast(self.D, wide(dtype)),
            cast(self.z, dtype),
            cast(self.dt_bias, wide(dtype)),
            cast(state, wide(dtype)),
            dt_softplus=bool(self.dt_softplus),
            reverse=reverse,
        )
        return cast(y, self.x.dtype), state


def _per_token(m: Tensor, x: Tensor) -> Tensor:
    """B or C in any of upstream's three forms, as (batch, length, groups, d_state)."""
    if m.dim() == 2:  # constant, with a row for each channel
        return m.expand(*x.shape[:2], -1, -1)
    return m.mT[:, :, None] if m.dim() == 3 else m.permute(0, 3, 1, 2)


def channels_first_scan(
    u: Tensor,  # (batch, channels, length)
    delta: Tensor,  # like u
    A: Tensor,  # (channels, d_state)
    B: Tensor,  # (batch, d_state, length), (batch, groups, d_state, length) or (channels, d_state)
    C: Tensor,  # as B
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
) -> tuple[Tensor, Tensor]:
    x, z = u.mT, None if z is None else z.mT
    B, C = _per_token(B, x), _per_token(C, x)
    y, state = Scan(x, delta.mT, A, B, C, D, z, delta_bias, delta_softplus).run()
    return y.mT.contiguous(), state


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool | None = False,
) -> Tensor | tuple[Tensor, Tensor]:
    y, state = channels_first_scan(u, delta, A, B, C, D, z, delta_bias, delta_softplus)
    return (y, state) if return_last_state else y


def selective_state_update(
    state: Tensor,  # (batch, channels, d_state) or (batch, heads, head_dim, d_state); changed
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,  # (batch, d_state) or (batch, groups, d_state)
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    held = state.clone() if state_batch_indices is None else state[state_batch_indices]
    B, C = (m[:, None] if m.dim() == 3 else m[:, None, None] for m in (B, C))
    y, new = Scan(
        x.flatten(1)[:, None],
        dt.flatten(1)[:, None],
        A.flatten(0, -2),
        B,
        C,
        None if D is None else D.flatten(),
        None if z is None else z.flatten(1)[:, None],
        None if dt_bias is None else dt_bias.flatten(),
        dt_softplus,
    ).run(held.flatten(1, -2))
    if state_batch_indices is None:
        state.copy_(new.view_as(held))
    else:
        state[state_batch_indices] = cast(new.view_as(held), state.dtype)
    return y.view_as(x)


def _project(
    xz: Tensor,  # (batch, 2 * channels, length)
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    A: Tensor,
    B: Tensor | None,
    C: Tensor | None,
    D: Tensor | None,
    delta_bias: Tensor | None,
    B_proj_bias: Tensor | None,
    C_proj_bias: Tensor | None,
    delta_softplus: bool,
) -> Scan:
    """What the inner functions do before the scan: the convolution, then dt, B and C."""
    x, z = xz.mT.chunk(2, -1)
    x, _ = convolve(x, conv1d_weight, conv1d_bias, "silu")
    rank, d_state = delta_proj_weight.shape[1], A.shape[-1]
    selection = F.linear(x, x_proj_weight)

    def selected(given: Tensor | None, columns: slice, bias: Tensor | None) -> Tensor:
        if given is not None:
            return _per_token(given, x)
        m = selection[..., columns]
        return (m if bias is None else m + cast(bias, m.dtype))[:, :, None]

    B = selected(B, slice(rank, rank + d_state), B_proj_bias)
    C = selected(C, slice(-d_state, None), C_proj_bias)
    dt = F.linear(selection[..., :rank], delta_proj_weight)
    return Scan(x, dt, A, B, C, D, z, delta_bias, delta_softplus)


def mamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
    checkpoint_lvl: int = 1,
    b_rms_weight: Tensor | None = None,
    c_rms_weight: Tensor | None = None,
    dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6,
) -> Tensor:
    """Returns (batch, length, d_model)."""
    weights = conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight
    scan = _project(xz, *weights, A, B, C, D, delta_bias, B_proj_bias, C_proj_bias, delta_softplus)
    B, C, dt = (
        m if weight is None else normalise(m, weight, None, b_c_dt_rms_eps, is_rms_norm=True)
        for m, weight in ((scan.B, b_rms_weight), (scan.C, c_rms_weight), (scan.dt, dt_rms_weight))
    )
    y, _ = replace(scan, B=B, C=C, dt=dt).run()
    return F.linear(y, out_proj_weight, out_proj_bias)


def mamba_inner_fn_no_out_proj(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
) -> Tensor:
    """Returns (batch, channels, length)."""
    weights = conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight
    scan = _project(xz, *weights, A, B, C, D, delta_bias, B_proj_bias, C_proj_bias, delta_softplus)
    return scan.run()[0].mT.contiguous()


def bimamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    A_b: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
) -> Tensor:
    """Two scans of one forward convolution, the second reversed and with `A_b`."""
    weights = conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight
    scan = _project(xz, *weights, A, B, C, D, delta_bias, B_proj_bias, C_proj_bias, delta_softplus)
    y = torch.add(scan.run()[0], replace(scan, A=A_b).run(reverse=True)[0])
    return F.linear(y, out_proj_weight, out_proj_bias)
