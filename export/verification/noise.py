"""How far PyTorch's own outputs move under rounding, which no file can be asked to beat."""

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ssmrt.export.module.eager import outputs_of
from ssmrt.export.verification.cases import Case
from ssmrt.export.verification.comparison import largest_distance

_aten = torch.ops.aten
# PyTorch does not say which of several equal elements these take.
_FREE_ON_TIES = (_aten.topk.default, _aten.sort.default, _aten.kthvalue.default, _aten.median.dim)


def layer_noise(module: nn.Module, case: Case, dtype: torch.dtype) -> float:
    """When each submodule's results move by one rounding."""
    jitter = _Jitter(dtype)

    def hook(_module: nn.Module, _args: object, result: object) -> object:
        return jitter(result) if isinstance(result, Tensor) else result

    with ExitStack() as hooks:
        for part in module.modules():
            if not any(part.children()) and not isinstance(part, torch.jit.ScriptModule):
                hooks.enter_context(part.register_forward_hook(hook))
        outputs = outputs_of(module, case.call.map(jitter))
    return 0.0 if outputs is None else largest_distance(outputs, case.expected)


def op_noise(module: nn.Module, case: Case, dtype: torch.dtype) -> float:
    """When each op's inexact results move by one rounding, and ties fall another way.

    Infinite if some result nearly overflows, since another order of the same sums then would.
    """
    with _NoisyOps(_Jitter(dtype)) as mode:
        outputs = outputs_of(module, case.call)
    if mode.nearly_overflowed:
        return math.inf
    return 0.0 if outputs is None else largest_distance(outputs, case.expected)


class _Jitter:
    def __init__(self, dtype: torch.dtype) -> None:
        self._rounding = torch.finfo(dtype).eps
        self._generator = torch.Generator().manual_seed(0)

    def noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._generator) * self._rounding

    def __call__(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        return (tensor * (1 + self.noise(tensor))).to(tensor.dtype)


class _NoisyOps(TorchDispatchMode):
    def __init__(self, jitter: _Jitter) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._jitter = jitter
        self.nearly_overflowed = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FREE_ON_TIES and args[0].is_floating_point():
            x = args[0]
            args = ((x + 8 * self._jitter.noise(x) * (1 + x.abs())).to(x.dtype), *args[1:])
        result = func(*args, **(kwargs or {}))
        if func.is_view or func._schema.is_mutable:
            return result
        return tree_map_only(Tensor, self._round_otherwise, result)

    def _round_otherwise(self, result: Tensor) -> Tensor:
        """A number with few significant bits, such as 0.5 or 3, is taken to be exact."""
        if not result.is_floating_point():
            return result
        # Norms square fp32 values. The largest value itself is how masks spell infinity.
        largest, size = torch.finfo(result.dtype).max, result.abs()
        safe = largest / 16 if result.dtype == torch.half else math.sqrt(largest) / 16
        self.nearly_overflowed |= bool(((size > safe) & (size < 0.9 * largest)).any())
        is_exact = torch.frexp(result.float()).mantissa.mul(32).frac() == 0
        return result.copy_(torch.where(is_exact, result, self._jitter(result)))
