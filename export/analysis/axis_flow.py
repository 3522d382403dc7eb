"""Following one axis of the inputs, the batch or time, through PyTorch's graph.

The axis has `ITEMS` items: the rows of a batch, or the frames of a stream. Each tensor is found to
be independent of them (None), to keep them apart along one of its own axes (`Along`), or to mix
them (`Mixed`). Every size is a formula, so the result holds for all sizes and all values.
`TimeFlow` adds the ops that act along the axis in a way that a stream can carry.
"""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch.fx import Node

from ssmrt.export.analysis.calls import Formulas, arguments, op_name, value_of
from ssmrt.export.analysis.op_axes import is_repetition, separate_axes

ITEMS = sympy.Symbol("items", integer=True, positive=True)

RESHAPES = {"view", "view_copy", "_unsafe_view", "reshape", "flatten", "unflatten", "view_as"}
RESHAPES |= {"squeeze", "unsqueeze", "atleast_1d", "atleast_2d", "atleast_3d"}
FILLS = {"zeros", "ones", "full", "empty", "new_zeros", "new_ones", "new_full", "new_empty"}
FILLS |= {"zeros_like", "ones_like", "full_like", "empty_like"}
_KEEP_POSITIONS = RESHAPES | {"expand", "permute", "transpose", "_to_copy", "alias", "clone"}
_JOINS_AND_SPLITS = {"cat", "concat", "concatenate", "split", "split_with_sizes", "chunk", "slice"}
_SHAPE_ARGUMENTS = {"size", "sizes", "shape", "repeats", "dims", "output_size", "end", "N", "HxW"}
_SHAPE_ARGUMENTS |= {"split_size", "split_sizes"}


@dataclass(frozen=True)
class Along:
    """Element `e` of `axis` belongs to item `e // run % ITEMS`."""

    axis: int
    run: sympy.Expr | None
    """None if the tensor is the same all along the axis, and so fits any run."""
    is_position: bool = False
    """The values are the items' own indices, as in `x[arange(batch), last]`."""


@dataclass(frozen=True)
class Last:
    """The tensor describes a stream so far, as the final state of a scan does."""


@dataclass(frozen=True)
class Mixed:
    cause: Node


Flow = Along | Last | Mixed | None


@dataclass(frozen=True)
class Extent:
    """The one axis of a tensor whose size depends on the items: `per_item * ITEMS + extra`."""

    axis: int
    per_item: sympy.Expr
    extra: sympy.Expr


@dataclass(frozen=True)
class _Operand:
    name: str
    node: Node
    flow: Along


