"""`Mamba2` and `Mamba2Simple`."""

import math

import torch
from torch import Tensor, nn

from ssmrt.export.mamba_stand_ins.arguments import (
    Device,
    Factory,
    decay_rates,
    refuse_keywords,
    refuse_tensor_parallelism,
    wide,
)
from ssmrt.export.mamba_stand_ins.caches import InferenceParams, Recurrent
from ssmrt.export.mamba_stand_ins.conv import causal_conv1d_varlen_states, convolve, convolve_cached
from ssmrt.export.mamba_stand_ins.gated_norms import RMSNorm
from ssmrt.export.mamba_stand_ins.initialisation import depthwise, draw_dt_bias, undecayed
from ssmrt.export.mamba_stand_ins.runs import Runs, runs_of
from ssmrt.export.mamba_stand_ins.ssd import after_mlp, scan_runs, split_projection, split_xBC


class Mamba2(Recurrent):
    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: float = 2,
        headdim: int = 64,
        d_ssm: int | None = None,
        ngroups: int = 1,
        A_init_range: tuple[float, float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,
        use_mem_eff_path: bool = True,
        layer_idx: int | None = None,
        process_group: object = None,
        sequence_parallel: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **unknown: object,
    ) -> None:
        super().__init__()
        refuse_keywords(self, unknown)
        if process_group is not None:
            refuse_tensor_parallelism()
        self.d_model, self.d_state, self.d_conv, self.expand = d_model, d_state, d_conv, expand
        self.d_inner = int(expand * d_model)
        self.d_ssm = d_ssm = d_ssm or self.d_inner
        self.headdim, self.nheads, self.ngroups = headdim, d_ssm // headdim, ngroups
        if d_ssm % headdim or self.nheads % ngroups:
            raise ValueError(
                f"the scan's width ({d_ssm}) must be a multiple of headdim ({headdim}) times "
                f"ngroups ({ngroups})"
            )
        self.D_has_hdim, self.rmsnorm, self.norm_before_gate = D_has_hdim, rmsnorm, norm_before_gate
        self.conv_init, self.dt_limit, self.layer_idx = conv_init, dt_limit, layer_idx
        self.chunk_size, self.use_mem_eff_path = chunk_size, use_mem_eff_path
        self.process_group, self.sequence_parallel = process_group, sequence_parallel
        self.activation, self.act = "silu", nn.SiLU()

        factory, d_BC = Factory(device=device, dtype=dtype), 2 * ngroups * d_state
        self.in_proj = nn.Linear(d_model, 2 * self.d_inner + d_BC + self.nheads, bias, **factory)
        self.conv1d = depthwise(d_ssm + d_BC, d_conv, conv_bias, factory)
        if conv_init is not None:
            nn.init.uniform_(self.conv1d.weight, -conv_init, conv_init)
        self.dt_bias = undecayed(draw_dt_bias(self.nheads, dt_min, dt_max, dt_init_floor, factory))
        rates = torch.empty(self.nheads, device=device).uniform_(*A_init_range)
        self.A_log = undecayed(rates.log().to(dtype))
        self.D = undecayed(torch.ones(d_ssm if D_has_hdim else self.nheads, device=device))
        if rmsnorm:
            self.norm = RMSNorm(d_ssm, 1e-5, d_ssm // ngroups, norm_before_gate, **factory)
        self.out_proj = nn.Linear(self.d_inner, d_model, bias, **factory)

    def forward(
        self,
        u: Tensor,  # (batch, length, d_model), or (batch * seqlen, d_model)
        seqlen: int | None = None,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: InferenceParams | None = None,
    ) -> Tensor:
        u = u if seqlen is None else u.unflatten(0, (-1, seqlen))
        if inference_params is None:
            y = self._mix(u, runs_of(seq_idx))
        else:
            batch = u.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
            conv_state, ssm_state = self._states(inference_params, batch)
            if inference_params.seqlen_offset > 0:
                y, _, _ = self.step(u, conv_state, ssm_state)
            else:
                y = self._mix(u, runs_of(seq_idx, cu_seqlens), cache=(conv_state, ssm_state))
        return y if seqlen is None else y.flatten(0, 1)

    def step(
        self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Advance the states in place. Unlike upstream's, this applies `dt_limit`."""
        *mlp, z, xBC, dt = self._project(hidden_states)
        xBC = convolve_cached(self.conv1d, xBC, self.activation, conv_state)
        y, state = self._scan(mlp, z, xBC, dt, ssm_state.clone(), Runs())
        return y, conv_state, ssm_state.copy_(state)

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        weight, shape = self.conv1d.weight, (self.nheads, self.headdim, self.d_state)
        return (
            weight.new_zeros(batch_size, len(weight), self.d_conv, dtype=dtype),
            weight.new_zeros(batch_size, *shape, dtype=dtype or wide(weight.dtype)),
        )

    def _mix(
        self,
        u: Tensor,
        runs: Runs,
        start: Tensor | None = None,
        cache: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Whole sequences. Their final states go to `cache`."""
        *mlp, z, raw, dt = self._project(u)
        xBC, _ = convolve(raw, self.conv1d.weight, self.conv1d.bias, self.activation, runs=runs)
        y, states = self._scan(mlp, z, xBC, dt, start, runs)
        if cache is not None:
            rows = torch.arange(u.shape[0] + 1, device=u.device) * u.shape[1]
            offsets = rows if runs.offsets is None else runs.offsets
            tails = causal_conv1d_varlen_states(raw.flatten(0, 1), offsets, cache[0].shape[-1])
            cache[0].copy_(runs.final(tails))
            cache[1].copy_(runs.final(states))
        return y

    def _project(self, u: Tensor) -> list[Tensor]:
        return split_projection(self.in_proj(u), self.d_ssm, self.conv1d.in_channels, self.nheads)

    def _scan(
        self,
        mlp: list[Tensor],
        z: Tensor,
        xBC: Tensor,
        dt: Tensor,
        state: Tensor | None,
        runs: Runs,
    ) -> tuple[Tensor, Tensor]:
        x, B, C = split_xBC(xBC, self.nheads, self.headdim, self.ngroups)
        A, D = decay_rates(self.A_log), self.D.view(self.nheads, -1) if self.D_has_hdim else self.D
        gate = None if self.rmsnorm else z.unflatten(-1, (self.nheads, self.headdim))
        y, state = scan_runs(x, dt, A, B, C, D, gate, self.dt_bias, state, runs, self.dt_limit)
        y = self.norm(y.flatten(-2), z) if self.rmsnorm else y.flatten(-2)
        return self.out_proj(after_mlp(mlp, y)), state


class Mamba2Simple(Mamba2):
    def __init__(
        self,
        d_model: int,
        d_state: int = 64,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: float = 2,
        headdim: int = 128,
        ngroups: int = 1,
        A_init_range: tuple[float, float] = (1, 16),
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        learnable_init_states: bool = False,
        activation: str = "swish",
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,
        use_mem_eff_path: bool = True,
        layer_idx: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **unknown: object,
    ) -> None:
        refuse_keywords(self, unknown)
        super().__init__(
            d_model,
            d_state,
            d_conv,
            conv_init,
            expand,
            headdim,
            ngroups=ngroups,
            A_init_range=A_init_range,
            dt_min=dt_min,
            dt_max=dt_max,
            dt_init_floor=dt_init_floor,
            dt_limit=dt_limit,
            bias=bias,
            conv_bias=conv_bias,
            chunk_size=chunk_size,
            use_mem_eff_path=use_mem_eff_path,
            layer_idx=layer_idx,
            device=device,
            dtype=dtype,
        )
        self.activation, self.learnable_init_states = activation, learnable_init_states
        if not use_mem_eff_path:  # upstream's unfused path norms the whole width
            self.norm.group_size = None
        if learnable_init_states:
            shape = (self.nheads, headdim, d_state)
            self.init_states = undecayed(torch.zeros(shape, device=device, dtype=dtype))

    def forward(self, u: Tensor, seq_idx: Tensor | None = None) -> Tensor:  # type: ignore[override]
        start = None
        if self.learnable_init_states:
            start = self.init_states.expand(u.shape[0], -1, -1, -1)
        return self._mix(u, runs_of(seq_idx), start)
