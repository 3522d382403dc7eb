"""Which sizes of the inputs are free, read from torch.onnx.export's two ways of saying so."""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.export import Dim

from ssmrt.export.errors import ExportError
from ssmrt.export.module.call import Call, tensors_in

DynamicShapes = Mapping[str, Any] | Sequence[Any] | torch.export.ShapesCollection
DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]


@dataclass(frozen=True)
class Dimension:
    """A size that the caller of the exported file chooses."""

    name: str
    example: int
    minimum: int = 0
    maximum: int = sys.maxsize
    named: bool = True
    required: bool = True
    """False for `Dim.AUTO`, which lets the model fix the size."""
    only_for_tracing: bool = False
    """The size is left free so that the graph can be analysed along it. The file fixes it."""

    @property
    def is_bounded(self) -> bool:
        return self.minimum > 0 or self.maximum < sys.maxsize

    @property
    def symbol(self) -> sympy.Symbol:
        return sympy.Symbol(self.name, integer=True, nonnegative=True)


Sizes = Mapping[Dimension, int]
"""A size for some of the dimensions. The others have the example's."""


@dataclass(frozen=True)
class Axis:
    """An axis of an input whose size is `scale * dimension + offset`."""

    input: int
    index: int
    dimension: Dimension
    scale: int = 1
    offset: int = 0

    @property
    def name(self) -> str:
        name = self.dimension.name if self.scale == 1 else f"{self.scale}*{self.dimension.name}"
        sign = "+" if self.offset > 0 else "-"
        return f"{name} {sign} {abs(self.offset)}" if self.offset else name

    @property
    def is_plain(self) -> bool:
        return (self.scale, self.offset) == (1, 0)

    @property
    def formula(self) -> sympy.Expr:
        return self.scale * self.dimension.symbol + self.offset

    def size(self, sizes: Sizes) -> int:
        return self.scale * sizes.get(self.dimension, self.dimension.example) + self.offset


def shapes_at(call: Call, axes: Sequence[Axis], sizes: Sizes) -> list[list[int]]:
    """The shapes of the inputs at `sizes`; a dimension left out keeps the example's size."""
    shapes = [list(tensor.shape) for tensor in call.tensors]
    for axis in axes:
        shapes[axis.input][axis.index] = axis.size(sizes)
    return shapes


def resized(call: Call, axes: Sequence[Axis], sizes: Sizes) -> Call:
    """`call` with its tensors cut or repeated to `sizes`."""

    def resize(tensor: Tensor, shape: list[int]) -> Tensor:
        for index, size in enumerate(shape):
            if size != tensor.shape[index] > 0:
                tensor = tensor.index_select(index, torch.arange(size) % tensor.shape[index])
        return tensor if list(tensor.shape) == shape else tensor.new_zeros(shape)

    return call.with_tensors(map(resize, call.tensors, shapes_at(call, axes, sizes)))


def free_axes(
    module: nn.Module,
    call: Call,
    input_names: Sequence[str],
    dynamic_shapes: DynamicShapes | None,
    dynamic_axes: DynamicAxes | None = None,
) -> list[Axis]:
    """The axes that `dynamic_shapes`, or else `dynamic_axes`, leaves free."""
    # A tensor that is passed several times is several inputs, each with sizes of its own.
    example, call = call, call.map(Tensor.detach)
    tensors = call.tensors
    arguments = _by_name(module, call)
    known = dict(zip(input_names, tensors, strict=False)) | arguments
    if isinstance(dynamic_shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, example.args, dict(example.kwargs))
    if dynamic_shapes is None:
        dynamic_shapes = {
            name: axes if isinstance(axes, Mapping) else dict.fromkeys(axes, Dim.DYNAMIC)
            for name, axes in (dynamic_axes or {}).items()
        }
        known = arguments | dict(zip(input_names, tensors, strict=False))
    if isinstance(dynamic_shapes, Mapping):
        pairs = _pair(known, dynamic_shapes)
    elif not isinstance(dynamic_shapes, Sequence):
        raise ExportError(f"dynamic_shapes is {dynamic_shapes!r}; give a dict, a tuple or a list")
    else:
        # PyTorch wants the entries for *args in a tuple of their own; people also list them flat.
        grouped = len(dynamic_shapes) == len(arguments) and all(
            isinstance(spec, list | tuple) and not any(isinstance(s, str | Dim) for s in spec)
            for value, spec in zip(arguments.values(), dynamic_shapes, strict=False)
            if isinstance(value, tuple) and not any(value is arg for arg in call.args)
        )
        values = arguments.values() if grouped else (*call.args, *call.kwargs.values())
        pairs = _pair(list(values), dynamic_shapes)

    labels = {id(tensor): name for name, tensor in known.items()}
    positions = {id(tensor): position for position, tensor in enumerate(tensors)}
    axes: dict[tuple[int, int], Axis] = {}
    for tensor, index, wish in pairs:
        position = positions[id(tensor)]
        label = labels.get(id(tensor), f"input_{position}")
        if axis := _axis(position, index, tensor.shape[index], wish, f"{label}_{index}"):
            axes[position, index] = axis
    return _with_distinct_names([axes[place] for place in sorted(axes)])


