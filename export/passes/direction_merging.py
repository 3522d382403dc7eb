"""Join Mamba-1 scans whose outputs are summed into one `DirectionalScan`.

Their causal convolutions become one `DirectionalConv1d`, their x projections one matrix product,
and their dt projections an input of the scan. A layer of Vim or VMamba is then three nodes or two.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import CommonSubexpressionEliminationPass

from ssmrt.custom_ops import directional_scan
from ssmrt.custom_ops.core.orders import MOST_DIRECTIONS, REVERSED
from ssmrt.export.passes.causal_convs import causal_filter
from ssmrt.export.passes.editing import (
    OUR,
    Attribute,
    constant,
    insert,
    insert_constant,
    kind,
    made_by,
    named_input,
    nodes_of,
    only_reader,
    readers,
    replace,
    set_attributes,
    shape_of,
    source,
)
from ssmrt.export.passes.projections import Projection, projection_of, rows_of, views_of
from ssmrt.export.passes.regions import RESHAPES
from ssmrt.export.passes.sizes import is_equal, same_shape

_SELECTIVE, _DIRECTIONAL = OUR + "SelectiveScan", OUR + "DirectionalScan"
_MOST_RANK = 64  # of a dt projection that the GPU's kernels hold
_ALIGNMENT = 8  # of a projection's rows, in elements


@dataclass(frozen=True)
class _Direction:
    node: ir.Node
    order: int
    x: ir.Value
    z: ir.Value | None
    A: NDArray[Any]
    D: NDArray[Any]
    dt_bias: NDArray[Any]
    dt_weight: NDArray[Any] | None
    """(channels, rank)."""
    selections: tuple[ir.Value, ir.Value, ir.Value]
    """B, C, and dt before its projection."""

    @property
    def signature(self) -> tuple[object, ...]:
        """What directions must have in common to be merged."""
        rank = None if self.dt_weight is None else self.dt_weight.shape
        softplus = self.node.attributes.get_int("dt_softplus", 1)
        return self.z, self.A.shape, rank, softplus, self.node.outputs[0].dtype

    @property
    def projections(self) -> list[Projection] | None:
        """Those of `selections`, if each is a linear function of x."""
        found = [projection_of(value) for value in self.selections]
        own = [each for each in found if each is not None and rows_of(each.x) is self.x]
        return own if len(own) == len(found) else None


def merge_directions(model: ir.Model) -> None:
    if any(_terms(add.outputs[0]) for add in nodes_of(model, "Add")):
        CommonSubexpressionEliminationPass()(model)  # each direction may have its own view of z
    # The last sum comes first, so that it takes every direction. A lone one still takes its dt.
    for node in nodes_of(model, "Add", _DIRECTIONAL)[::-1]:
        if node.graph is None or not (scans := _terms(node.outputs[0])):
            continue
        directions = [found for scan in scans if (found := _direction(scan))]
        if len(directions) == len(scans) <= MOST_DIRECTIONS and _can_merge(directions):
            _merge(directions, node)


def _terms(total: ir.Value) -> list[ir.Node] | None:
    """The scans of which `total` is the sum, if nothing else reads their outputs."""
    if scan := made_by(total, _SELECTIVE, _DIRECTIONAL):
        return [scan] if total is scan.outputs[0] else None
    node = made_by(total, "Add", "Cast", *RESHAPES)
    if node is None or total.dtype is None or not total.dtype.is_floating_point():
        return None
    found: list[ir.Node] = []
    for index in range(2 if kind(node) == "Add" else 1):
        term = source(node, index)
        is_whole = kind(node) != "Add" or same_shape(term, total)
        if len(term.uses()) > 1 or not readers(term) or not is_whole or not (scans := _terms(term)):
            return None
        found += scans
    return found


def _direction(scan: ir.Node) -> _Direction | None:
    x, dt, _, B, C = (source(scan, index) for index in range(5))
    if kind(scan) == _SELECTIVE:
        is_plain = not any(scan.inputs[8:]) and readers(scan.outputs[1]) == []
        is_plain = is_plain and B.shape is not None and B.shape[-2] == 1
        orders = [REVERSED * scan.attributes.get_int("reverse", 0)] if is_plain else []
    else:
        orders = (
            [] if named_input(scan, "dt_weight") else [*scan.attributes.get_ints("orders", [0])]
        )
    A = constant(named_input(scan, "A"))
    if len(orders) != 1 or A is None or any(value.shape is None for value in (x, dt, B, C)):
        return None
    D, bias = (
        constant(value) if (value := named_input(scan, name)) else np.zeros(len(A), np.float32)
        for name in ("D", "dt_bias")
    )
    if D is None or bias is None:
        return None
    weight, low_rank = None, projection_of(dt)
    if low_rank and len(low_rank.weight) <= _MOST_RANK and rows_of(low_rank.x) is not rows_of(x):
        dt, weight, bias = low_rank.x, low_rank.weight.T, bias + low_rank.bias.astype(np.float32)
    z = named_input(scan, "z")
    return _Direction(scan, orders[0], rows_of(x), z and rows_of(z), A, D, bias, weight, (B, C, dt))


def _can_merge(directions: Sequence[_Direction]) -> bool:
    """Not if that would take a copy of every direction's x or dt."""
    first, shapes = directions[0], [shape_of(source(each.node))[:-1] for each in directions]
    grid = max(shapes, key=len)
    is_alike = all(each.signature == first.signature for each in directions)
    for shape in shapes:  # the sum makes their tokens equally many
        sizes = shape if len(shape) == len(grid) else shape[:1]
        is_alike = is_alike and all(map(is_equal, sizes, grid))
    if not is_alike or all(each.x is first.x for each in directions):
        return is_alike and (first.dt_weight is not None or _are_projected(directions))
    convs = [each.x.producer() for each in directions]
    filters = [found for conv in convs if conv and (found := causal_filter(conv, last=True))]
    if len(filters) < len(directions) or not _are_projected(directions):
        return False
    inputs = [source(conv) for conv in convs if conv]
    has_own_tokens = all(
        same_shape(x, source(each.node)) for x, each in zip(inputs, directions, strict=True)
    )
    kinds = {
        (f.weight.shape, f.activation, rows_of(x)) for f, x in zip(filters, inputs, strict=True)
    }
    return has_own_tokens and len(kinds) == 1


