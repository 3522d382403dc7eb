"""Give each direction of a scan a node of its own, which reads the tokens where they lie.

Research code scans an image in several orders by copying it into each, stacking the copies as
groups or along the batch, and undoing all that afterwards. This pass starts at the flips and
transposes before a scan, and follows their results until every token is back in its place. It then
builds those last tensors anew from channels-last parts. A region that it cannot follow to its end
is left as it is. `direction_merging` joins the directions again.
"""

import itertools
from collections.abc import Sequence
from contextlib import suppress

import onnx_ir as ir

from ssmrt.custom_ops.core.orders import REVERSED
from ssmrt.export.passes.editing import (
    Size,
    has_shapes,
    is_folded,
    kind,
    nodes_of,
    replace,
    shape_of,
    source,
)
from ssmrt.export.passes.flip_removal import flipped_axes
from ssmrt.export.passes.sizes import is_equal, product
from ssmrt.export.passes.token_orders.layers import COMBINATIONS, LAYERS, SCANS
from ssmrt.export.passes.token_orders.layout import Layout, NotFollowedError, require, size_of
from ssmrt.export.passes.token_orders.movement import MOVEMENT, token_inputs
from ssmrt.export.passes.token_orders.parts import Parts

_RULES = MOVEMENT | COMBINATIONS | LAYERS | SCANS
_WAYS_TO_PLACE_TOKENS = 3  # as many as (batch, n, n, n) and (batch, n * n, n, n) leave open


def unstack_directions(model: ir.Model) -> None:
    for scan in nodes_of(model, *SCANS):
        if scan.graph is None or len(shape_of(source(scan))) < 3:
            continue
        length = shape_of(source(scan))[1]
        seeds = _reorderings_before(scan, length)
        for way in range(_WAYS_TO_PLACE_TOKENS if isinstance(length, int) else 1) if seeds else ():
            with suppress(NotFollowedError):
                _Region(model.graph, Parts(length, way), seeds).rewrite()
                break


def _data(node: ir.Node) -> list[ir.Value | None]:
    """The inputs that may hold tokens, with None for the others."""
    given = token_inputs(node) if kind(node) in MOVEMENT else node.inputs
    return [value if _is_computed(value) else None for value in given]


def _is_computed(value: ir.Value | None) -> bool:
    return value is not None and not is_folded(value)


def _reorderings_before(scan: ir.Node, length: Size) -> set[ir.Node]:
    """Those between `scan` and the residual stream or the scan before it."""
    seen, pending = {scan}, [scan]
    while pending:
        for value in filter(None, _data(pending.pop())):
            node = value.producer()
            if node is None or node in seen or kind(node) not in _RULES or kind(node) in SCANS:
                continue
            is_residual = kind(node) == "Add" and all(_data(node))
            is_spatial = kind(node).endswith("Conv") and len(node.outputs[0].shape or ()) > 3
            if not is_residual and not is_spatial:
                seen.add(node)
                pending.append(node)
    return {node for node in seen if _reorders(node, length)}


def _reorders(node: ir.Node, length: Size) -> bool:
    if kind(node) != "Transpose" or not has_shapes(node):
        return bool(flipped_axes(node))
    shape = shape_of(source(node))
    return any(
        a == b + 1 and 1 not in (shape[a], shape[b]) and is_equal(product(shape[b : a + 1]), length)
        for a, b in itertools.combinations(node.attributes.get_ints("perm", ()), 2)
    )


class _Region:
    def __init__(self, graph: ir.Graph, parts: Parts, seeds: set[ir.Node]) -> None:
        self._graph, self._parts = graph, parts
        self._outside: dict[ir.Value, Layout] = {}
        self._inside: dict[ir.Value, Layout] = {}
        """The values that depend on a seed."""
        self._nodes: set[ir.Node] = set()
        for node in graph:
            if node in seeds or any(value in self._inside for value in node.inputs):
                self._visit(node, node in seeds)

    def rewrite(self) -> None:
        parts = self._parts
        # A single flip is left to `flip_removal`, which keeps the scan and its state.
        require(any(each not in ([0], [REVERSED]) for each in parts.scan_orders))
        known = {v: x for v, x in (self._outside | self._inside).items() if v not in parts.roots}
        shapes = [node for value in known for node in value.consumers() if kind(node) == "Shape"]
        exits = [value for value in self._inside if self._leaves(value)]
        require(all(self._inside[value].is_settled for value in exits))
        parts.measurable = [*self._outside, *(v for v in self._graph.inputs if v.shape is not None)]
        replacements = []
        for value in exits:
            parts.before = value.producer()
            replacements.append((value, parts.materialise(self._inside[value], shape_of(value))))
        for node in shapes:
            parts.before = node
            span = slice(node.attributes.get_int("start", 0), node.attributes.get_int("end"))
            sizes = [size_of(axis) for axis in known[source(node)].axes[span]]
            replacements.append((node.outputs[0], parts.measure(sizes)))
        for old, new in replacements:
            replace(old, new)
        self._graph.sort()  # a size may be read from a tensor that came later

    def _leaves(self, value: ir.Value) -> bool:
        outside = (n for n in value.consumers() if n not in self._nodes and kind(n) != "Shape")
        return value.is_graph_output() or any(outside)

    def _visit(self, node: ir.Node, is_seed: bool) -> None:
        if kind(node) not in _RULES:
            return
        data = [value for value in _data(node) if value is not None]
        is_due = is_seed or any(not self._inside[v].is_settled for v in data if v in self._inside)
        # Settled directions are followed further for as long as they are only being combined.
        is_combining = kind(node) in MOVEMENT or kind(node) in COMBINATIONS
        if is_due or (is_combining and data and all(value in self._inside for value in data)):
            with suppress(NotFollowedError):
                layouts = self._follow(node)
                require(all(value.shape is not None for value in node.outputs[: len(layouts)]))
                self._inside.update(zip(node.outputs, layouts, strict=False))
                self._nodes.add(node)

    def _follow(self, node: ir.Node) -> Sequence[Layout]:
        inputs = [None if value is None else self._layout(value) for value in _data(node)]
        require(any(inputs))
        return _RULES[kind(node)](self._parts, node, inputs)

    def _layout(self, value: ir.Value) -> Layout:
        """Outside the region, data is traced back to its root, so that copies are seen as such."""
        if value in self._inside:
            return self._inside[value]
        node = value.producer()
        require(node is None or not any(given in self._inside for given in node.inputs))
        if value not in self._outside and node is not None and kind(node) in MOVEMENT:
            with suppress(NotFollowedError):
                require(all(output.shape is not None for output in node.outputs))
                self._outside.update(zip(node.outputs, self._follow(node), strict=True))
        if value not in self._outside:
            self._outside[value] = self._parts.root(value)
        return self._outside[value]
