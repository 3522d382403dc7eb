"""`Mamba3`."""

import inspect
import warnings
from collections.abc import Sequence
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from ssmrt.export.mamba_stand_ins.arguments import Device, Factory, refuse_keywords, wide
from ssmrt.export.mamba_stand_ins.caches import InferenceParams, Recurrent
from ssmrt.export.mamba_stand_ins.gated_norms import RMSNorm
from ssmrt.export.mamba_stand_ins.initialisation import draw_dt_bias, undecayed
from ssmrt.export.mamba_stand_ins.mamba2 import Mamba2
from ssmrt.export.mamba_stand_ins.mamba3_scan import scan_runs
from ssmrt.export.mamba_stand_ins.runs import Runs, runs_of
from ssmrt.models.config import Mamba3Decay
from ssmrt.models.initialisation import mimo_values

# Which of upstream's two definitions of A the layers that are being built will use, if chosen.
DECAY: ContextVar[Mamba3Decay | None] = ContextVar("mamba3_decay", default=None)


def _decay() -> Mamba3Decay:
    if (chosen := DECAY.get()) is None:
        warnings.warn(
            "Mamba3's A is assumed to be heavy-tail, which is wrong for weights from mamba_ssm "
            '2.3.2.post1 or earlier; pass mamba3_decay="softplus" to stand_ins() for those, and '
            '"heavy_tail" for later ones',
            stacklevel=3,
        )
    return chosen or "heavy_tail"


class Mamba3(Recurrent):
    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        expand: float = 2,
        headdim: int = 64,
        ngroups: int = 1,
        rope_fraction: float = 0.5,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        A_floor: float = 1e-4,
        is_outproj_norm: bool = False,
        is_mimo: bool = False,
        mimo_rank: int = 4,
        fuse_pregate_headwise_norm: bool = True,
        chunk_size: int = 64,
        dropout: float = 0.0,
        layer_idx: int | None = None,
        n_layer: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **unknown: object,
    ) -> None:
        super().__init__()
        # Upstream swallows any keyword, so code that was written for Mamba2 passes that one's.
        ignored = inspect.signature(Mamba2).parameters
        refuse_keywords(self, {key: unknown[key] for key in unknown if key not in ignored})
        self.d_model, self.d_state, self.expand, self.headdim = d_model, d_state, expand, headdim
        self.d_inner = d_inner = int(expand * d_model)
        self.nheads = heads = d_inner // headdim
        if d_inner % headdim or heads % ngroups:
            raise ValueError(
                f"the scan's width ({d_inner}) must be a multiple of headdim ({headdim}) times "
                f"ngroups ({ngroups})"
            )
        if rope_fraction not in (0.5, 1.0):
            raise ValueError(f"rope_fraction must be 0.5 or 1.0, not {rope_fraction}")
        self.num_bc_heads, self.num_rope_angles = ngroups, int(d_state * rope_fraction) // 2
        self.is_mimo, self.mimo_rank = is_mimo, mimo_rank if is_mimo else 1
        self.A_floor, self.is_outproj_norm, self.decay = A_floor, is_outproj_norm, _decay()
        self.chunk_size, self.layer_idx = chunk_size, layer_idx

        factory, rank = Factory(device=device, dtype=dtype), self.mimo_rank
        self.in_proj = nn.Linear(d_model, sum(self._widths()), False, **factory)
        fp32 = Factory(device=device, dtype=torch.float32)
        self.dt_bias = undecayed(draw_dt_bias(heads, dt_min, dt_max, dt_init_floor, fp32))
        self.B_bias = nn.Parameter(torch.ones(heads, rank, d_state, **fp32))
        self.C_bias = nn.Parameter(torch.ones(heads, rank, d_state, **fp32))
        self.B_norm, self.C_norm = RMSNorm(d_state, **factory), RMSNorm(d_state, **factory)
        if is_mimo:
            self.mimo_x, self.mimo_z, self.mimo_o = (
                nn.Parameter(torch.full((heads, rank, headdim), value, **fp32))
                for value in mimo_values(rank)
            )
        self.D = undecayed(torch.ones(heads, **fp32))
        if is_outproj_norm:
            self.norm = RMSNorm(d_inner, group_size=headdim, **factory)
        self.out_proj = nn.Linear(d_inner, d_model, False, **factory)

    def forward(
        self,
        u: Tensor,  # (batch, length, d_model)
        seq_idx: Tensor | None = None,  # upstream ignores it too
        cu_seqlens: Tensor | None = None,
        inference_params: InferenceParams | None = None,
    ) -> Tensor:
        if inference_params is None:
            return self._mix(u, None, runs_of(None, cu_seqlens))
        batch = u.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
        states = self._states(inference_params, batch)
        if u.dim() == 2:
            return self.step(u, *states)[0]
        runs = Runs() if inference_params.seqlen_offset else runs_of(None, cu_seqlens)
        return self._mix(u, states, runs)

    def step(
        self,
        u: Tensor,  # (batch, d_model)
        angle_state: Tensor,
        ssm_state: Tensor,
        k_state: Tensor,
        v_state: Tensor,
    ) -> tuple[Tensor, ...]:
        """Advance the states in place by one token."""
        states = angle_state, ssm_state, k_state, v_state
        return self._mix(u[:, None], states, Runs())[:, 0], *states

    def allocate_inference_cache(
        self,
        batch_size: int,
        max_seqlen: int,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **kwargs: object,
    ) -> tuple[Tensor, ...]:
        heads, weight = self.nheads, self.in_proj.weight
        shapes = [
            (heads, self.num_rope_angles),
            (heads, self.headdim, self.d_state),
            (self.mimo_rank, heads, self.d_state),
            (heads, self.headdim),
        ]
        factory = Factory(device=device, dtype=wide(dtype or weight.dtype))
        return tuple(weight.new_zeros(batch_size, *shape, **factory) for shape in shapes)

    def _widths(self) -> list[int]:
        d_BC = self.mimo_rank * self.num_bc_heads * self.d_state
        return [*[self.d_inner] * 2, *[d_BC] * 2, *[self.nheads] * 3, self.num_rope_angles]

    def _mix(self, u: Tensor, states: Sequence[Tensor] | None, runs: Runs) -> Tensor:
        z, x, B, C, dt, A, trap, angles = self.in_proj(u).split(self._widths(), -1)
        z, x = (m.unflatten(-1, (self.nheads, self.headdim)) for m in (z, x))
        B, C = (m.unflatten(-1, (self.mimo_rank, self.num_bc_heads, self.d_state)) for m in (B, C))
        mimo = (self.mimo_x, self.mimo_z, self.mimo_o) if self.is_mimo else (None, None, None)
        norm = self.norm.weight.view(self.nheads, self.headdim) if self.is_outproj_norm else None
        y, *final = scan_runs(
            (x, dt, A, trap, angles[:, :, None], self.B_norm(B), self.C_norm(C), z),
            (self.B_bias, self.C_bias, self.D, self.dt_bias, *mimo, norm),
            states and [state.clone() for state in states],
            runs,
            decay=self.decay,
            interleaved=not self.is_mimo,
            A_floor=float(self.A_floor),
        )
        for state, value in zip(states or (), final, strict=False):
            state.copy_(value)
        out: Tensor = self.out_proj(y.flatten(-2))
        return out
