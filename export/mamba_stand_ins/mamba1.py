"""`Mamba`, of mamba_ssm and of the forks in Vim, VideoMamba and SegMamba."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssmrt.custom_ops import depthwise_conv
from ssmrt.export.mamba_stand_ins.arguments import (
    Device,
    Factory,
    cast,
    decay_rates,
    refuse_keywords,
    wide,
)
from ssmrt.export.mamba_stand_ins.caches import InferenceParams, Recurrent
from ssmrt.export.mamba_stand_ins.conv import convolve_cached
from ssmrt.export.mamba_stand_ins.initialisation import depthwise, draw_dt_bias, undecayed
from ssmrt.export.mamba_stand_ins.selective_scan import Scan
from ssmrt.models.initialisation import draw_dt_projection, mamba1_rates


class Mamba(Recurrent):
    # What an instance pickled by mamba_ssm itself lacks.
    bimamba_type: str | None = "none"
    if_divide_out = False
    init_layer_scale: float | None = None

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,
        layer_idx: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        bimamba_type: str | None = "none",
        if_divide_out: bool = False,
        init_layer_scale: float | None = None,
        *,
        if_devide_out: bool = False,  # the spelling in older copies of Vim
        bimamba: bool = False,  # VideoMamba's name for "v2"
        nslices: int | None = None,  # SegMamba's, for "v3"
        **unknown: object,
    ) -> None:
        super().__init__()
        refuse_keywords(self, unknown)
        if nslices is not None and bimamba_type != "v3":
            raise TypeError("nslices is SegMamba's keyword, and goes with bimamba_type='v3'")
        if bimamba and bimamba_type not in (None, "none", "v2"):
            raise ValueError(f"bimamba=True means bimamba_type='v2', and not {bimamba_type!r}")
        bimamba_type = "v2" if bimamba else bimamba_type
        if bimamba_type == "v3" and (if_divide_out or if_devide_out):
            raise ValueError("SegMamba's bimamba_type='v3' has no if_divide_out")
        if bimamba_type not in (None, "none", "v1", "v2", "v3"):
            raise ValueError(
                f"bimamba_type={bimamba_type!r} belongs to a fork of mamba_ssm whose maths the "
                "stand-ins do not know; the supported values are 'none', 'v1', 'v2' and 'v3'"
            )
        if dt_init not in ("random", "constant"):
            raise NotImplementedError(f"dt_init must be 'random' or 'constant', not {dt_init!r}")
        self.d_model, self.d_state, self.d_conv, self.expand = d_model, d_state, d_conv, expand
        self.d_inner = d_inner = int(expand * d_model)
        self.dt_rank = math.ceil(d_model / 16) if dt_rank == "auto" else int(dt_rank)
        self.use_fast_path, self.layer_idx = use_fast_path, layer_idx
        self.bimamba_type, self.init_layer_scale = bimamba_type, init_layer_scale
        self.if_divide_out = if_divide_out or if_devide_out
        self.bimamba, self.nslices = bimamba, 5 if nslices is None else nslices
        self.activation, self.act = "silu", nn.SiLU()

        factory = Factory(device=device, dtype=dtype)
        d_selection = self.dt_rank + 2 * d_state
        A_log = mamba1_rates(d_inner, d_state, device).log()
        if init_layer_scale is not None:
            self.gamma = nn.Parameter(torch.full((d_model,), float(init_layer_scale), **factory))
        self.in_proj = nn.Linear(d_model, 2 * d_inner, bias, **factory)
        self.conv1d = depthwise(d_inner, d_conv, conv_bias, factory)
        self.x_proj = nn.Linear(d_inner, d_selection, False, **factory)
        self.dt_proj = nn.Linear(self.dt_rank, d_inner, **factory)
        draw_dt_projection(self.dt_proj.weight, dt_scale, constant=dt_init == "constant")
        self.dt_proj.bias = nn.Parameter(
            draw_dt_bias(d_inner, dt_min, dt_max, dt_init_floor, factory)
        )
        vars(self.dt_proj.bias)["_no_reinit"] = True
        self.A_log = undecayed(A_log)
        self.D = undecayed(torch.ones(d_inner, device=device))
        if bimamba_type in ("v1", "v2", "v3"):
            self.A_b_log = undecayed(A_log.clone())
        if bimamba_type in ("v2", "v3"):
            self.conv1d_b = depthwise(d_inner, d_conv, conv_bias, factory)
            self.x_proj_b = nn.Linear(d_inner, d_selection, False, **factory)
            self.dt_proj_b = nn.Linear(self.dt_rank, d_inner, **factory)
            self.D_b = undecayed(torch.ones(d_inner, device=device))
        if bimamba_type == "v3":
            self.A_s_log = undecayed(A_log.clone())
            self.conv1d_s = depthwise(d_inner, d_conv, conv_bias, factory)
            self.x_proj_s = nn.Linear(d_inner, d_selection, False, **factory)
            self.dt_proj_s = nn.Linear(self.dt_rank, d_inner, **factory)
            self.D_s = undecayed(torch.ones(d_inner, device=device))
        self.out_proj = nn.Linear(d_inner, d_model, bias, **factory)

    def forward(
        self, hidden_states: Tensor, inference_params: InferenceParams | None = None
    ) -> Tensor:
        """hidden_states: (batch, length, d_model).

        As in the forks, the other directions run only on the fast path and with no cache.
        """
        if inference_params is not None:
            y, _, _ = self.step(
                hidden_states, *self._states(inference_params, hidden_states.shape[0])
            )
            if inference_params.seqlen_offset > 0:
                return y
        else:
            x, z = self.in_proj(hidden_states).chunk(2, -1)
            scan = self._forward_scan(x, z, None)
            y, _ = scan.run()
            if self.use_fast_path and self.bimamba_type == "v1":
                y = y + replace(scan, A=decay_rates(self.A_b_log)).run(reverse=True)[0]
            if self.use_fast_path and self.bimamba_type in ("v2", "v3"):
                y = y + self._backward_scan(x, z).run(reverse=True)[0]
                y = y / 2 if self.if_divide_out else y
            if self.use_fast_path and self.bimamba_type == "v3":
                y = y + self._across_slices(x, z)
            y = self.out_proj(y)
        return y if self.init_layer_scale is None else y * self.gamma

    def step(
        self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Advance the states in place. Upstream takes one token; this takes any number."""
        x, z = self.in_proj(hidden_states).chunk(2, -1)
        y, state = self._forward_scan(x, z, conv_state).run(ssm_state.clone())
        return self.out_proj(y), conv_state, ssm_state.copy_(state)

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        weight = self.conv1d.weight
        return (
            weight.new_zeros(batch_size, self.d_inner, self.d_conv, dtype=dtype),
            weight.new_zeros(
                batch_size, self.d_inner, self.d_state, dtype=dtype or wide(weight.dtype)
            ),
        )

    def _forward_scan(self, x: Tensor, z: Tensor, conv_state: Tensor | None) -> Scan:
        x = convolve_cached(self.conv1d, x, self.activation, conv_state)
        return self._scan(x, z, self.x_proj, self.dt_proj, self.A_log, self.D)

    def _backward_scan(self, x: Tensor, z: Tensor) -> Scan:
        # A causal convolution of the reversed sequence looks ahead, with its taps reversed.
        x = depthwise_conv(
            x,
            cast(self.conv1d_b.weight[:, 0].flip(-1), wide(x.dtype)),
            cast(self.conv1d_b.bias, wide(x.dtype)),
            pads=(0, self.d_conv - 1),
            channels_last=True,
            activation="silu",
        )
        return self._scan(x, z, self.x_proj_b, self.dt_proj_b, self.A_b_log, self.D_b)

    def _across_slices(self, x: Tensor, z: Tensor) -> Tensor:
        """Cut the tokens into `nslices` runs, and scan the first of each, then the second, ..."""
        torch._check_value(
            x.shape[1] % self.nslices == 0, lambda: "the length must be a multiple of nslices"
        )
        x, z = (u.unflatten(1, (self.nslices, -1)).transpose(1, 2).flatten(1, 2) for u in (x, z))
        x = convolve_cached(self.conv1d_s, x, self.activation, None)
        y, _ = self._scan(x, z, self.x_proj_s, self.dt_proj_s, self.A_s_log, self.D_s).run()
        return torch.unflatten(y, 1, (-1, self.nslices)).transpose(1, 2).flatten(1, 2)

    def _scan(
        self, x: Tensor, z: Tensor, x_proj: nn.Linear, dt_proj: nn.Linear, A_log: Tensor, D: Tensor
    ) -> Scan:
        dt, B, C = x_proj(x).split([self.dt_rank, self.d_state, self.d_state], -1)
        dt, A = F.linear(dt, dt_proj.weight), decay_rates(A_log)
        return Scan(x, dt, A, B[:, :, None], C[:, :, None], D, z, dt_proj.bias, dt_softplus=True)
