"""Routing a model that was built on the real mamba_ssm through the stand-ins.

The model's classes stay as they are, a fork's own maths included. Only the kernels that they call
are swapped, wherever a name is bound to one, and `kernels` decides what for.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any

from torch import nn

from ssmrt.export.mamba_stand_ins.kernels import STAND_INS, Kernel, replacement
from ssmrt.export.mamba_stand_ins.packages import ROOTS
from ssmrt.export.mamba_stand_ins.without_gpu import cuda_guards_accepting_cpu

Namespace = dict[str, Any]
Replace = Callable[[object], Kernel | None]

# mamba_ssm binds these to None when causal_conv1d is not installed.
_OPTIONAL = {name: kernel for (path, name), kernel in STAND_INS.items() if "causal_conv1d." in path}


@contextmanager
def rebound(module: nn.Module) -> Iterator[None]:
    """While this is open, the real kernels that `module` can reach are their stand-ins."""
    namespaces = _namespaces(module)
    made: dict[int, Kernel | None] = {}

    def replace(value: object) -> Kernel | None:
        """A kernel with several names gets one replacement, so that it is compared once."""
        if id(value) not in made:
            made[id(value)] = replacement(value)
        return made[id(value)]

    swaps = [
        (namespace, name, value, stand_in)
        for namespace in namespaces
        for name, value in list(namespace.items())
        if (stand_in := _stand_in(namespace, name, value, replace)) is not None
    ]
    cells = list(_enclosed_kernels(namespaces, replace))
    try:
        for namespace, name, _, stand_in in swaps:
            namespace[name] = stand_in
        for cell, _, stand_in in cells:
            cell.cell_contents = stand_in
        with cuda_guards_accepting_cpu():
            yield
    finally:
        for namespace, name, value, _ in swaps:
            namespace[name] = value
        for cell, value, _ in cells:
            cell.cell_contents = value


def _enclosed_kernels(
    namespaces: list[Namespace], replace: Replace
) -> Iterator[tuple[CellType, object, Kernel]]:
    """transformers keeps the kernel that it found at import in a wrapper's closure."""
    for namespace in namespaces:
        if not str(namespace.get("__name__")).startswith("transformers.models."):
            continue
        for function in list(namespace.values()):
            for cell in (function.__closure__ or ()) if type(function) is FunctionType else ():
                with suppress(ValueError):  # an empty cell
                    if (stand_in := replace(cell.cell_contents)) is not None:
                        yield cell, cell.cell_contents, stand_in


def _stand_in(namespace: Namespace, name: str, value: object, replace: Replace) -> Kernel | None:
    if value is None:
        is_upstream = str(namespace.get("__name__")).startswith("mamba_ssm.")
        return _OPTIONAL.get(name) if is_upstream else None
    if type(value) is partial:
        function = replace(value.func)
        return None if function is None else partial(function, *value.args, **value.keywords)
    return replace(value)


def _namespaces(module: nn.Module) -> list[Namespace]:
    """The model's attributes, its methods' globals, and the real modules that those lead to."""
    found = [vars(part) for part in module.modules()]
    for kind in {kind for part in module.modules() for kind in type(part).__mro__}:
        found += [f.__globals__ for f in vars(kind).values() if type(f) is FunctionType]
    if any(_is_real(sys.modules.get(root)) for root in ROOTS):  # then any module may hold a kernel
        found += [
            vars(loaded) for loaded in list(sys.modules.values()) if type(loaded) is ModuleType
        ]
    unique: dict[int, Namespace] = {}
    while found:
        namespace = found.pop()
        if id(namespace) not in unique:
            unique[id(namespace)] = namespace
            found += [vars(value) for value in list(namespace.values()) if _is_real(value)]
    return list(unique.values())


def _is_real(value: object) -> bool:
    if type(value) is not ModuleType:
        return False
    names = vars(value)
    return str(names.get("__name__")).partition(".")[0] in ROOTS and bool(names.get("__file__"))
