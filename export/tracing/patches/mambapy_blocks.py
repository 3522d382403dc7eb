"""The scan methods of mambapy's blocks, which unroll or pad to a power of two when traced.

People copy that file into their projects and edit it. A method's name and parameters make it a
candidate, and it is replaced only if it computes what our scan does.
"""

import inspect
from collections.abc import Callable, Hashable, Iterator
from functools import partial, wraps
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ssmrt.custom_ops import selective_scan
from ssmrt.export.equivalence import Substitute
from ssmrt.export.tracing.patches.patch import Patch

_METHODS = ("selective_scan", "selective_scan_seq")
_PARAMETERS = ["delta", "A", "B", "C", "D"]
_TIME_AXES = dict.fromkeys(("x", "delta", "B", "C"), 1)
_BOOKKEEPING = frozenset(vars(nn.Module()))


def mambapy_patches(module: nn.Module) -> Iterator[Patch]:
    substitutes: dict[Hashable, Substitute] = {}
    for block in module.modules():
        for name in _METHODS:
            method = getattr(block, name, None)
            if not inspect.ismethod(method) or method.__self__ is not block:
                continue
            if [*inspect.signature(method).parameters][1:] == _PARAMETERS:
                key = (method.__func__, _settings(block, method))
                if key not in substitutes:
                    substitutes[key] = Substitute(_without_effects(method), _scan, _TIME_AXES)
                yield Patch(block, name, partial(substitutes[key].instead_of, method))


def _settings(block: nn.Module, method: MethodType) -> Hashable:
    """What else the method's result may depend on. Blocks that agree in it share a comparison."""
    mentioned = set(method.__code__.co_names)
    names = (vars(block).keys() - _BOOKKEEPING - {"layer_idx"}) | mentioned
    values = {name: getattr(block, name, None) for name in names}
    return frozenset(
        (name, value if isinstance(value, int | float | str | MethodType) else id(value))
        for name, value in values.items()
    )


def _without_effects(method: MethodType) -> Callable[..., Any]:
    """The method on a copy of its block. It fails if it keeps a state there: our scan would not."""
    attributes: dict[str, object] = vars(method.__self__) | {"_buffers": {}}

    @wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        block = object.__new__(type(method.__self__))
        vars(block).update(tree_map_only(Tensor, _own_copy, attributes))
        before = _contents(block)
        result = method.__func__(block, *args, **kwargs)
        if _contents(block) != before:
            raise RuntimeError(f"{method.__name__} changes its block")
        return result

    return run


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.clone() if type(tensor) is Tensor else tensor


def _contents(block: object) -> list[tuple[int, int]]:
    leaves = tree_leaves(vars(block))
    return [(id(leaf), leaf._version if type(leaf) is Tensor else 0) for leaf in leaves]


def _scan(
    x: Tensor,  # (batch, length, channels)
    delta: Tensor,  # like x, after the softplus
    A: Tensor,  # (channels, d_state)
    B: Tensor,  # (batch, length, d_state)
    C: Tensor,  # like B
    D: Tensor,  # (channels)
) -> Tensor:
    B, C = (matrix.unsqueeze(2).to(x.dtype) for matrix in (B, C))
    return selective_scan(x, delta.to(x.dtype), A.float(), B, C, D.float(), dt_softplus=False)[0]