class AxisFlow:
    """The analysis of one graph. `formulas` gives its sizes in terms of `ITEMS`."""

    def __init__(self, graph: torch.fx.Graph, formulas: Formulas) -> None:
        self.formulas = formulas
        self.flows: dict[Node, Flow] = {}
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
        is_linear = not per_item.has(ITEMS) and sympy.cancel(extra / per_item).is_Rational
        return Extent(axes[0], per_item, extra) if is_linear else None

    def is_in_order(self, node: Node) -> bool:
        """Whether the axis holds the items once, one after another."""
        flow, extent = self.flows[node], self.extent(value_of(node))
        if not isinstance(flow, Along) or flow.is_position or extent is None:
            return False
        return flow.run is None or _equal(flow.run, extent.per_item)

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

        inputs = read_by_value(node)
        flows = [flow for each in inputs if (flow := self.flows[each]) is not None]
        if mixed := next((flow for flow in flows if isinstance(flow, Mixed)), None):
            return mixed
        if not isinstance(value, torch.Tensor | list | tuple):
            # A number that comes from a tensor's values may decide anything.
            return Mixed(node) if flows else None
        args = arguments(node)
        counted = {name for name, each in nodes_in(args) if self.counts_items(each)}
        is_filled = op in FILLS and isinstance(value, torch.Tensor) and self._has_items(value)
        is_sized = is_filled or any(map(self.counts_items, inputs))
        if not flows and not is_sized:
            return None
        if op == "slice" and takes_all(args):
            return self.flows[args["self"]]
        if not args:
            return Mixed(node)
        if not counted <= _SHAPE_ARGUMENTS | ({"start"} if op == "slice" else set()):
            return Mixed(node)

        operands = [
            _Operand(name, each, flow)
            for name, each in nodes_in(args)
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
    ) -> Along | None:
        """None if the op mixes the items."""
        op = op_name(node)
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
        if op in RESHAPES:
            return self._reshaped(first, result, extent) if first.name == "self" else None
        if op in ("repeat", "tile"):
            return replace(first.flow, axis=extent.axis)
        if all(o.flow.axis in separate_axes(node, args, o.name, o.node) for o in operands):
            is_aligned = self._is_aligned(op, args, operands)
            return self._combined(operands, extent) if is_aligned else None
        if op in _JOINS_AND_SPLITS and (kept := self._in_whole_copies(args, operands, extent)):
            return kept
        return self._repeated(op, first, extent) if is_repetition(op, args) else None

    def _created(self, op: str, args: Mapping[str, Any], extent: Extent) -> Along | None:
        """A tensor that is made from the number of items alone."""
        if op in FILLS or op in ("expand", "broadcast_to"):
            return Along(extent.axis, None)
        if op == "repeat":
            count = self.formulas.of(args["repeats"][extent.axis])
            if _equal(count, extent.per_item * ITEMS + extent.extra):
                return Along(extent.axis, None)
            return Along(extent.axis, extent.per_item) if count == ITEMS else None
        if op == "arange" and not args.get("start") and args.get("step", 1) == 1:
            return Along(0, sympy.S.One, is_position=True) if extent == Extent(0, 1, 0) else None
        return None

    def _combined(self, operands: Sequence[_Operand], extent: Extent) -> Along | None:
        """An op that keeps its operands' slices apart, if they all line up with the result's."""
        for operand in operands:
            own = self._extent_of(operand)
            if not _equal(own.extra, extent.extra) or not _equal(own.per_item, extent.per_item):
                return None
        return self._agreeing(operands, extent)

    def _agreeing(self, operands: Sequence[_Operand], extent: Extent) -> Along | None:
        runs = [operand.flow.run for operand in operands if operand.flow.run is not None]
        if not all(_equal(run, runs[0]) for run in runs):
            return None
        return Along(extent.axis, runs[0] if runs else None, operands[0].flow.is_position)

    def _is_aligned(self, op: str, args: Mapping[str, Any], operands: Sequence[_Operand]) -> bool:
        """`gather` and `scatter` pair their tensors by position, even those of other sizes."""
        if op != "gather" and not op.startswith("scatter"):
            return True
        (first, *others), rank = operands, value_of(args["self"]).dim()
        if op == "gather" and not others and first.flow.axis == args["dim"] % rank:
            return True
        tensors = [each for _, each in nodes_in(args) if is_tensor(each)]
        return len(operands) == len(tensors) and len({o.flow.axis for o in operands}) == 1

    def _reshaped(self, operand: _Operand, result: torch.Tensor, extent: Extent) -> Along | None:
        flow, before = operand.flow, self._extent_of(operand)
        if not flow.axis and before == extent:  # the rest has as many elements, whatever its sizes
            return flow
        old = sympy.Mul(*self.formulas.shape(value_of(operand.node))[flow.axis + 1 :])
        new = sympy.Mul(*self.formulas.shape(result)[extent.axis + 1 :])
        if _equal(old, new) and replace(before, axis=extent.axis) == extent:
            return replace(flow, axis=extent.axis)
        for run in (before.per_item, 1) if flow.run is None else (flow.run,):
            run = sympy.cancel(run * old / new)
            has_whole_ends = _divides(extent.per_item, run * extent.extra)
            if _divides(1, run) and _divides(run, extent.per_item) and has_whole_ends:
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

    def _repeated(self, op: str, operand: _Operand, extent: Extent) -> Along | None:
        """Each element becomes a run of its own, as in upsampling."""
        flow, before = operand.flow, self._extent_of(operand)
        growth = sympy.cancel(extent.per_item / before.per_item)
        if not growth.is_Integer or not _equal(extent.extra, growth * before.extra):
            return None
        if flow.run is None:
            return Along(extent.axis, extent.per_item if op == "pixel_shuffle" else None)
        return Along(extent.axis, flow.run * growth)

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

    def _extent_of(self, operand: _Operand) -> Extent:
        extent = self.extent(value_of(operand.node))
        assert extent is not None
        return extent

    def _has_items(self, tensor: torch.Tensor) -> bool:
        return any(size.has(ITEMS) for size in self.formulas.shape(tensor))

    def counts_items(self, node: Node) -> bool:
        is_number = isinstance(value_of(node), torch.SymInt | torch.SymFloat | torch.SymBool)
        return is_number and self.formulas.of(node).has(ITEMS)


def read_by_value(node: Node) -> list[Node]:
    """The inputs of `node`, without the tensors of which it reads only the shape or the type."""
    reads_shape = op_name(node) in (*FILLS, "sym_size", "sym_numel")
    return [each for each in node.all_input_nodes if not (reads_shape and is_tensor(each))]


def nodes_in(args: Mapping[str, Any]) -> Iterator[tuple[str, Node]]:
    for name, value in args.items():
        for each in value if isinstance(value, list | tuple) else (value,):
            if isinstance(each, Node):
                yield name, each


def takes_all(args: Mapping[str, Any]) -> bool:
    return not args["start"] and is_open(args["end"]) and args["step"] == 1


def is_open(end: object) -> bool:
    return end is None or (isinstance(end, int) and end >= 2**62)


def is_tensor(node: Node) -> bool:
    return isinstance(value_of(node), torch.Tensor)


def _equal(first: sympy.Expr, second: sympy.Expr) -> bool:
    return bool(first == second or sympy.expand(first - second) == 0)


def _divides(divisor: sympy.Expr | int, number: sympy.Expr) -> bool:
    return bool(sympy.cancel(number / divisor).is_integer)
