"""The delta rule, with a gate and without, as flash-linear-attention (`fla`) offers it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ssmrt.custom_ops import gated_delta_rule
from ssmrt.export.mamba_stand_ins.arguments import cast, decay_rates, wide
from ssmrt.export.mamba_stand_ins.runs import runs_of

# These steer how fla's kernels work, and not what they compute.
_HINTS = frozenset(
    (
        "chunk_indices",
        "chunk_size",
        "cu_seqlens_cpu",
        "disable_recompute",
        "max_num_seqs",
        "use_graph",
    )
)


def refuse_options(function: str, options: Mapping[str, object]) -> None:
    for name, value in options.items():
        if name not in _HINTS and value is not None and value is not False:
            raise NotImplementedError(f"the stand-in for fla's {function} has no {name}")


def chunk_gated_delta_rule(
    q: Tensor,  # (batch, length, key_heads, key_dim)
    k: Tensor,  # like q
    v: Tensor,  # (batch, length, heads, value_dim)
    g: Tensor,  # (batch, length, heads), or with a last axis of key_dim
    beta: Tensor,  # (batch, length, heads)
    scale: float | None = None,
    initial_state: Tensor | None = None,  # (sequences, heads, key_dim, value_dim)
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    transpose_state_layout: bool = False,
    cu_seqlens: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, Tensor | None]:
    refuse_options("gated delta rule", others)
    if use_gate_in_kernel and A_log is None:
        raise ValueError("use_gate_in_kernel needs A_log")
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")

    def reordered(state: Tensor) -> Tensor:
        return state if state_v_first or transpose_state_layout else state.transpose(-1, -2)

    runs, small = runs_of(None, cu_seqlens), wide(v.dtype)
    A = bias = None
    if use_gate_in_kernel and A_log is not None:
        A = decay_rates(A_log).flatten()
        bias = None if dt_bias is None else cast(dt_bias, small).reshape(g.shape[2:])
    y, state = gated_delta_rule(
        runs.pack(cast(q, v.dtype)),
        runs.pack(cast(k, v.dtype)),
        runs.pack(v),
        runs.pack(cast(g, v.dtype)),
        runs.pack(cast(beta, v.dtype)),
        cast(A, small),
        bias,
        None if initial_state is None else reordered(cast(initial_state, small)),
        runs.offsets,
        scale=None if scale is None else float(scale),
        normalize=use_qk_l2norm_in_kernel,
        beta_sigmoid=use_beta_sigmoid_in_kernel,
        beta_scale=2.0 if allow_neg_eigval else 1.0,
    )
    return runs.unpack(y, v), reordered(state) if output_final_state else None


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,  # (batch, length, heads, key_dim): a log decay for each key channel
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    if gk is not None:
        if options.get("use_gate_in_kernel"):
            raise NotImplementedError("the stand-in takes gk only without use_gate_in_kernel")
        g = gk if g is None else gk + g[..., None]
    return chunk_gated_delta_rule(
        q,
        k,
        v,
        torch.zeros_like(v[..., 0]) if g is None else g,
        torch.ones_like(v[..., 0]) if beta is None else beta,
        scale,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        gv=gv,
        **options,
    )


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """DeltaNet's rule, whose state does not decay."""
    given = beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel
    return fused_recurrent_gated_delta_rule(
        q, k, v, None, None, None, *given, cu_seqlens=cu_seqlens, **options
    )
