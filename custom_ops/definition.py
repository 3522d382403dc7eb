"""What turns a plain reference function into an op of the `ai.ssmrt` domain."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from ssmrt.custom_ops import native

DOMAIN = "ai.ssmrt"
VERSION = 1

P = ParamSpec("P")
R = TypeVar("R")

_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    int: "int",
    float: "float",
    float | None: "float?",
    str: "str",
    Sequence[int]: "int[]",
}
_references_only = ContextVar("references_only", default=False)


@contextmanager
def references_only() -> Iterator[None]:
    """Run every op on its plain PyTorch reference, never on a native kernel."""
    token = _references_only.set(True)
    try:
        yield
    finally:
        _references_only.reset(token)


def widen(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor` in the type that references compute in: fp32, or float64 if `like` is."""
    return tensor.to(torch.promote_types(like.dtype, torch.float32))


def state_like(x: Tensor, *shape: int) -> Tensor:
    """An uninitialised tensor of the type in which the state of activations `x` is kept."""
    return x.new_empty(shape, dtype=torch.promote_types(x.dtype, torch.float32))


class Op(Generic[P, R]):
    """An op, called like its reference.

    The reference is the definition. Its tensor parameters are the ONNX node's inputs and its
    keyword-only parameters are the node's attributes. A call runs the native kernel where there
    is one, runs the reference when a gradient is wanted, and traces to `torch.ops.ssmrt.<name>`.
    """

    def __init__(
        self,
        op_type: str,
        name: str,
        reference: Callable[P, R],
        outputs: Callable[..., list[Tensor]],
        row_axes: Mapping[str, int],
    ) -> None:
        """Register the op with torch.library.

        `outputs` takes the arguments by keyword and returns uninitialised results. `row_axes`
        names the inputs that a kernel can read with a gap between tokens, each with the number of
        trailing axes that one token has.
        """
        self.op_type = op_type
        self.name = name
        self.reference = reference
        self.outputs = outputs
        self.row_axes = row_axes
        self.__doc__ = reference.__doc__
        self.__signature__ = inspect.signature(reference)

        parameters = self.__signature__.parameters.values()
        self.inputs = tuple(p.name for p in parameters if p.kind is not p.KEYWORD_ONLY)
        self.attributes = tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}

        schema = ", ".join(f"{_SCHEMA_TYPES[p.annotation]} {p.name}" for p in parameters)
        definition = torch.library.custom_op(
            f"ssmrt::{name}", self._run, mutates_args=(), schema=f"({schema}) -> Tensor[]"
        )
        definition.register_fake(lambda *values: outputs(**self.named(values)))
        self.torch_op: torch._ops.OpOverload = getattr(torch.ops.ssmrt, name).default

    def named(self, values: Sequence[Any]) -> dict[str, Any]:
        """The arguments of `torch_op`, which are the inputs and then the attributes, by name."""
        return dict(zip(self.inputs + self.attributes, values, strict=True))

    def run_into(self, outputs: Sequence[Tensor], **arguments: Any) -> None:
        """Run the native kernel into `outputs`. A state given as both is updated in place."""
        arguments = self._defaults | arguments
        native.run(
            self.op_type,
            [(arguments[name], self.row_axes.get(name, 0)) for name in self.inputs],
            {name: arguments[name] for name in self.attributes},
            outputs,
        )

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        arguments = self._defaults | self.__signature__.bind(*args, **kwargs).arguments
        values = [arguments[name] for name in self.inputs + self.attributes]
        if not torch.compiler.is_exporting() and _wants_gradient(values):
            return self.reference(*args, **kwargs)
        results = self.torch_op(*values)
        return cast(R, results[0] if len(results) == 1 else tuple(results))

    def _run(self, *values: Any) -> list[Tensor]:
        arguments = self.named(values)
        outputs = self.outputs(**arguments)
        if not _references_only.get() and native.has_kernels_for(values[0]):
            self.run_into(outputs, **arguments)
            return outputs
        results = cast(Callable[..., Any], self.reference)(**arguments)
        results = results if isinstance(results, tuple) else (results,)
        return [output.copy_(result) for output, result in zip(outputs, results, strict=True)]


def _wants_gradient(values: Sequence[object]) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(value, Tensor) and value.requires_grad for value in values
    )
