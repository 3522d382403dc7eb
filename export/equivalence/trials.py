"""Inputs that tell a scan, a convolution or a norm from a variant of it.

Research code adds clamps against blow-ups, floors on the step size, epsilons and resets every so
many tokens. None of those shows on a short example of ordinary values.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

TimeAxes = Mapping[str, int | None]
"""The parameters whose first axis is the batch, each with its time axis if it has one."""

_SHORT = 37
# The long trial passes 4096 tokens, unless the layer is so wide that this would take seconds.
_LONGEST, _LEAST_LONG, _LONG_VALUES = 4200, 600, 1 << 20


@dataclass(frozen=True)
class Trial:
    arguments: dict[str, Any]
    tolerance: float
    """For the relative L2 error. Rounding adds up over a long memory."""


@dataclass(frozen=True)
class _Regime:
    signal: float
    """The scale of the activations."""
    step: tuple[float, float]
    """The range of dt, after any softplus."""
    rate: float
    """The scale of -A."""
    skip: float = 0.0
    """The scale of D. Its term would hide the scan's own at the extremes."""
    length: Literal["given", "short", "long"] = "short"


_REGIMES = (
    # The function has to take this one. It may have been written for one size, or positive steps.
    _Regime(signal=1, step=(0.1, 1), rate=1, skip=1, length="given"),
    _Regime(signal=1, step=(-0.1, 1), rate=1, skip=1),
    _Regime(signal=1e4, step=(1, 1e3), rate=1e-3),
    _Regime(signal=1e-3, step=(1e-6, 1e-5), rate=1e4),
    _Regime(signal=1, step=(0.1, 1), rate=1e-3, length="long"),
)


def trials(arguments: Mapping[str, Any], time_axes: TimeAxes) -> Iterator[Trial]:
    """Calls with the options and the widths of `arguments`: ordinary, large, tiny and long."""
    generator = torch.Generator().manual_seed(0)
    has_softplus = any(value is True for name, value in arguments.items() if "softplus" in name)
    for regime in _REGIMES:
        sizes = (1, _long(arguments, time_axes)) if regime.length == "long" else (2, _SHORT)
        shapes = {} if regime.length == "given" else _shapes(arguments, time_axes, *sizes)
        drawn = {
            name: _draw(name, value, shapes.get(name), regime, has_softplus, generator)
            for name, value in arguments.items()
        }
        if "beta" in drawn and not drawn.get("use_qk_l2norm_in_kernel"):
            drawn |= {name: _unit(drawn[name]) for name in drawn.keys() & {"k", "key"}}
        yield Trial(drawn, 1e-4 if regime.length == "short" else 1e-3)


def _unit(keys: Tensor) -> Tensor:
    """The delta rule diverges on longer keys."""
    return keys / (keys.square().sum(-1, keepdim=True).sqrt() + 1e-6)


def form(arguments: Mapping[str, Any], time_axes: TimeAxes) -> str:
    """Equal for calls that have the same trials."""
    shapes = _shapes(arguments, time_axes, 2, 2)

    def described(value: object) -> object:
        if isinstance(value, Tensor):
            return value.dtype, _shape(value)
        is_plain = isinstance(value, bool | int | float | str | torch.SymInt | torch.dtype | None)
        return _example(value) if is_plain else id(value)

    return repr(
        {
            name: (value.dtype, shapes[name]) if name in shapes else tree_map(described, value)
            for name, value in arguments.items()
        }
    )


def _example(size: Any) -> Any:
    """A free size as it is in the example. Asking in this way adds no condition to the trace."""
    return size.node.hint or 2 if isinstance(size, torch.SymInt) else size


def _shape(tensor: Tensor) -> list[int]:
    return [_example(size) for size in tensor.shape]


def _long(arguments: Mapping[str, Any], time_axes: TimeAxes) -> int:
    widest = max(map(math.prod, _shapes(arguments, time_axes, 1, 1).values()), default=1)
    return min(max(_LONG_VALUES // max(widest, 1), _LEAST_LONG), _LONGEST)


def _shapes(
    arguments: Mapping[str, Any], time_axes: TimeAxes, batch: int, length: int
) -> dict[str, list[int]]:
    """A size that differs from the first argument's is one that broadcasts, and it stays."""
    shapes = {}
    first: dict[str, int] = {}
    for name, time in time_axes.items():
        value = arguments.get(name)
        # Upstream's B and C may also be constant matrices.
        if isinstance(value, Tensor) and value.dim() >= (2 if name == "seq_idx" else 3):
            shape = shapes[name] = _shape(value)
            for role, axis, size in (("batch", 0, batch), ("time", time, length)):
                if axis is not None and first.setdefault(role, shape[axis]) == shape[axis]:
                    shape[axis] = size
    return shapes


def _draw(
    name: str,
    value: Any,
    resized: list[int] | None,
    regime: _Regime,
    has_softplus: bool,
    generator: torch.Generator,
) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_draw(name, v, None, regime, has_softplus, generator) for v in value)
    if not isinstance(value, Tensor):
        return _example(value)
    shape = resized or _shape(value)
    uniform = torch.rand(shape, generator=generator, dtype=torch.float32)
    normal = torch.randn(shape, generator=generator, dtype=torch.float32)
    if value.is_complex():
        return torch.complex(-uniform, normal)
    if not value.is_floating_point():
        starts = uniform < 0.1 if name == "seq_idx" else torch.zeros(shape)
        return starts.cumsum(-1).to(value.dtype)
    if name in ("dt", "delta"):
        low, high = regime.step
        step = low + (high - low) * uniform
        return step.abs() + torch.log(-torch.expm1(-step.abs())) if has_softplus else step
    if name in ("A", "A_b"):
        return -regime.rate * (0.1 + uniform)
    if name in ("g", "gk"):  # log decays
        return -regime.rate * regime.step[1] * uniform
    if name == "beta":
        return 2 * uniform
    if name == "A_in":  # decays, not their logarithms
        return 1 - 1e-3 * uniform if regime.length == "long" else 2.1 * uniform - 1.05
    if name == "D":
        return regime.skip * normal
    if "weight" in name:
        return normal / math.sqrt(shape[-1]) if len(shape) > 1 else normal
    if "bias" in name:
        return 0.1 * min(regime.signal, regime.step[1], 1) * normal
    return regime.signal * (normal + 0.5)  # a mean, so that a state grows with the length
