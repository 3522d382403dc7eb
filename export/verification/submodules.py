"""Watching what each submodule returns in PyTorch, to say where two runs first differ."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from ssmrt.export.module.call import Call, result_leaves, tensors_in
from ssmrt.export.module.eager import run_pytorch, to_array
from ssmrt.export.verification.comparison import distance
from ssmrt.runtime.types.tensors import Array

Place = tuple[str, int, int]
"""A submodule's name, which of its calls, and which of the tensors that this returned."""


@contextmanager
def watching(module: nn.Module, see: Callable[[Place, Tensor], None]) -> Iterator[None]:
    """Show `see` what each submodule returns, innermost and earliest first."""
    calls: Counter[str] = Counter()

    def hook(name: str, _module: nn.Module, _args: object, result: object) -> None:
        for index, tensor in enumerate(tensors_in(result_leaves(result))):
            see((name, calls[name], index), tensor)
        calls[name] += 1

    with ExitStack() as hooks:
        for name, part in module.named_modules():
            if not isinstance(part, torch.jit.ScriptModule):
                hooks.enter_context(part.register_forward_hook(partial(hook, name)))
        yield


def intermediates(module: nn.Module, call: Call, seed: int = 0) -> dict[Place, Array]:
    seen: dict[Place, Array] = {}
    with watching(module, lambda place, tensor: seen.update({place: to_array(tensor)})):
        run_pytorch(module, call, seed)
    return seen


def first_to_differ(
    module: nn.Module, actual: dict[Place, Array], expected: dict[Place, Array], tolerance: float
) -> str:
    """The first submodule whose results are too far apart."""
    differing = (
        p for p in expected if p in actual and distance(actual[p], expected[p]) > tolerance
    )
    return describe_submodule(module, next(differing, ("",))[0])


def describe_submodule(module: nn.Module, name: str) -> str:
    """The words "`name` (Class)"."""
    kind = type(module.get_submodule(name)).__name__
    return f"`{name}` ({kind})" if name else f"the model's own forward ({kind})"
