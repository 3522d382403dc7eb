"""An `int()`, a `len()`, a `Size.numel()` and a square root that leave a size free.

Models derived from Swin recover their batch as `int(windows.shape[0] / count)`, U-Mamba counts its
tokens with `x.shape[2:].numel()`, and many turn tokens into a square with `int(math.sqrt(length))`.
The real functions would fix those sizes at the example's.
"""

import inspect
import linecache
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ssmrt.export.tracing.patches.patch import Patch, patched

_NOT_THE_MODEL = {"torch", "transformers", "ssmrt", *sys.stdlib_module_names}
_IS_INT = re.compile(r"\bis (not )?int\b")
_SHAPE_READERS = (vars(torch._C.TensorBase)["shape"].__get__, Tensor.size)


class _LikeInt(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], torch.SymInt | torch.SymFloat):
            return torch.sym_int(args[0])
        return int(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, int | torch.SymInt)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, int)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is int

    def __hash__(cls) -> int:
        return hash(int)


class _Int(int, metaclass=_LikeInt):
    pass


def _type(value: object) -> type:
    """Keeps `type(n) is int` true while `int` is shadowed."""
    return _Int if type(value) in (int, torch.SymInt) else type(value)


def _len(sized: Sized) -> int:
    return sized.shape[0] if isinstance(sized, Tensor) and sized.dim() else len(sized)


class _Size(tuple[int, ...]):
    """`torch.Size` can be neither changed nor subclassed."""

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return _Size(part) if isinstance(part, tuple) else part

    def numel(self) -> int:
        return math.prod(self)


class _CountableShapes(TorchFunctionMode):
    """Hand a `_Size` to the model's functions that mention `numel`, and to no other code."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Size) and func in _SHAPE_READERS:
            caller = sys._getframe(1)
            if "numel" in caller.f_code.co_names and _is_the_model(caller.f_globals):
                return _Size(result)
        return result


def _is_free(number: object) -> bool:
    return isinstance(number, torch.SymInt | torch.SymFloat)


def _or_symbolic(real: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: (symbolic if any(map(_is_free, args[:1])) else real)(
        *args, **kwargs
    )


_SYMBOLIC: dict[str, Callable[..., Any]] = {
    "sqrt": lambda x: x**0.5,
    "isqrt": lambda x: torch.sym_int(x**0.5),
    "ceil": math.ceil,
    "floor": math.floor,
}


class _Library:
    """`math` or `numpy`, with the functions of `_SYMBOLIC` taking free sizes too."""

    def __init__(self, library: ModuleType) -> None:
        self._library = library

    def __getattr__(self, name: str) -> Any:
        real = getattr(self._library, name)
        return _or_symbolic(real, _SYMBOLIC[name]) if name in _SYMBOLIC else real


def _is_the_model(names: Mapping[str, Any]) -> bool:
    return str(names.get("__name__")).partition(".")[0] not in _NOT_THE_MODEL


def model_files(module: nn.Module) -> list[dict[str, Any]]:
    """The globals of the files that define the model's own classes, and of their helpers."""
    classes = {base for part in module.modules() for base in type(part).__mro__}
    methods = (m for base in classes for m in vars(base).values() if type(m) is FunctionType)
    # A decorator, such as autocast, has the globals of its own file.
    functions = (f for m in methods for f in (m, inspect.unwrap(m)) if type(f) is FunctionType)
    files = {id(f.__globals__): f.__globals__ for f in functions if _is_the_model(f.__globals__)}
    pending = [*map(vars, module.modules()), *files.values()]
    while pending:
        for file in map(_file_of, list(pending.pop().values())):
            if id(file) not in files and _is_the_model(file) and _is_local(file):
                files[id(file)] = file
                pending.append(file)
    return list(files.values())


def _file_of(value: object) -> dict[str, Any]:
    if type(value) is FunctionType:
        return value.__globals__
    return vars(value) if type(value) is ModuleType else {}


def _is_local(file: Mapping[str, Any]) -> bool:
    """An installed library that the model only calls, such as einops, keeps its builtins."""
    path = file.get("__file__")
    return isinstance(path, str) and path.endswith(".py") and "-packages" not in path


def _shadows(file: dict[str, Any]) -> list[Patch]:
    builtins: dict[str, object] = {"int": _Int, "len": _len}
    source = "".join(linecache.getlines(str(file.get("__file__"))))
    if _IS_INT.search(source):
        builtins["type"] = _type
    patches = [Patch(file, name, builtins[name]) for name in builtins.keys() - file]
    for name, value in file.items():
        if value is math or value is np:
            patches.append(Patch(file, name, _Library(value)))
        elif name in _SYMBOLIC and any(value is vars(each).get(name) for each in (math, np)):
            patches.append(Patch(file, name, _or_symbolic(value, _SYMBOLIC[name])))
    return patches


@contextmanager
def free_sizes(module: nn.Module, files: Sequence[dict[str, Any]]) -> Iterator[None]:
    """Shadow the builtins in `files`, and watch shapes while `module` itself is running."""
    running = ExitStack()

    def start(*_: object) -> None:
        running.enter_context(_CountableShapes())

    with (
        patched(patch for file in files for patch in _shadows(file)),
        module.register_forward_pre_hook(start),
        # Modes are a stack: this one is entered last, so that it sees the caller, and left first.
        module.register_forward_hook(lambda *_: running.close(), prepend=True, always_call=True),
        running,
    ):
        yield
