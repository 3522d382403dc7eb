"""Following one axis of the inputs, the batch or time, through PyTorch's graph.

The axis has `ITEMS` items: the rows of a batch, or the frames of a stream. Each tensor is found to
be independent of them (None), to keep them apart along one of its own axes (`Along`), to depend on
the last alone (`Last`), or to mix them (`Mixed`). Every size is a formula, so the result holds for
all sizes and all values.
"""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch.fx import Node

from ssmrt.export.analysis.calls import Formulas, arguments, op_name, value_of
from ssmrt.export.analysis.op_axes import OUR_OPS, repeats_along, separate_axes, window_along

ITEMS = sympy.Symbol("items", integer=True, positive=True)

_RESHAPES = {"view", "view_copy", "_unsafe_view", "reshape", "flatten", "unflatten", "view_as"}
_RESHAPES |= {"squeeze", "unsqueeze", "atleast_1d", "atleast_2d", "atleast_3d"}
_FILLS = {"zeros", "ones", "full", "empty", "new_zeros", "new_ones", "new_full", "new_empty"}
_FILLS |= {"zeros_like", "ones_like", "full_like", "empty_like"}
_KEEP_POSITIONS = _RESHAPES | {"expand", "permute", "transpose", "_to_copy", "alias", "clone"}
_JOINS_AND_SPLITS = {"cat", "concat", "concatenate", "split", "split_with_sizes", "chunk", "slice"}
_SHAPE_ARGUMENTS = {"size", "sizes", "shape", "repeats", "dims", "output_size", "end", "N", "HxW"}
_SHAPE_ARGUMENTS |= {"split_size", "split_sizes"}


@dataclass(frozen=True)
class Along:
    """Element `e` of `axis` belongs to item `e // run % ITEMS`, and depends on no later item.

    It depends on no earlier one either, unless an op that looks back came before it.
    """

    axis: int
    run: sympy.Expr | None
    """None if the tensor is the same all along the axis, and so fits any run."""
    history: int = 0
    """Padding makes an axis longer than its items. So many of the extra elements came from
    padding at the start, which a stream fills from the piece before."""
    is_position: bool = False
    """The values are the items' own indices, as in `x[arange(batch), last]`."""


@dataclass(frozen=True)
class Last:
    pass


@dataclass(frozen=True)
class Mixed:
    cause: Node


Flow = Along | Last | Mixed | None


@dataclass(frozen=True)
class Extent:
    """The one axis of a tensor whose size depends on the items: `per_item * ITEMS + extra`."""

    axis: int
    per_item: sympy.Expr
    extra: int


@dataclass(frozen=True)
class _Operand:
    name: str
    node: Node
    flow: Along


