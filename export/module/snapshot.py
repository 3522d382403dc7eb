"""What a module holds, so that whatever `forward` changes can be seen and put back."""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

Container = dict[Any, Any] | list[Any] | set[Any] | deque[Any]

_CHILDREN = ("_parameters", "_buffers", "_modules")
_NOT_THE_MODEL = {"torch", *sys.stdlib_module_names}


@dataclass(frozen=True)
class Change:
    """Something that the module now holds in place of what it held."""

    name: str
    holder: Container
    key: Any
    """None unless `holder` is a dict: other containers change as a whole."""

    @property
    def value(self) -> object:
        return self.holder[self.key] if isinstance(self.holder, dict) else list(self.holder)

    def replace(self, value: object) -> None:
        assert isinstance(self.holder, dict)
        self.holder[self.key] = value


class Snapshot:
    """Leaving a `with` block on it puts everything back.

    Attributes are followed through containers and the model's own plain objects. With `values`,
    tensors are copied too: buffers at once, and parameters when `watching_writes` sees a write.
    """

    def __init__(self, module: nn.Module, *, values: bool = True) -> None:
        self._containers: dict[int, tuple[str, Container, Container]] = {}
        self._tensors: dict[int, tuple[Change, Tensor, Tensor]] = {}
        self._visit(module, Change("", {}, None))
        tensors = [tensor for _, tensor, _ in self._tensors.values()] if values else []
        self._values = {id(t): t.detach().clone() for t in tensors if type(t) is not nn.Parameter}

    def _visit(self, value: object, place: Change) -> None:
        if isinstance(value, Tensor):
            if not nn.parameter.is_lazy(value) and value.layout == torch.strided:
                self._tensors.setdefault(id(value), (place, value, value.data))
        elif isinstance(value, tuple):
            for item in value:
                self._visit(item, place)
        elif isinstance(value, dict | list | set | deque):
            if id(value) not in self._containers:
                self._containers[id(value)] = (place.name, value, _copy(value))
                for key, item in _items(value):
                    self._visit(item, Change(_joined(place.name, key), value, key))
        elif _holds_state(value):
            self._visit(vars(value), place)

    @contextmanager
    def watching_writes(self) -> Iterator[None]:
        owners = {_storage(tensor): tensor for _, tensor, _ in self._tensors.values()}

        def keep(written: Tensor) -> None:
            if (tensor := owners.get(_storage(written))) is not None and id(
                tensor
            ) not in self._values:
                self._values[id(tensor)] = self._tensors[id(tensor)][2].clone()

        with _BeforeWrites(keep):
            yield

    def changes(self) -> list[Change]:
        found = []
        for name, container, copy in self._containers.values():
            if not isinstance(container, dict):
                if [*map(id, container)] != [*map(id, copy)]:
                    found.append(Change(name, container, None))
                continue
            assert isinstance(copy, dict)
            keys = [key for key in container if key not in copy or copy[key] is not container[key]]
            found += [Change(_joined(name, key), container, key) for key in keys]
        for key, (place, tensor, data) in self._tensors.items():
            if not tensor.is_set_to(data) or not _is_same(tensor, self._values.get(key)):
                found.append(place)
        return found

    def restore_attributes(self) -> None:
        for _, container, copy in self._containers.values():
            if isinstance(container, dict) and isinstance(copy, dict):
                for key in container.keys() - copy.keys():
                    del container[key]
                container.update({k: v for k, v in copy.items() if container.get(k, self) is not v})
            elif [*map(id, container)] != [*map(id, copy)]:
                container.clear()
                (container.update if isinstance(container, set | dict) else container.extend)(copy)

    def restore(self) -> None:
        self.restore_attributes()
        for key, (_, tensor, data) in self._tensors.items():
            if not tensor.is_set_to(data):
                tensor.data = data
            if not _is_same(tensor, self._values.get(key)):
                data.copy_(self._values[key])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()


class _BeforeWrites(TorchDispatchMode):
    def __init__(self, see: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._see = see

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            declared = func._schema.arguments
            given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
            for each in declared:
                is_written = each.alias_info is not None and each.alias_info.is_write
                if is_written and isinstance(given.get(each.name), Tensor):
                    self._see(given[each.name])
        return func(*args, **kwargs)


def _holds_state(value: object) -> bool:
    if isinstance(value, nn.Module | SimpleNamespace):
        return True
    is_code = isinstance(value, type | FunctionType | ModuleType)
    is_own = type(value).__module__.partition(".")[0] not in _NOT_THE_MODEL
    return is_own and not is_code and hasattr(value, "__dict__")


def _copy(container: Container) -> Container:
    return dict(container) if isinstance(container, dict) else list(container)


def _items(container: Container) -> list[tuple[Any, object]]:
    if isinstance(container, dict):
        return list(container.items())
    return [(None, item) for item in container]


def _joined(name: str, key: object) -> str:
    return name if key is None or key in _CHILDREN else f"{name}.{key}".removeprefix(".")


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def _is_same(tensor: Tensor, copy: Tensor | None) -> bool:
    if copy is None or tensor.shape != copy.shape:
        return copy is None
    return bool(
        torch.equal(tensor, copy) or ((tensor == copy) | tensor.isnan() & copy.isnan()).all()
    )
