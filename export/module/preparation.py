"""Getting a user's model and example ready to be traced, without changing either for good."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ssmrt.export.analysis.calls import user_inputs, value_of
from ssmrt.export.errors import ExportError
from ssmrt.export.mamba_stand_ins import rebound
from ssmrt.export.module.call import Call
from ssmrt.export.sizes.dimensions import DynamicShapes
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
    """A captured program brings its own example and free sizes.

    Its module asserts the program's guards and bounds, so tracing it records them again.
    """
    args, kwargs = program.example_inputs
    shapes = torch.export.ShapesCollection()
    for tensor, node in zip(Call(args, kwargs).tensors, user_inputs(program), strict=True):
        sizes = enumerate(value_of(node).shape)
        shapes[tensor] = {axis: _as_dim(size) for axis, size in sizes if not isinstance(size, int)}
    return program.module(), args, kwargs, shapes


def _as_dim(size: torch.SymInt) -> object:
    """A multiple, as in `32 * Dim("tiles")`, is the one promise that the module does not assert."""
    formula = size.node.expr
    offset, product = formula.as_coeff_Add()
    scale, root = product.as_coeff_Mul()
    if scale == 1 or not root.is_Symbol:
        return torch.export.Dim.AUTO
    return torch.export.Dim(f"n{root.name[1:]}") * int(scale) + int(offset)


def on_cpu(module: nn.Module) -> nn.Module:
    weights = [*module.parameters(), *module.buffers()]
    if any(map(nn.parameter.is_lazy, weights)):
        raise ExportError("the model has lazy layers with no weights yet; load or train them first")
    devices = {tensor.device.type for tensor in weights}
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
