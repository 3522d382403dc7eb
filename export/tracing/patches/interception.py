"""Catching calls of PyTorch's functions, under any name they were imported by."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

Interceptors = Mapping[Callable[..., Any], Callable[..., Any]]
"""Each takes its function's arguments, and gives the result, or None to let the call through."""

_signature = lru_cache(1024)(inspect.signature)


@contextmanager
def intercepting(
    module: nn.Module, interceptors: Interceptors, *makers: Callable[[], Interceptors]
) -> Iterator[None]:
    """They apply while `module` itself is running. `makers` add their own at each call of it."""
    running = ExitStack()

    def start(*_: object) -> None:
        made = {function: ours for make in makers for function, ours in make().items()}
        running.enter_context(Interception({**interceptors, **made}))

    with (
        module.register_forward_pre_hook(start),
        module.register_forward_hook(lambda *_: running.close(), always_call=True),
        running,
    ):
        yield


class Interception(TorchFunctionMode):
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
        interceptor, kwargs = self._interceptors.get(func), kwargs or {}
        if interceptor and _takes(interceptor, args, kwargs):
            result = interceptor(*args, **kwargs)
            if result is not None:
                return result
        return func(*args, **kwargs)


def _takes(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """PyTorch's functions have further spellings of their arguments, such as `axis` and `out`."""
    try:
        _signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
