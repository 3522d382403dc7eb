"""Catching calls of PyTorch's functions, under any name they were imported by."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

Interceptors = Mapping[Callable[..., Any], Callable[..., Any]]
"""Each takes its function's arguments, and gives the result, or None to let the call through."""


@contextmanager
def intercepting(module: nn.Module, interceptors: Interceptors) -> Iterator[None]:
    """They apply while `module` itself is running."""
    running = ExitStack()

    def start(*_: object) -> None:
        running.enter_context(_Interception(interceptors))

    with (
        module.register_forward_pre_hook(start),
        module.register_forward_hook(lambda *_: running.close(), always_call=True),
        running,
    ):
        yield


class _Interception(TorchFunctionMode):
    def __init__(self, interceptors: Interceptors) -> None:
        super().__init__()
        self._interceptors = interceptors

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        interceptor = self._interceptors.get(func)
        result = interceptor(*args, **(kwargs or {})) if interceptor else None
        return func(*args, **(kwargs or {})) if result is None else result