def _by_name(module: nn.Module, call: Call) -> dict[str, Any]:
    signature = inspect.signature(module.forward)
    try:
        bound = signature.bind(*call.args, **call.kwargs).arguments
    except TypeError as error:
        raise ExportError(
            f"the example does not fit {type(module).__name__}.forward: {error}; "
            "pass its arguments as a tuple, and keyword arguments as kwargs="
        ) from None
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            bound.update(bound.pop(name, {}))
    return dict(bound)


def _pair(value: Any, spec: Any) -> Iterator[tuple[Tensor, int, Any]]:
    """Walk the arguments and their specification together, down to single axes."""
    if spec is None:
        return
    if not isinstance(spec, Mapping | list | tuple):
        raise ExportError(f"dynamic_shapes has {spec!r} for an input; write {{axis: name}}")
    entries = spec.items() if isinstance(spec, Mapping) else enumerate(spec)
    for key, inner in entries:
        if isinstance(value, Tensor):
            if not isinstance(key, int) or not -value.dim() <= key < value.dim():
                raise ExportError(
                    f"dynamic_shapes names axis {key!r} of an input of shape "
                    f"{tuple(value.shape)}; use an axis that it has"
                )
            yield value, key % value.dim(), inner
        elif isinstance(value, Mapping) and isinstance(spec, Mapping):
            if key not in value and inner is not None:
                raise ExportError(
                    f"{key!r} is given dynamic sizes but is not an input; "
                    f"use one of {', '.join(map(str, value))}"
                )
            yield from _pair(value.get(key), inner)
        elif tensors_in(value) and isinstance(key, int):
            children = list(value.values()) if isinstance(value, Mapping) else value
            if not isinstance(children, Sequence) or len(children) != len(spec):
                raise ExportError(
                    f"dynamic_shapes has {len(spec)} entries where the example has a different "
                    "number of arguments; give one for each, with None for a fixed shape"
                )
            yield from _pair(children[key], inner)
        else:
            raise ExportError(f"dynamic_shapes gives sizes to {value!r}, which is not a tensor")


def _axis(position: int, index: int, size: int, wish: Any, default_name: str) -> Axis | None:
    if wish is None or isinstance(wish, int) or wish == Dim.STATIC:
        return None
    if isinstance(wish, str):
        return Axis(position, index, Dimension(wish, size))
    scale, offset = 1, 0
    if isinstance(wish, Dim):
        if hasattr(wish, "root") and hasattr(wish, "fn"):  # such as 16 * Dim("tiles")
            scale, offset, wish = wish.fn(1) - wish.fn(0), wish.fn(0), wish.root
        dimension = Dimension(wish.__name__, (size - offset) // scale)
    elif isinstance(wish, type(Dim.AUTO)):
        required = wish.type != Dim.AUTO.type
        dimension = Dimension(default_name, size, named=False, required=required)
    else:
        raise ExportError(f"dynamic_shapes has {wish!r} for an axis; use a name or a Dim")
    maximum = wish.max if isinstance(wish.max, int) else sys.maxsize
    dimension = replace(dimension, minimum=wish.min or 0, maximum=maximum)
    axis = Axis(position, index, dimension, scale, offset)
    if axis.size({}) != size or not dimension.minimum <= dimension.example <= maximum:
        raise ExportError(f"the example's size {size} is not a possible value of {axis.name}")
    return axis


def _with_distinct_names(axes: list[Axis]) -> list[Axis]:
    """A runtime may take two axes of one name to be equal, so they must be in the example."""
    variants: dict[str, dict[int, Dimension]] = {}
    for axis in axes:
        name, example = axis.dimension.name, axis.dimension.example
        seen = variants.setdefault(name, {})
        renamed = replace(axis.dimension, name=f"{name}_{len(seen)}" if seen else name)
        first = seen.get(example, renamed)
        minimum, maximum = max(first.minimum, renamed.minimum), min(first.maximum, renamed.maximum)
        seen[example] = replace(first, minimum=minimum, maximum=maximum)
    return [replace(a, dimension=variants[a.dimension.name][a.dimension.example]) for a in axes]
