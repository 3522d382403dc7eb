"""The small layers that mixers and blocks are built from.

Parameters are left uninitialised, for `load` or `create` to fill, and have the shapes and types
that the ops take: matrices in the model's type, everything small in fp32. No layer remembers its
type, so `.float()` and `.double()` give the same function at a higher precision.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssmrt.custom_ops import causal_conv1d, rms_norm
from ssmrt.custom_ops.core.activations import ACTIVATIONS
from ssmrt.models.config import NormConfig
from ssmrt.models.errors import CheckpointError
from ssmrt.models.states import Packing, StateSpec

_MAX_ELEMENTS = 2**48


def parameter(*shape: int, dtype: torch.dtype = torch.float32) -> nn.Parameter:
    if math.prod(shape) > _MAX_ELEMENTS:
        raise CheckpointError(
            f"config.json implies a weight of shape {shape}, which is too large for any "
            "checkpoint; use the config that was saved with the weights"
        )
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


def upcast(x: Tensor) -> Tensor:
    """`x` in fp32, unless it is fp32 or fp64 already."""
    return x.float() if x.dtype.itemsize < 4 else x


def split_heads(x: Tensor, *shape: int) -> Tensor:
    """Unflatten the last axis. The target has no symbolic size, so a packed graph needs none."""
    return x.reshape(*x.shape[:-2], -1, *shape)


def join_heads(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:-3], -1, x.shape[-2] * x.shape[-1])


class Linear(nn.Linear):
    """`x @ weight.T + bias`, plus a low-rank term of its own if layers share `weight`.

    It is an `nn.Linear` so that tools such as PEFT find it.
    """

    def __init__(
        self, d_in: int, d_out: int, dtype: torch.dtype, bias: bool = False, adapter_rank: int = 0
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear's would draw the weights
        self.in_features, self.out_features = d_in, d_out
        self.weight = parameter(d_out, d_in, dtype=dtype)
        self.register_parameter("bias", parameter(d_out, dtype=dtype) if bias else None)
        self.adapter = None
        if adapter_rank:
            self.adapter = nn.Sequential(
                Linear(d_in, adapter_rank, dtype), Linear(adapter_rank, d_out, dtype)
            )

    def forward(self, input: Tensor) -> Tensor:
        y = super().forward(input)
        return y if self.adapter is None else torch.add(y, self.adapter(input))


class Norm(nn.Module):
    """With `heads`, it normalises so many runs of `width` channels apart, with one weight."""

    def __init__(self, width: int, config: NormConfig, heads: int = 1) -> None:
        super().__init__()
        self.config, self.heads = config, heads
        self.weight = parameter(width) if config.weighted else None
        self.bias = parameter(width) if config.layer_norm else None

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = rms_norm(
            x,
            self._scale(),
            self.bias,
            eps=self.config.eps,
            group_size=x.shape[-1] // self.heads if self.heads > 1 else 0,
            subtract_mean=self.config.layer_norm,
        )
        return y

    def after_adding(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum in fp32."""
        if residual is None:
            return self(x), upcast(x)
        y, total = rms_norm(
            x,
            self._scale(),
            self.bias,
            residual,
            eps=self.config.eps,
            subtract_mean=self.config.layer_norm,
        )
        return y, total

    def gated(self, x: Tensor, gate: Tensor, groups: int, norm_before_gate: bool) -> Tensor:
        y: Tensor = rms_norm(
            x,
            self._scale(),
            gate=gate,
            eps=self.config.eps,
            group_size=x.shape[-1] // groups,
            norm_before_gate=norm_before_gate,
        )
        return y

    def _scale(self) -> Tensor | None:
        """The factor for each channel. Export folds it into a constant."""
        if self.weight is None:
            return None
        scale = self.weight + 1 if self.config.unit_offset else self.weight
        return torch.cat([scale] * self.heads) if self.heads > 1 else scale


class CausalConv(nn.Module):
    def __init__(self, channels: int, taps: int, bias: bool, activation: str) -> None:
        super().__init__()
        self.activation = activation
        self.weight = parameter(channels, taps)
        self.bias = parameter(channels) if bias else None

    def state_spec(self, name: str) -> StateSpec:
        channels, taps = self.weight.shape
        return StateSpec(name, (taps - 1, channels))

    def forward(self, x: Tensor, packing: Packing, state: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.training and x.requires_grad and packing.offsets is None and state is None:
            return self._through_torch(x)
        return causal_conv1d(
            x, self.weight, self.bias, state, *packing.sequences, activation=self.activation
        )

    def _through_torch(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """torch's channels-last convolution has a backward kernel, which the op lacks."""
        channels, taps = self.weight.shape
        seen = F.pad(upcast(x), (0, 0, taps - 1, 0))
        image = seen[:, None].permute(0, 3, 1, 2)
        y = F.conv2d(image, self.weight[:, None, None], self.bias, groups=channels)
        y = ACTIVATIONS[self.activation](y.permute(0, 2, 3, 1).squeeze(1))
        return y.to(x.dtype), seen[:, x.shape[1] :]
