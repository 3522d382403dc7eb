"""An `int()` that leaves a size free.

Models derived from Swin recover their batch as `int(windows.shape[0] / count)`, and Python's own
`int` would fix it at the example's.
"""

import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import nn

from ssmrt.export.substitutes.patch import Patch

_NOT_THE_MODEL = {"torch", "transformers", "ssmrt", *sys.stdlib_module_names}


class _LikeInt(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], torch.SymInt | torch.SymFloat):
            return torch.sym_int(args[0])
        return int(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, int)


class _Int(int, metaclass=_LikeInt):
    pass


def int_patches(module: nn.Module) -> Iterator[Patch]:
    """Shadow the builtin in the files that define the model's classes."""
    classes = {base for part in module.modules() for base in type(part).__mro__}
    methods = (m for base in classes for m in vars(base).values() if type(m) is FunctionType)
    for names in {id(m.__globals__): m.__globals__ for m in methods}.values():
        package = str(names.get("__name__")).partition(".")[0]
        if package not in _NOT_THE_MODEL and "int" not in names:
            yield Patch(names, "int", _Int)
