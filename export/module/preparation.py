"""Getting a user's model and example ready to be traced, without changing either for good."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ssmrt.export.errors import ExportError
from ssmrt.export.mamba_stand_ins import rebound
from ssmrt.export.module.call import Call
from ssmrt.export.module.dimensions import DynamicShapes
from ssmrt.export.tracing.patches import Patch, patched


def as_call(
    module: nn.Module, args: Sequence[Any] | Tensor, kwargs: Mapping[str, Any] | None
) -> Call:
    """Read example arguments as torch.onnx.export does: a last dict holds keyword arguments.

    One that `module` can take only whole, as in `forward(batch)`, is an argument itself.
    """
    positional = tuple(args) if isinstance(args, tuple | list) else (args,)
    call = Call(positional, kwargs or {})
    if not kwargs and positional and isinstance(positional[-1], dict):
        spread = Call(positional[:-1], positional[-1])
        return call if _fits(module, call) and not _fits(module, spread) else spread
    return call


def _fits(module: nn.Module, call: Call) -> bool:
    try:
        inspect.signature(module.forward).bind(*call.args, **call.kwargs)
    except TypeError:
        return False
    return True


def unpack(
    program: torch.export.ExportedProgram,
) -> tuple[nn.Module, tuple[Any, ...], dict[str, Any], DynamicShapes]:
    """A captured program brings its own example and free sizes."""
    args, kwargs = program.example_inputs
    nodes = program.graph.find_nodes(op="placeholder")
    traced = [
        node.meta["val"] for node in nodes if node.name in program.graph_signature.user_inputs
    ]
    shapes = torch.export.ShapesCollection()
    for tensor, fake in zip(Call(args, kwargs).tensors, Call(tuple(traced)).tensors, strict=True):
        free = [axis for axis, size in enumerate(fake.shape) if not isinstance(size, int)]
        shapes[tensor] = dict.fromkeys(free, torch.export.Dim.AUTO)
    return program.module(check_guards=False), args, kwargs, shapes


def on_cpu(module: nn.Module) -> nn.Module:
    devices = {tensor.device.type for tensor in chain(module.parameters(), module.buffers())}
    if "meta" in devices:
        raise ExportError("the model has weights on the meta device; load them first")
    return module if devices <= {"cpu"} else copy.deepcopy(module).cpu()


@contextmanager
def for_inference(module: nn.Module) -> Iterator[None]:
    """The model as both PyTorch and the tracer are to see it. Afterwards it is as it was."""
    parts = list(module.modules())
    configs = [vars(part)["config"] for part in parts if "config" in vars(part)]
    patches = [Patch(part, "training", part.training) for part in parts]
    # transformers returns a cache object by default, which no graph can.
    patches += [Patch(c, "use_cache", False) for c in configs if getattr(c, "use_cache", 0) is True]
    with patched(patches), rebound(module), ExitStack() as stack:
        if any(part.training for part in parts):
            with suppress(NotImplementedError):  # a captured program's mode is fixed
                module.eval()
        # The fused path of nn.TransformerEncoder zeroes padded positions, and cannot be traced.
        stack.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        yield
