"""The PyTorch side of the check: the model's own code, and the plain references of our ops."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from ssmrt.custom_ops import references_only
from ssmrt.export.errors import ExportError, first_line
from ssmrt.export.module.call import Call, result_leaves, tensors_in
from ssmrt.export.tracing.source_lines import at, raising_line
from ssmrt.export.verification.comparison import distance, largest_distance, to_array
from ssmrt.runtime.types.tensors import Array

Place = tuple[str, int, int]
"""A submodule's name, which of its calls, and which of the tensors that this returned."""

_NEGLIGIBLE = 1e-6


class RejectedError(ExportError):
    """PyTorch itself cannot run the model on these inputs."""


def run_pytorch(module: nn.Module, call: Call, seed: int = 0) -> list[Array]:
    own = call.copy()
    with torch.no_grad(), references_only(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            result = module(*own.args, **own.kwargs)
        except Exception as error:  # the user's code may raise anything
            raise RejectedError(
                f"the model fails in PyTorch{at(raising_line(error))}: {first_line(error)}; "
                "give example arguments that it accepts"
            ) from error
    return [to_array(tensor) for tensor in tensors_in(result_leaves(result))]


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
    """The words "`name` (Class)" for the first submodule whose results are too far apart."""
    differing = (
        p for p in expected if p in actual and distance(actual[p], expected[p]) > tolerance
    )
    name = next(differing, ("",))[0]
    kind = type(module.get_submodule(name)).__name__
    return f"`{name}` ({kind})" if name else f"the model's own forward ({kind})"


def refuse_randomness(module: nn.Module, call: Call, outputs: list[Array]) -> None:
    """Raise unless a second run, from another seed, gives `outputs` again."""
    if largest_distance(run_pytorch(module, call, seed=1), outputs) > _NEGLIGIBLE:
        first, second = (intermediates(module, call, seed) for seed in range(2))
        raise ExportError(
            "the model is random in eval mode, or changes itself as it runs: two runs on one "
            f"input first differ in {first_to_differ(module, first, second, _NEGLIGIBLE)}; make "
            "that part deterministic, or pass verify=False to write the file unchecked"
        )


def rounding_noise(
    module: nn.Module, call: Call, outputs: list[Array], dtype: torch.dtype
) -> float:
    """How far PyTorch's own outputs move when each submodule's results move by one rounding."""
    generator = torch.Generator().manual_seed(0)

    def jitter(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        noise = torch.randn(tensor.shape, generator=generator) * torch.finfo(dtype).eps
        return (tensor * (1 + noise)).to(tensor.dtype)

    def hook(_module: nn.Module, _args: object, result: object) -> object:
        return jitter(result) if isinstance(result, Tensor) else result

    with ExitStack() as hooks:
        for part in module.modules():
            if not any(part.children()) and not isinstance(part, torch.jit.ScriptModule):
                hooks.enter_context(part.register_forward_hook(hook))
        try:
            return largest_distance(run_pytorch(module, call.map(jitter)), outputs)
        except RejectedError:
            return 0.0
