"""Running the model's own code in PyTorch, with our ops on their plain references."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ssmrt.custom_ops import references_only
from ssmrt.export.errors import ExportError, first_line
from ssmrt.export.module.call import Call, result_leaves, tensors_in
from ssmrt.export.tracing.patches.interception import Interception
from ssmrt.export.tracing.patches.sampling import sampling
from ssmrt.export.tracing.source_lines import at, raising_line
from ssmrt.runtime.types.tensors import Array


class RejectedError(ExportError):
    """PyTorch itself cannot run the model on these inputs."""


def run_pytorch(
    module: nn.Module, call: Call, seed: int = 0, draws: Iterator[int] | None = None
) -> list[Array]:
    own = call.copy()
    with torch.no_grad(), references_only(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            with Interception(sampling(draws)):  # the noise that the file gets during the check
                result = module(*own.args, **own.kwargs)
        except Exception as error:  # the user's code may raise anything
            raise RejectedError(
                f"the model fails in PyTorch{at(raising_line(error))}: {first_line(error)}; "
                "give example arguments that it accepts"
            ) from error
    return [to_array(tensor) for tensor in tensors_in(result_leaves(result))]


def outputs_of(module: nn.Module, call: Call) -> list[Array] | None:
    """None if PyTorch rejects `call`."""
    try:
        return run_pytorch(module, call)
    except RejectedError:
        return None


def accepts(module: nn.Module, call: Call) -> bool:
    return outputs_of(module, call) is not None


def to_array(tensor: Tensor) -> Array:
    """As the file takes or gives it on a CPU: bf16 upcast, and complex numbers as pairs."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True).copy()
