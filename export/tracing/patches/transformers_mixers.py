"""The scans that the Mamba and gated delta layers of transformers call, hybrids included.

Each modelling file has its own copy of these functions, with these parameters. A copy that
computes something else, in another version or after a user's patch, is traced as it is.
"""

import math
import sys
from collections.abc import Callable, Iterator

from torch import Tensor, nn

from ssmrt.custom_ops import gated_delta_rule, selective_scan, ssd_scan
from ssmrt.export.equivalence import Substitute, TimeAxes
from ssmrt.export.tracing.patches.patch import Patch

_DELTA_RULES = (
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "chunk_kimi_delta_attention",
    "recurrent_kimi_delta_attention",
)


def transformers_patches(module: nn.Module) -> Iterator[Patch]:
    per_token = ("hidden_states", "dt", "B", "C", "z", "seq_idx")
    delta_axes = {**dict.fromkeys(("query", "key", "value", "g", "beta"), 1), "initial_state": None}
    scans: dict[str, tuple[Callable[..., object], TimeAxes]] = {
        "mamba_selective_scan": (_mamba_scan, dict.fromkeys(per_token, -1)),
        "mamba2_chunk_scan": (
            _mamba2_scan,
            {**dict.fromkeys(per_token, 1), "initial_states": None},
        ),
        **dict.fromkeys(_DELTA_RULES, (_delta_rule, delta_axes)),
    }
    files = {base.__module__ for part in module.modules() for base in type(part).__mro__}
    for file in sorted(files):
        if file.startswith("transformers.models."):
            owner = sys.modules[file]
            for name in scans.keys() & vars(owner).keys():
                yield Patch(owner, name, Substitute(vars(owner)[name], *scans[name]))


def _wide(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.float()


def _mamba_scan(
    hidden_states: Tensor,  # (batch, channels, length)
    dt: Tensor,  # like hidden_states
    A: Tensor,  # (channels, d_state)
    B: Tensor,  # (batch, d_state, length)
    C: Tensor,  # like B
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **_: object,
) -> Tensor | tuple[Tensor, Tensor]:
    x, dt, B, C = (u.transpose(1, 2).to(hidden_states.dtype) for u in (hidden_states, dt, B, C))
    y, state = selective_scan(
        x,
        dt,
        A.float(),
        B.unsqueeze(2),
        C.unsqueeze(2),
        _wide(D),
        None if z is None else z.transpose(1, 2).to(x.dtype),
        _wide(delta_bias),
        dt_softplus=delta_softplus,
    )
    return (y.transpose(1, 2), state) if return_last_state else y.transpose(1, 2)


def _mamba2_scan(
    hidden_states: Tensor,  # (batch, length, heads, head_dim)
    dt: Tensor,  # (batch, length, heads)
    A: Tensor,  # (heads)
    B: Tensor,  # (batch, length, groups, d_state)
    C: Tensor,  # like B
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **_: object,
) -> Tensor | tuple[Tensor, Tensor]:
    dt, B, C = (u.to(hidden_states.dtype) for u in (dt, B, C))
    y, state = ssd_scan(
        hidden_states,
        dt,
        A.float(),
        B,
        C,
        _wide(D),
        dt_bias=_wide(dt_bias),
        state=_wide(initial_states),
        dt_softplus=dt_softplus,
        dt_min=float(dt_limit[0]),
        dt_max=float(dt_limit[1]),
    )
    return (y.float(), state) if return_final_states else y.float()


def _delta_rule(
    query: Tensor,  # (batch, length, key_heads, key_dim)
    key: Tensor,  # like query
    value: Tensor,  # (batch, length, heads, value_dim)
    g: Tensor,  # (batch, length, heads), or with a last axis of key_dim
    beta: Tensor,  # (batch, length, heads)
    initial_state: Tensor | None = None,  # (batch, heads, key_dim, value_dim)
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> tuple[Tensor, Tensor | None]:
    key, value, g, beta = (u.to(query.dtype) for u in (key, value, g, beta))
    y, state = gated_delta_rule(
        query,
        key,
        value,
        g,
        beta,
        state=None if initial_state is None else initial_state.float().transpose(-1, -2),
        normalize=use_qk_l2norm_in_kernel,
    )
    return y, state.transpose(-1, -2) if output_final_state else None
