"""What an op does along time, for the kinds of op that a stream can carry.

All numbers count steps: the elements of a tensor along its own axis of time. `ready(n)` says how
many steps of the result are final once `n` steps of the input are.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf
from typing import Any

from torch import Tensor
from torch.fx import Node

from ssmrt.export.analysis.axis_flow import is_open
from ssmrt.export.analysis.calls import arguments, op_name, value_of
from ssmrt.export.analysis.op_axes import CONVOLUTIONS, OUR_OPS, SPATIAL

_ACCUMULATIONS = ("cumsum", "cumprod", "logcumsumexp")
_ZEROS = ("zeros", "new_zeros", "zeros_like")
_COPIES = ("clone", "contiguous", "expand", "getitem", "repeat", "select", "slice", "split")
_COPIES_OR_CASTS = (*_COPIES, "_to_copy", "convert_element_type", "unsqueeze", "view")


@dataclass(frozen=True)
class Window:
    """Output `i` reads `span` inputs from `i * stride - padding` on: convolution and pooling."""

    span: int
    stride: int
    padding: int = 0
    reads_past_end: bool = False
    fill: float = 0
    """What it reads outside the signal."""
    place: int = 0
    """Which of the op's spatial axes is time."""

    def ready(self, steps: int) -> int:
        return (steps + self.padding - self.span) // self.stride + 1


@dataclass(frozen=True)
class OverlapAdd:
    """Input `i` adds to `span` outputs from `i * stride - crop` on: a transposed convolution."""

    span: int
    stride: int
    crop: int
    place: int

    def ready(self, steps: int) -> int:
        return steps * self.stride - self.crop


@dataclass(frozen=True)
class Shift:
    """Output `i` is input `i - before`: padding, slicing, and joining with constants."""

    before: int
    mode: str = "constant"
    value: float = 0
    prefix: tuple[Node, ...] = ()
    suffix: tuple[Node, ...] = ()
    """These tensors lie before and after the signal, in the place of `value`."""

    def ready(self, steps: int) -> int:
        return steps + self.before


@dataclass(frozen=True)
class Overwrite:
    """`y[start:end] = x`."""

    start: int


@dataclass(frozen=True)
class Interpolation:
    """Linear upsampling by a whole factor."""

    factor: int

    def ready(self, steps: int) -> int:
        return steps * self.factor - self.factor // 2


@dataclass(frozen=True)
class Recurrence:
    """A scan, a GRU, an LSTM or a running sum: each step updates a state."""

    starts_at_zero: bool

    def ready(self, steps: int) -> int:
        return min(steps, 0)


@dataclass(frozen=True)
class Positions:
    """`arange` over the length."""

    start: float
    step: float


@dataclass(frozen=True)
class Excerpt:
    """A fixed number of steps, counted from the start, or from the end if `start` is negative."""

    start: int
    count: int


TimeOp = Window | OverlapAdd | Shift | Overwrite | Interpolation | Recurrence | Positions | Excerpt
Constant = Callable[[Any], int | None]
"""Gives the value of a size or an argument, if no free size changes it."""


def time_op(node: Node, x: Node, axis: int, constant: Constant) -> TimeOp | None:
    """What `node` does along `axis` of its input `x`; None if nothing, or nothing known."""
    op, args, rank = op_name(node), arguments(node), value_of(x).dim()
    is_along = isinstance(args.get("dim"), int) and args["dim"] % rank == axis
    if op in ("cat", "concat", "concatenate"):
        return _joining(args["tensors"], x, axis, constant) if is_along else None
    if x is not next(iter(args.values()), None):
        return None
    if op in ("pad", "constant_pad_nd"):
        return _padding(args, rank - 1 - axis, constant)
    if op in ("select", "slice") and is_along:
        return _slicing(node, args, axis, constant)
    if op == "slice_scatter" and is_along and args["step"] == 1:
        start = constant(args["start"] or 0)
        return None if start is None or start < 0 else Overwrite(start)
    if op in _ACCUMULATIONS:
        return Recurrence(starts_at_zero=op == "cumsum") if is_along else None
    if op in ("gru", "lstm"):
        is_forward = axis == int(args["batch_first"]) and not args["bidirectional"]
        states = args["hx"] if op == "lstm" else [args["hx"]]
        return Recurrence(all(map(is_zero, states))) if is_forward else None
    if op in OUR_OPS and OUR_OPS[op].states:
        is_forward = axis == 1 and not args.get("reverse") and args.get("offsets") is None
        states = [args[name] for name in OUR_OPS[op].states if args[name] is not None]
        return Recurrence(all(map(is_zero, states))) if is_forward else None
    found = _sliding(op, args, axis, rank) if isinstance(value_of(node), Tensor) else None
    sizes = () if found is None else (n for key, n in vars(found).items() if key != "fill")
    return found if all(isinstance(size, int) for size in sizes) else None


def is_zero(node: Node) -> bool:
    if op_name(node) in _COPIES_OR_CASTS:
        return is_zero(node.all_input_nodes[0])
    return op_name(node) in _ZEROS


