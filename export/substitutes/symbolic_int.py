"""An `int()` that leaves a size free.

Models derived from Swin recover their batch as `int(windows.shape[0] / count)`, and Python's own
`int` would fix it at the example's.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ssmrt.export.substitutes.patch import Patch

_WRITTEN_FOR_TRACING = ("torch", "transformers", "ssmrt")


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
    files = {base.__module__ for part in module.modules() for base in type(part).__mro__}
    for file in files:
        package = file.partition(".")[0]
        if package in _WRITTEN_FOR_TRACING or package in sys.stdlib_module_names - {"__main__"}:
            continue
        if file in sys.modules and "int" not in vars(sys.modules[file]):
            yield Patch(sys.modules[file], "int", _Int)