def _are_projected(directions: Sequence[_Direction]) -> bool:
    found = [each.projections or [] for each in directions]
    return all(found) and len({each.weight.dtype for own in found for each in own}) == 1


def _merge(directions: Sequence[_Direction], total: ir.Node) -> None:
    lead = max(directions, key=lambda each: len(shape_of(source(each.node))))
    path = list(_path(lead.node.outputs[0], total))
    builder = _Builder(directions, lead, total)
    x = builder.x()
    selections, dtype = builder.selections(x), path[0].dtype
    # Code that upcasts for the scan and downcasts its result gets the same from 16-bit tensors.
    narrow = {x.dtype, *(value.dtype for value in selections), lead.z.dtype if lead.z else x.dtype}
    after = [*path, *_views_after(path[-1])]
    downcast = next((value for value in after if value.dtype != dtype), None)
    if downcast is not None and downcast.dtype is not None and narrow == {downcast.dtype}:
        dtype = downcast.dtype
        for value in after[: after.index(downcast)]:
            value.dtype = dtype
            if cast := made_by(value, "Cast"):
                set_attributes(cast, to=int(downcast.dtype))
    y = builder.scan(x, selections, dtype)

    # The lead's way to the sum stays, with its reshapes and casts, and the other terms go.
    for before, value in [*pairwise(path)][::-1]:
        if made_by(value, "Add"):
            replace(value, before)
    replace(path[0], y)
    assert y.graph is not None
    y.graph.sort()


def _path(y: ir.Value, total: ir.Node) -> Iterator[ir.Value]:
    yield y
    while y.producer() is not total:
        yield (y := y.consumers()[0].outputs[0])


def _views_after(value: ir.Value) -> Iterator[ir.Value]:
    while node := only_reader(value, "Cast", "Transpose", *RESHAPES):
        yield (value := node.outputs[0])