def spatial_option(args: Mapping[str, Any], name: str, place: int, default: int = 1) -> Any:
    """An option of a convolution or a pooling, which may be given once for all its axes."""
    values = args.get(name) or [default]
    return values[place if len(values) > 1 else 0]


def _joining(tensors: list[Node], x: Node, axis: int, constant: Constant) -> Shift | None:
    place = tensors.index(x)
    prefix, suffix = tuple(tensors[:place]), tuple(tensors[place + 1 :])
    sizes = [constant(value_of(each).shape[axis]) for each in (*prefix, *suffix)]
    if None in sizes:
        return None
    before = sum(size or 0 for size in sizes[:place])
    prefix, suffix = (() if all(map(is_zero, side)) else side for side in (prefix, suffix))
    return Shift(before, prefix=prefix, suffix=suffix)


def _padding(args: Mapping[str, Any], from_last: int, constant: Constant) -> Shift | None:
    ends = args["pad"][2 * from_last : 2 * from_last + 2]
    mode, value = args.get("mode", "constant"), args["value"] or 0
    if not any(ends) or mode == "circular" or isinstance(value, Node):
        return None
    before = constant(ends[0])
    return None if before is None else Shift(before, mode, value)


def _slicing(node: Node, args: Mapping[str, Any], axis: int, constant: Constant) -> TimeOp | None:
    given: Any = args["index"] if "index" in args else args["start"] or 0
    start, step = constant(given), args.get("step", 1)
    if start is None:
        length = value_of(args["self"]).shape[axis]
        from_end, from_start = (constant(value_of(given) + n) for n in (-length, length))
        if from_end is not None and from_end < 0:  # as in x[length - 1]
            start = from_end
        elif from_start is not None and from_start >= 0:  # as in x[-len(shorter):]
            start = from_start
        else:
            return None
    count = 1 if "index" in args else constant(value_of(node).shape[axis])
    if count is not None:
        is_cut_at_its_end = (
            start < 0 and not is_open(args.get("end")) and args["end"] != start + count
        )
        return Excerpt(start, count) if step == 1 and not is_cut_at_its_end else None
    if start < 0 or not isinstance(step, int):
        return None
    return Shift(-start) if step == 1 else Window(1, step, -start)


def _sliding(op: str, args: Mapping[str, Any], axis: int, rank: int) -> TimeOp | None:
    if op == "unfold" and args["dimension"] % rank == axis:
        return Window(args["size"], args["step"])
    if op == "stft" and axis == rank - 1:
        return Window(args["n_fft"], args["hop_length"] or args["n_fft"] // 4)
    if op in CONVOLUTIONS:
        return _convolution(op, args, axis, rank)
    if op == "im2col" and rank == 4 and axis >= 2:
        return _kernel(args, axis - 2)
    if op == "col2im" and rank == 3 and axis == 2:
        return _folding(args)
    spatial = SPATIAL.fullmatch(op)
    if spatial is None or (place := axis + int(spatial[1]) - rank) < 0:
        return None
    if op.startswith("max_pool"):
        return _kernel(args, place, fill=-inf)
    if op.startswith("avg_pool"):
        return _kernel(args, place)
    return None


def _kernel(args: Mapping[str, Any], place: int, fill: float = 0) -> Window:
    taps, padding = (spatial_option(args, name, place, 0) for name in ("kernel_size", "padding"))
    if not isinstance(taps, int):
        return Window(taps, taps)
    span = (taps - 1) * spatial_option(args, "dilation", place) + 1
    stride = spatial_option(args, "stride", place, taps)
    return Window(span, stride, padding, bool(padding or args.get("ceil_mode")), fill, place)


def _convolution(op: str, args: Mapping[str, Any], axis: int, rank: int) -> TimeOp | None:
    is_ours = op in OUR_OPS
    taps = value_of(args["weight"]).shape[1 if is_ours else 2 :]
    place = axis + len(taps) - rank + bool(args.get("channels_last"))
    if not 0 <= place < len(taps):
        return None
    plural = "s" if is_ours else ""
    span = (taps[place] - 1) * spatial_option(args, f"dilation{plural}", place) + 1
    stride = spatial_option(args, f"stride{plural}", place)
    if isinstance(args.get("padding"), str):
        total = span - 1 if args["padding"] == "same" else 0
        before, after = total // 2, total - total // 2
    elif is_ours:
        before, after = (spatial_option(args, "pads", p, 0) for p in (place, place + len(taps)))
    else:
        before = after = spatial_option(args, "padding", place, 0)
    if args.get("transposed"):
        return OverlapAdd(span, stride, before, place)
    return Window(span, stride, before, bool(after), place=place)


def _folding(args: Mapping[str, Any]) -> OverlapAdd | None:
    """`F.fold` into a single row or column, which is how an inverse STFT is written by hand."""
    place = int(args["output_size"][0] == 1)
    across = _kernel(args, 1 - place)
    window = _kernel(args, place)
    is_flat = args["output_size"][1 - place] == across.span == 1 and not across.padding
    if not is_flat or window.span < window.stride:
        return None
    return OverlapAdd(window.span, window.stride, window.padding, place)