class AxisFlow:
    """The analysis of one graph. `sizes` gives PyTorch's symbols in terms of `ITEMS`."""

    def __init__(self, graph: torch.fx.Graph, sizes: Mapping[sympy.Symbol, sympy.Expr]) -> None:
        self.formulas = Formulas(sizes)
        self.flows: dict[Node, Flow] = {}
        self.looking_back: list[Node] = []
        """The scans along the axis, and the ops that pad its start."""
        self._results: dict[Node, list[Flow]] = {}
        for node in graph.nodes:
            self.flows[node] = self._flow_of(node)

    def extent(self, tensor: torch.Tensor) -> Extent | None:
        shape = self.formulas.shape(tensor)
        axes = [axis for axis, size in enumerate(shape) if size.has(ITEMS)]
        if len(axes) != 1:
            return None
        size = sympy.expand(shape[axes[0]])
        extra, rest = size.as_independent(ITEMS, as_Add=True)
        per_item = sympy.cancel(rest / ITEMS)
        is_linear = not per_item.has(ITEMS) and extra.is_Integer and extra >= 0
        return Extent(axes[0], per_item, int(extra)) if is_linear else None

    def is_in_order(self, node: Node) -> bool:
        """Whether the axis holds the items once, one after another, and nothing else."""
        flow, extent = self.flows[node], self.extent(value_of(node))
        if not isinstance(flow, Along) or flow.is_position or extent is None:
            return False
        return not extent.extra and (flow.run is None or _equal(flow.run, extent.per_item))

    def _flow_of(self, node: Node) -> Flow:
        value, op = value_of(node), op_name(node)
        if node.op == "placeholder" and isinstance(value, torch.Tensor) and self._has_items(value):
            extent = self.extent(value)
            is_whole = extent is not None and not extent.extra
            return Along(extent.axis, extent.per_item) if extent and is_whole else Mixed(node)
        if node.op != "call_function":
            return None
        if node.target is operator.getitem and node.args[0] in self._results:
            source, index = node.args
            assert isinstance(source, Node) and isinstance(index, int)
            return self._results[source][index]

        reads_shape = op in _FILLS or op in ("sym_size", "sym_numel")
        inputs = [n for n in node.all_input_nodes if not (reads_shape and _is_tensor(n))]
        flows = [flow for each in inputs if (flow := self.flows[each]) is not None]
        if mixed := next((flow for flow in flows if isinstance(flow, Mixed)), None):
            return mixed
        if not isinstance(value, torch.Tensor | list | tuple):
            # A number that comes from a tensor's values may decide anything.
            return Mixed(node) if flows else None
        args = arguments(node)
        counted = {name for name, each in _nodes_in(args) if self._counts_items(each)}
        is_filled = op in _FILLS and isinstance(value, torch.Tensor) and self._has_items(value)
        is_sized = is_filled or any(map(self._counts_items, inputs))
        if not flows and not is_sized:
            return None
        if op == "slice" and _takes_all(args):
            return self.flows[args["self"]]
        if op in ("select", "slice") and self._takes_last(args):
            return Last()
        if flows and all(isinstance(flow, Last) for flow in flows):
            return Last() if counted <= _SHAPE_ARGUMENTS - {"end"} else Mixed(node)
        if not args or any(isinstance(flow, Last) for flow in flows):
            return Mixed(node)
        if not counted <= _SHAPE_ARGUMENTS | ({"start"} if op == "slice" else set()):
            return Mixed(node)

        operands = [
            _Operand(name, each, flow)
            for name, each in _nodes_in(args)
            if each in inputs and isinstance(flow := self.flows[each], Along)
        ]
        if isinstance(value, torch.Tensor):
            return self._result(node, args, operands, value) or Mixed(node)
        self._results[node] = [
            self._result(node, args, operands, each) or Mixed(node) for each in value
        ]
        return next((flow for flow in self._results[node] if flow), None)

    def _result(
        self, node: Node, args: Mapping[str, Any], operands: Sequence[_Operand], result: Any
    ) -> Along | Last | None:
        """None if the op mixes the items."""
        op = op_name(node)
        if operands and op in OUR_OPS and OUR_OPS[op].states and operands[0].flow.axis == 1:
            return self._scanned(node, args, operands, result)
        extent = self.extent(result) if isinstance(result, torch.Tensor) else None
        if extent is None:
            return None
        if not operands:
            return self._created(op, args, extent)
        first = operands[0]
        if op in ("index", "_unsafe_index", "index_put", "_unsafe_index_put"):
            return self._indexed(op, args, operands, extent)
        if any(operand.flow.is_position for operand in operands) and op not in _KEEP_POSITIONS:
            return None
        if op in _RESHAPES:
            return self._reshaped(first, result, extent) if first.name == "self" else None
        if op in ("repeat", "tile"):
            is_whole = not extent.extra and not self._extent_of(first).extra
            return replace(first.flow, axis=extent.axis) if is_whole else None
        if all(o.flow.axis in separate_axes(node, args, o.name, o.node) for o in operands):
            is_aligned = self._is_aligned(op, args, operands)
            return self._combined(operands, extent) if is_aligned else None
        if op in _JOINS_AND_SPLITS and (kept := self._in_whole_copies(args, operands, extent)):
            return kept
        if len(operands) > 1 or first.name != next(iter(args)):
            return None
        return self._resampled(node, args, first, extent)

    def _created(self, op: str, args: Mapping[str, Any], extent: Extent) -> Along | None:
        """A tensor that is made from the number of items alone."""
        if extent.extra:
            return None
        if op in _FILLS or op in ("expand", "broadcast_to"):
            return Along(extent.axis, None)
        if op == "repeat" and self.formulas.of(args["repeats"][extent.axis]) == ITEMS:
            return Along(extent.axis, extent.per_item)
        if op == "arange" and not args.get("start") and args.get("step", 1) == 1:
            return Along(0, sympy.S.One, is_position=True) if extent.per_item == 1 else None
        return None

    def _combined(self, operands: Sequence[_Operand], extent: Extent) -> Along | None:
        """An op that keeps its operands' slices apart, if they all line up with the result's."""
        for operand in operands:
            own = self._extent_of(operand)
            if own.extra != extent.extra or not _equal(own.per_item, extent.per_item):
                return None
        return self._agreeing(operands, extent)

    def _agreeing(self, operands: Sequence[_Operand], extent: Extent) -> Along | None:
        runs = [operand.flow.run for operand in operands if operand.flow.run is not None]
        if not all(_equal(run, runs[0]) for run in runs):
            return None
        history = min(operand.flow.history for operand in operands)
        return Along(extent.axis, runs[0] if runs else None, history, operands[0].flow.is_position)

    def _is_aligned(self, op: str, args: Mapping[str, Any], operands: Sequence[_Operand]) -> bool:
        """`gather` and `scatter` pair their tensors by position, even those of other sizes."""
        if op != "gather" and not op.startswith("scatter"):
            return True
        (first, *others), rank = operands, value_of(args["self"]).dim()
        if op == "gather" and not others and first.flow.axis == args["dim"] % rank:
            return True
        tensors = [each for _, each in _nodes_in(args) if _is_tensor(each)]
        return len(operands) == len(tensors) and len({o.flow.axis for o in operands}) == 1

    def _reshaped(self, operand: _Operand, result: torch.Tensor, extent: Extent) -> Along | None:
        flow, before = operand.flow, self._extent_of(operand)
        if not flow.axis and before == extent:  # the rest has as many elements, whatever its sizes
            return flow
        old = sympy.Mul(*self.formulas.shape(value_of(operand.node))[flow.axis + 1 :])
        new = sympy.Mul(*self.formulas.shape(result)[extent.axis + 1 :])
        if _equal(old, new) and replace(before, axis=extent.axis) == extent:
            return replace(flow, axis=extent.axis)
        if before.extra or extent.extra:
            return None
        for run in (before.per_item, 1) if flow.run is None else (flow.run,):
            run = sympy.cancel(run * old / new)
            if _divides(1, run) and _divides(run, extent.per_item):
                return replace(flow, axis=extent.axis, run=run)
        return None

    def _in_whole_copies(
        self, args: Mapping[str, Any], operands: Sequence[_Operand], extent: Extent
    ) -> Along | None:
        """Joining or cutting the axis only where the items start again, as in `cat([a, b])`."""
        flow = self._agreeing(operands, extent)
        if flow is None or flow.run is None or len(operands) < len(args.get("tensors", ())):
            return None
        sizes = [args.get("start") or 0, args.get("split_size") or 0, *args.get("split_sizes", ())]
        extents = [extent, *map(self._extent_of, operands)]
        is_whole = all(not e.extra and _divides(flow.run, e.per_item) for e in extents)
        is_cut_between = all(_divides(flow.run * ITEMS, self.formulas.of(size)) for size in sizes)
        is_one_axis = all(each.axis == extent.axis for each in extents)
        is_dense = args.get("step", 1) == 1
        return flow if is_whole and is_cut_between and is_one_axis and is_dense else None

    def _resampled(
        self, node: Node, args: Mapping[str, Any], operand: _Operand, extent: Extent
    ) -> Along | None:
        """Convolutions, pooling, padding, slices and upsampling along the axis."""
        flow, before = operand.flow, self._extent_of(operand)
        run = before.per_item if flow.run is None else flow.run
        growth = sympy.cancel(extent.per_item / before.per_item)
        if repeats_along(node, args, flow.axis):
            is_whole = growth.is_Integer and not before.extra and not extent.extra
            return Along(extent.axis, run * growth) if is_whole else None
        window = window_along(node, args, flow.axis)
        if window is None or growth * window.stride != 1 or not _divides(window.stride, run):
            return None
        if (window.padding or extent.extra) and not _equal(run, before.per_item):
            return None
        if window.padding and before.extra:
            return None
        history = (flow.history + window.padding - window.span) // window.stride + 1
        if history < 0:  # the last output of a piece would need the next piece
            return None
        if window.padding:
            self.looking_back.append(node)
        return Along(extent.axis, run / window.stride, min(history, extent.extra))

    def _scanned(
        self, node: Node, args: Mapping[str, Any], operands: Sequence[_Operand], result: Any
    ) -> Along | Last | None:
        """One of our stateful ops, with the items as its tokens."""
        per_token = OUR_OPS[op_name(node)].row_axes
        is_over_items = all(
            o.name in per_token and o.flow.axis == 1 and self.is_in_order(o.node) for o in operands
        )
        if not is_over_items or args.get("reverse") or args.get("offsets") is not None:
            return None
        if result is not value_of(node)[0]:
            return Last()
        self.looking_back.append(node)
        return Along(1, self._extent_of(operands[0]).per_item)

    def _indexed(
        self, op: str, args: Mapping[str, Any], operands: Sequence[_Operand], extent: Extent
    ) -> Along | None:
        """`x[indices]` and `x[indices] = values`."""
        indices, is_write = list(args["indices"]), "put" in op
        if any(index is not None and value_of(index).dtype == torch.bool for index in indices):
            is_masked_fill = is_write and len(indices) == 1 and not value_of(args["values"]).dim()
            return self._combined(operands, extent) if is_masked_fill else None
        source = next((o.flow for o in operands if o.name == "self"), None)
        own = indices[source.axis] if source and source.axis < len(indices) else None
        positions = [o.node for o in operands if o.flow.is_position]
        if positions != ([] if own is None else [own]):
            return None
        if own is None and is_write and any(o.name == "indices" for o in operands):
            return None
        tracked = [replace(o, flow=replace(o.flow, is_position=False)) for o in operands]
        if is_write and own is not None:  # indices that broadcast to a square would cross the items
            ends = {value_of(o.node).dim() - o.flow.axis for o in operands if o.name != "self"}
            return self._combined(tracked, extent) if len(ends) == 1 else None
        return self._combined(tracked, extent)

    def _takes_last(self, args: Mapping[str, Any]) -> bool:
        x = args["self"]
        flow, shape = self.flows[x], self.formulas.shape(value_of(x))
        if not isinstance(flow, Along) or flow.axis != args["dim"] % len(shape):
            return False
        start, end = args.get("index", args.get("start")), args.get("end")
        is_last = start is not None and self.formulas.of(start) in (-1, shape[flow.axis] - 1)
        return is_last and _is_open(end) and self.is_in_order(x)

    def _extent_of(self, operand: _Operand) -> Extent:
        extent = self.extent(value_of(operand.node))
        assert extent is not None
        return extent

    def _has_items(self, tensor: torch.Tensor) -> bool:
        return any(size.has(ITEMS) for size in self.formulas.shape(tensor))

    def _counts_items(self, node: Node) -> bool:
        is_number = isinstance(value_of(node), torch.SymInt | torch.SymFloat | torch.SymBool)
        return is_number and self.formulas.of(node).has(ITEMS)


def _nodes_in(args: Mapping[str, Any]) -> Iterator[tuple[str, Node]]:
    for name, value in args.items():
        for each in value if isinstance(value, list | tuple) else (value,):
            if isinstance(each, Node):
                yield name, each


def _takes_all(args: Mapping[str, Any]) -> bool:
    return not args["start"] and _is_open(args["end"]) and args["step"] == 1


def _is_open(end: object) -> bool:
    return end is None or (isinstance(end, int) and end >= 2**62)


def _is_tensor(node: Node) -> bool:
    return isinstance(value_of(node), torch.Tensor)


def _equal(first: sympy.Expr, second: sympy.Expr) -> bool:
    return bool(first == second or sympy.expand(first - second) == 0)


def _divides(divisor: sympy.Expr | int, number: sympy.Expr) -> bool:
    return bool(sympy.cancel(number / divisor).is_integer)