class _Builder:
    """Makes the merged nodes, on tensors whose token axes are those of the `lead` direction."""

    def __init__(self, directions: Sequence[_Direction], lead: _Direction, before: ir.Node) -> None:
        self._directions, self._lead, self._before = directions, lead, before
        self._tokens = shape_of(source(lead.node))[:-1]
        self._is_shared = all(each.x is lead.x for each in directions)
        conv = None if self._is_shared else lead.x.producer()
        # The earliest view with these axes, so that reading its shape keeps no other node alive.
        self._like = [v for v in views_of(source(conv or lead.node)) if self._has_tokens(v)][-1]

    def x(self) -> ir.Value:
        if self._is_shared:
            return self._shaped(source(self._lead.node))
        convs = [conv for each in self._directions if (conv := each.x.producer())]
        filters = [found for conv in convs if (found := causal_filter(conv))]
        weight = np.concatenate([each.weight for each in filters])
        bias = np.concatenate([each.bias for each in filters])
        options: dict[str, Attribute] = {
            "orders": [each.order for each in filters],
            "activation": filters[0].activation,
        }
        x = self._cast(self._like, self._lead.x.dtype)
        inputs = [x, self._constant(weight), self._constant(bias)]
        return self._emit(OUR + "DirectionalConv1d", inputs, len(bias), options)

    def selections(self, x: ir.Value) -> list[ir.Value]:
        """B, C and dt of all directions. dt comes last, which lets quantisation leave it out."""
        if not _are_projected(self._directions):
            by_kind = zip(*(each.selections for each in self._directions), strict=True)
            return [self._joined(values) for values in by_kind]
        count, channels = len(self._directions), len(self._lead.A)
        own = [each.projections or [] for each in self._directions]
        blocks, biases = [], []
        for selection, index in np.ndindex(3, count):
            weight, bias = own[index][selection].weight, own[index][selection].bias
            rows = (0, 0) if self._is_shared else (index * channels, (count - 1 - index) * channels)
            extra = self._padding(len(bias)) if selection == 2 else 0
            blocks.append(np.pad(weight, (rows, (0, extra))))
            biases.append(np.pad(bias, (0, extra)))
        ends = np.cumsum([len(bias) for bias in biases])[count - 1 :: count].tolist()
        extra = -ends[-1] % _ALIGNMENT
        weight = np.pad(np.concatenate(blocks, 1), ((0, 0), (0, extra)))
        bias = np.pad(np.concatenate(biases), (0, extra))
        x = self._cast(x, own[0][0].x.dtype)
        y = self._emit("MatMul", [x, self._constant(weight)], len(bias))
        if bias.any():
            y = self._emit("Add", [y, self._constant(bias)], len(bias))
        return [
            self._emit("Slice", [y, *(self._constant([n]) for n in (start, end, -1))], end - start)
            for start, end in pairwise([0, *ends])
        ]

    def scan(
        self, x: ir.Value, selections: Sequence[ir.Value], dtype: ir.DataType | None
    ) -> ir.Value:
        lead, directions = self._lead, self._directions
        tensors = dict(zip(("x", "B", "C", "dt"), (x, *selections), strict=True))
        tensors |= {"z": self._shaped(z)} if (z := named_input(lead.node, "z")) else {}
        inputs = {name: self._cast(value, dtype) for name, value in tensors.items()}
        for name in ("A", "D", "dt_bias"):
            inputs[name] = self._constant(np.concatenate([getattr(d, name) for d in directions]))
        if weights := [each.dt_weight for each in directions if each.dt_weight is not None]:
            weight = np.concatenate(weights).astype(np.float32)
            extra = self._padding(weight.shape[1])
            inputs["dt_weight"] = self._constant(np.pad(weight, ((0, 0), (0, extra))))
        options: dict[str, Attribute] = {
            "orders": [each.order for each in directions],
            "dt_softplus": lead.node.attributes.get_int("dt_softplus", 1),
        }
        operands = [inputs.get(name) for name in directional_scan.inputs]
        return self._emit(_DIRECTIONAL, operands, len(lead.A), options)

    def _padding(self, rank: int) -> int:
        """A GPU loads a low-rank dt in vectors of 16 bytes, or in pairs for a state of one."""
        weight = self._lead.dt_weight
        if weight is None or not _are_projected(self._directions):
            return 0
        return -rank % (2 if self._lead.A.shape[1] == 1 else 16 // weight.itemsize)

    def _joined(self, values: Sequence[ir.Value]) -> ir.Value:
        dtype = self._lead.node.outputs[0].dtype
        pieces = [self._cast(self._shaped(value), dtype) for value in values]
        width = sum(shape_of(piece)[-1] for piece in pieces)
        return self._emit("Concat", pieces, width, {"axis": -1}) if pieces[1:] else pieces[0]

    def _has_tokens(self, value: ir.Value) -> bool:
        sizes = shape_of(value)[:-1]
        return len(sizes) == len(self._tokens) and all(map(is_equal, sizes, self._tokens))

    def _shaped(self, value: ir.Value) -> ir.Value:
        """The earliest view of `value` with the token axes, in its narrowest type."""
        views = [*views_of(value)]
        value = views[-1]
        if found := [v for v in views if self._has_tokens(v) and v.dtype == value.dtype]:
            return found[-1]
        width, rank, int64 = shape_of(value)[-1], len(self._tokens), ir.DataType.INT64
        assert isinstance(width, int)
        tokens = insert(self._before, "Shape", [self._like], {"end": -1}, shape=[rank], dtype=int64)
        sizes = [tokens, self._constant([width])]
        shape = insert(self._before, "Concat", sizes, {"axis": 0}, shape=[rank + 1])
        return self._emit("Reshape", [value, shape], width, {"allowzero": 1})

    def _cast(self, value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        if dtype is None or value.dtype == dtype:
            return value
        options = {"to": int(dtype)}
        return insert(self._before, "Cast", [value], options, shape=shape_of(value), dtype=dtype)

    def _constant(self, values: NDArray[Any] | Sequence[int]) -> ir.Value:
        return insert_constant(self._before, values)

    def _emit(
        self,
        op: str,
        inputs: Sequence[ir.Value | None],
        width: int | ir.SymbolicDim,
        attributes: dict[str, Attribute] | None = None,
    ) -> ir.Value:
        return insert(self._before, op, inputs, attributes, shape=[*self._tokens, width])
