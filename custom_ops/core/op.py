"""What turns a plain reference function into an op of the `ai.ssmrt` domain."""

import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from itertools import compress
from typing import Any, Generic, ParamSpec, TypeVar, cast, get_args

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from ssmrt.custom_ops.autograd.scan_backward import scan_gradients
from ssmrt.custom_ops.autograd.segments import Scan, Segments, pull_back
from ssmrt.custom_ops.core import native

DOMAIN = "ai.ssmrt"
VERSION = 1
OPS: dict[str, "Op[..., Any]"] = {}
"""Every op, by the type of its ONNX node. Declaring an op adds it."""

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
    is one and plain PyTorch elsewhere, and traces to `torch.ops.ssmrt.<name>`. The backward pass
    keeps only the inputs, and recomputes the rest.
    """

    def __init__(
        self,
        op_type: str,
        name: str,
        reference: Callable[P, R],
        *,
        outputs: Callable[..., list[Tensor]],
        row_axes: Mapping[str, int],
        states: Mapping[str, str],
        sensitive_inputs: Sequence[str],
        also_typed: Sequence[str] = (),
        scan: Scan | None = None,
    ) -> None:
        """Declare the op: add it to `OPS` and register it with torch.library.

        Args:
            op_type: the type of its ONNX node.
            name: its name in `torch.ops.ssmrt`, and the module in `onnx/` that holds its body.
            reference: its definition in plain PyTorch.
            outputs: gives the results' shapes and types, as uninitialised tensors. It takes the
                arguments by keyword.
            row_axes: the inputs that a kernel can read with a gap between tokens, each with the
                number of trailing axes that one token has, or the fewest if that varies.
            states: the inputs that carry state between calls, in the order of the outputs (after
                the first) that hold their new values. Each maps to its kind, which names it in an
                exported file: `past.<layer>.<kind>`.
            sensitive_inputs: the inputs in which an error grows along the sequence or flips a
                discrete choice. The weights that compute them are never quantised.
            also_typed: the first input and those in `row_axes` have the activations' type, and so
                do these. Other real inputs are fp32.
            scan: how to run a recurrence in segments, so that its backward pass needs little
                memory.
        """
        self.op_type = op_type
        self.name = name
        self.reference = reference
        self.outputs = outputs
        self.row_axes = row_axes
        self.states = states
        self.sensitive_inputs = tuple(sensitive_inputs)
        self._scan = scan
        self.__doc__ = reference.__doc__
        self.__signature__ = inspect.signature(reference)

        parameters = self.__signature__.parameters.values()
        self.inputs = tuple(p.name for p in parameters if p.kind is not p.KEYWORD_ONLY)
        self.attributes = tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        self.activations = frozenset((self.inputs[0], *row_axes, *also_typed))
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._check_declaration()

        schema = ", ".join(f"{_SCHEMA_TYPES[p.annotation]} {p.name}" for p in parameters)
        definition = torch.library.custom_op(
            f"ssmrt::{name}",
            lambda *values: self._forward(**self.named(values)),
            mutates_args=(),
            schema=f"({schema}) -> Tensor[]",
        )
        definition.register_fake(lambda *values: outputs(**self.named(values)))
        self._register_backward(definition, schema)
        self.torch_op: torch._ops.OpOverload = getattr(torch.ops.ssmrt, name).default
        OPS[op_type] = self

    def _check_declaration(self) -> None:
        named = {*self.activations, *self.states, *self.sensitive_inputs}
        if unknown := sorted(named.difference(self.inputs)):
            raise TypeError(f"{self.op_type} declares {unknown[0]!r}, which is not an input")
        results = len(get_args(self.__signature__.return_annotation))
        resumes = self.states or self._scan or "past_lengths" in self.inputs
        if resumes and not 0 < len(self.states) == results - 1:
            raise TypeError(f"{self.op_type} must declare a state for each output after its first")

    @property
    def is_paged(self) -> bool:
        """Whether its states are a KV cache, indexed by a block table and not by slots."""
        return "block_table" in self.inputs

    @property
    def body(self) -> Callable[..., Sequence[Any]]:
        """The op in standard ONNX ops. It is imported on first use, as training needs no onnx."""
        module = importlib.import_module(f"ssmrt.custom_ops.onnx.{self.name}")
        return cast(Callable[..., Sequence[Any]], module.body)

    def named(self, values: Sequence[Any]) -> dict[str, Any]:
        """The arguments of `torch_op`, which are the inputs and then the attributes, by name."""
        return dict(zip(self.inputs + self.attributes, values, strict=True))

    def row_axes_in(self, arguments: Mapping[str, Any]) -> dict[str, int]:
        """`row_axes` for the inputs of one call, which all have the token axes of the first."""
        first = self.inputs[0]
        token_axes = arguments[first].dim() - self.row_axes.get(first, 0)
        return {
            name: max(fewest, tensor.dim() - token_axes)
            for name, fewest in self.row_axes.items()
            if (tensor := arguments.get(name)) is not None
        }

    def run_into(
        self, outputs: Sequence[Tensor], ring: native.Ring | None = None, **arguments: Any
    ) -> None:
        """Run the native kernel into `outputs`. A state given as both is updated in place."""
        arguments = self._defaults | arguments
        row_axes = self.row_axes_in(arguments)
        native.run(
            self.op_type,
            [(arguments[name], row_axes.get(name, 0)) for name in self.inputs],
            {name: arguments[name] for name in self.attributes},
            outputs,
            ring=ring,
        )

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        arguments = self._defaults | self.__signature__.bind(*args, **kwargs).arguments
        if _is_autocasting(arguments[self.inputs[0]]):
            arguments |= self._in_kernel_types(arguments)
        values = [arguments[name] for name in self.inputs + self.attributes]
        if not torch.compiler.is_compiling() and _references_only.get() and _wants_gradient(values):
            return cast(Callable[..., R], self.reference)(**arguments)
        results = self.torch_op(*values)
        return cast(R, results[0] if len(results) == 1 else tuple(results))

    def _in_kernel_types(self, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        """Autocast leaves a mix of types. Activations follow the first input; the rest is fp32."""
        first = arguments[self.inputs[0]]
        return {
            name: tensor.to(first.dtype) if name in self.activations else widen(tensor, first)
            for name in self.inputs
            if (tensor := arguments[name]) is not None and tensor.is_floating_point()
        }

    def _forward(self, **arguments: Any) -> list[Tensor]:
        outputs = self.outputs(**arguments)
        first, plain = arguments[self.inputs[0]], _references_only.get()
        with _without_autocast(first):
            if not plain and native.has_kernels_for(first):
                self.run_into(outputs, **arguments)
            elif not plain and self._scan:
                Segments(self._scan, self.states, self.row_axes, arguments).forward(outputs)
            else:
                results = cast(Callable[..., Any], self.reference)(**arguments)
                results = results if isinstance(results, tuple) else (results,)
                for output, result in zip(outputs, results, strict=True):
                    output.copy_(result)
        return outputs

    def _backward(self, upstream: list[Tensor], needs: list[bool], *values: Any) -> list[Tensor]:
        arguments, wanted = self.named(values), list(compress(self.inputs, needs))
        has_kernels = native.has_kernels_for(values[0])
        if self._scan and has_kernels and self._scan.native_backward(arguments):
            inputs = {name: arguments[name] for name in self.inputs}
            attributes = {name: arguments[name] for name in self.attributes}
            gradients = scan_gradients(self.op_type, inputs, self.row_axes, attributes, upstream)
            return [gradients[name].to(arguments[name].dtype) for name in wanted]
        with _without_autocast(values[0]):
            if self._scan:
                segments = Segments(self._scan, self.states, self.row_axes, arguments)
                return segments.backward(self._forward, upstream, wanted)
            gradients = pull_back(self.reference, arguments, upstream, wanted)
        # An op's outputs must not alias its inputs or each other.
        return [gradients[name].clone(memory_format=torch.contiguous_format) for name in wanted]

    def _register_backward(self, forward: CustomOpDef, schema: str) -> None:
        """The backward pass is an op too, so that torch.compile has nothing in it to trace."""
        backward = torch.library.custom_op(
            f"ssmrt::{self.name}_backward",
            self._backward,
            mutates_args=(),
            schema=f"(Tensor[] upstream, bool[] needs, {schema}) -> Tensor[]",
        )
        backward.register_fake(
            lambda _, needs, *values: [u.new_empty(u.shape) for u in compress(values, needs)]
        )
        count = len(self.inputs)

        def save(ctx: Any, inputs: Sequence[Any], output: object) -> None:
            ctx.save_for_backward(*inputs[:count])
            ctx.attributes = inputs[count:]

        def differentiate(ctx: Any, upstream: list[Tensor]) -> tuple[object, ...]:
            needs = ctx.needs_input_grad
            found = iter(backward(upstream, needs[:count], *ctx.saved_tensors, *ctx.attributes))
            # torch.library takes an empty list of integers for one of tensors, and wants it back.
            return tuple(next(found) if need else None if need is False else need for need in needs)

        forward.register_autograd(differentiate, setup_context=save)


def _is_autocasting(tensor: Tensor) -> bool:
    kind = tensor.device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def _without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    if _is_autocasting(tensor):
        return torch.autocast(tensor.device.type, enabled=False)
    return nullcontext()


def _wants_gradient(values: Sequence[object]) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(value, Tensor) and value.requires_grad for value in values
    )
