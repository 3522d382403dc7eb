"""The Mamba-2 functions of mamba_ssm. `chunk_size` is accepted and has no effect on the result."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmrt.custom_ops import ssd_scan
from ssmrt.export.mamba_stand_ins.arguments import cast, common_type, wide
from ssmrt.export.mamba_stand_ins.conv import convolve
from ssmrt.export.mamba_stand_ins.gated_norms import rmsnorm_fn
from ssmrt.export.mamba_stand_ins.runs import Runs, runs_of


def scan_runs(
    x: Tensor,  # (batch, length, heads, head_dim)
    dt: Tensor,  # (batch, length, heads)
    A: Tensor,
    B: Tensor,  # (batch, length, groups, d_state)
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    state: Tensor | None,
    runs: Runs,
    dt_limit: tuple[float, float],
    dt_softplus: bool = True,
) -> tuple[Tensor, Tensor]:
    """The output, and the final state of each sequence."""
    dtype = common_type(x, dt, B, C, z)
    y, states = ssd_scan(
        runs.pack(cast(x, dtype)),
        runs.pack(cast(dt, dtype)),
        cast(A, wide(dtype)),
        runs.pack(cast(B, dtype)),
        runs.pack(cast(C, dtype)),
        cast(D, wide(dtype)),
        runs.pack(cast(z, dtype)),
        cast(dt_bias, wide(dtype)),
        runs.starting(cast(state, wide(dtype))),
        runs.offsets,
        dt_softplus=bool(dt_softplus),
        dt_min=float(dt_limit[0]),
        dt_max=float(dt_limit[1]),
    )
    return cast(runs.unpack(y, x), x.dtype), states


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, ...]:
    if return_varlen_states and (cu_seqlens is None or x.shape[0] != 1):
        raise ValueError("return_varlen_states needs cu_seqlens and a batch of 1")
    if return_varlen_states and cu_seqlens is not None:
        tokens = torch.arange(x.shape[1], device=x.device)[None, :, None]
        runs = Runs(cu_seqlens.int(), (tokens >= cu_seqlens[1:]).sum(-1))
    else:
        runs = runs_of(seq_idx)
    y, states = scan_runs(
        x, dt, A, B, C, D, z, dt_bias, initial_states, runs, dt_limit, dt_softplus
    )
    results = [y]
    if return_final_states:
        results.append(cast(runs.final(states), state_dtype or states.dtype))
    if return_varlen_states:
        results.append(cast(states, state_dtype or states.dtype))
    return tuple(results) if len(results) > 1 else y


def chunk_scan_fwd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    state_dtype: torch.dtype | None = None,
) -> tuple[Tensor | None, ...]:
    """Hydra calls this private kernel. The four results for the backward pass are None."""
    tensors = D, z, dt_bias, initial_states, seq_idx, cu_seqlens
    options = dt_softplus, dt_limit, True, cu_seqlens is not None, state_dtype
    y, *states = mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, *tensors, *options)
    return y, None, None, None, None, *states


def split_projection(zxbcdt: Tensor, d_ssm: int, d_xBC: int, heads: int) -> list[Tensor]:
    """[z, xBC, dt], after the MLP's gate and input if the projection is wide enough for them."""
    d_mlp = (zxbcdt.shape[-1] - d_ssm - d_xBC - heads) // 2
    return list(zxbcdt.split([d_mlp] * (2 if d_mlp else 0) + [d_ssm, d_xBC, heads], -1))


def split_xBC(xBC: Tensor, heads: int, head_dim: int, groups: int) -> tuple[Tensor, Tensor, Tensor]:
    d_BC = (xBC.shape[-1] - heads * head_dim) // 2
    x, B, C = xBC.split([heads * head_dim, d_BC, d_BC], -1)
    return (
        x.unflatten(-1, (heads, -1)),
        B.unflatten(-1, (groups, -1)),
        C.unflatten(-1, (groups, -1)),
    )


def after_mlp(mlp: list[Tensor], y: Tensor) -> Tensor:
    return torch.cat([F.silu(mlp[0]) * mlp[1], y], -1) if mlp else y


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    headdim = D.shape[1] if D.dim() == 2 else headdim
    if headdim is None:
        raise ValueError("headdim is needed when D has one value for each head")
    heads, runs = len(A), runs_of(seq_idx)
    *mlp, z, xBC, dt = split_projection(zxbcdt, heads * headdim, len(conv1d_weight), heads)
    xBC, _ = convolve(xBC, conv1d_weight, conv1d_bias, activation, runs=runs)
    x, B, C = split_xBC(xBC, heads, headdim, ngroups)
    gate = z.unflatten(-1, (heads, headdim)) if rmsnorm_weight is None else None
    y, states = scan_runs(x, dt, A, B, C, D, gate, dt_bias, initial_states, runs, dt_limit)
    y = y.flatten(-2)
    if rmsnorm_weight is not None:
        group_size = heads * headdim // ngroups
        y = rmsnorm_fn(y, rmsnorm_weight, None, z, rmsnorm_eps, group_size, norm_before_gate)
    y = after_mlp(mlp, y)
    if outproj_weight is not None:
        y = F.linear(y, outproj_weight, outproj_bias)
    return (y, cast(runs.final(states), state_dtype or states.dtype)) if return_final_states else y
