"""The Mamba-3 mixer, SISO and MIMO."""

import torch
from torch import Tensor, nn

from ssmrt.custom_ops import mamba3_scan
from ssmrt.models.config import Mamba3Config, NormConfig
from ssmrt.models.layers import Linear, Norm, join_heads, parameter, split_heads
from ssmrt.models.states import Packing, States, StateSpec

_NORM = NormConfig(eps=1e-5)
_KINDS = ("angle", "ssm", "last_k", "last_x")


class Mamba3(nn.Module):
    def __init__(self, d_model: int, config: Mamba3Config, dtype: torch.dtype) -> None:
        super().__init__()
        self.config = config
        self.rank = config.mimo_rank or 1
        heads, head_dim, d_state = config.heads, config.head_dim, config.d_state
        d_inner, d_BC = heads * head_dim, self.rank * config.groups * d_state
        self.widths = [d_inner, d_inner, d_BC, d_BC, heads, heads, heads, config.angles]
        self.in_proj = Linear(d_model, sum(self.widths), dtype)
        self.B_norm = Norm(d_state, _NORM)
        self.C_norm = Norm(d_state, _NORM)
        self.B_bias = parameter(heads, self.rank, d_state)
        self.C_bias = parameter(heads, self.rank, d_state)
        self.dt_bias = parameter(heads)
        self.D = parameter(heads)
        self.mimo_x, self.mimo_z, self.mimo_o = (
            parameter(heads, self.rank, head_dim) if config.mimo_rank else None for _ in range(3)
        )
        self.norm_weight = parameter(heads, head_dim) if config.out_norm else None
        self.out_proj = Linear(d_inner, d_model, dtype)

    def state_specs(self) -> list[StateSpec]:
        config = self.config
        shapes = [
            (config.heads, config.angles),
            (config.heads, config.head_dim, config.d_state),
            (self.rank, config.heads, config.d_state),
            (config.heads, config.head_dim),
        ]
        return [StateSpec(kind, shape) for kind, shape in zip(_KINDS, shapes, strict=True)]

    def forward(self, u: Tensor, packing: Packing, past: States) -> tuple[Tensor, States]:
        """u: (batch, length, d_model) or packed (tokens, d_model)."""
        config = self.config
        z, x, B, C, dt, A, trap, angles = self.in_proj(u).split(self.widths, -1)
        y, *states = mamba3_scan(
            split_heads(x, config.heads, config.head_dim),
            dt,
            A,
            trap,
            split_heads(angles, 1, config.angles),
            self.B_norm(split_heads(B, self.rank, config.groups, config.d_state)),
            self.C_norm(split_heads(C, self.rank, config.groups, config.d_state)),
            self.B_bias,
            self.C_bias,
            self.D,
            split_heads(z, config.heads, config.head_dim),
            self.dt_bias,
            self.mimo_x,
            self.mimo_z,
            self.mimo_o,
            self.norm_weight,
            past.get("angle"),
            past.get("ssm"),
            past.get("last_k"),
            past.get("last_x"),
            *packing.sequences,
            decay=config.decay,
            A_floor=config.A_floor,
            interleaved=config.mimo_rank is None,
            eps=_NORM.eps,
        )
        return self.out_proj(join_heads(y)), dict(zip(_KINDS, states, strict=True))
