"""Einsums become matrix products.

onnxruntime's own Einsum transposes both operands and the result at every run. A MatMul broadcasts
over its leading axes, so VMamba's `bkdl,kcd->bkcl` is one product that copies nothing.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ssmrt.export.passes.editing import Size, insert, insert_constant, kind, replace, shape_of
from ssmrt.export.passes.sizes import product

_INT64 = ir.DataType.INT64


@dataclass(frozen=True)
class _Term:
    value: ir.Value
    labels: str


def lower_einsums(model: ir.Model) -> None:
    """Those of integers stay, and so do those that take a diagonal."""
    for node in [node for node in model.graph.all_nodes() if kind(node) == "Einsum"]:
        given, arrow, result = (node.attributes.get_string("equation") or "").partition("->")
        pairs = zip(node.inputs, given.split(","), strict=True)
        terms = [_Term(value, labels) for value, labels in pairs if value is not None]
        if arrow and "." not in given and all(map(_can_be_lowered, terms)):
            replace(node.outputs[0], _Lowering(node, terms).contract(terms, result))


def _can_be_lowered(term: _Term) -> bool:
    shape, dtype = term.value.shape, term.value.dtype
    has_own_labels = shape is not None and len(shape) == len(set(term.labels)) == len(term.labels)
    return has_own_labels and dtype is not None and dtype.is_floating_point()


def _among(labels: str, others: str) -> str:
    return "".join(label for label in labels if label in others)


def _without(labels: str, others: str) -> str:
    return "".join(label for label in labels if label not in others)


def _trailing(labels: str, others: str) -> str:
    """The longest end of `labels` that is made of `others`."""
    return labels[len(labels.rstrip(others)) :]


class _Lowering:
    def __init__(self, einsum: ir.Node, terms: Sequence[_Term]) -> None:
        self._einsum = einsum
        self._axes = {label: (t.value, axis) for t in terms for axis, label in enumerate(t.labels)}

    def contract(self, terms: Sequence[_Term], result: str) -> ir.Value:
        """Two terms at a time, starting with those whose product is smallest."""

        def needed(*done: _Term) -> str:
            return result + "".join(term.labels for term in terms if term not in done)

        def kept(pair: tuple[_Term, _Term]) -> str:
            both = "".join(dict.fromkeys(pair[0].labels + pair[1].labels))
            return _among(both, needed(*pair))

        terms = [self._summed(term, needed(term)) for term in terms]
        while len(terms) > 1:
            pairs = itertools.combinations(terms, 2)
            pair = min(pairs, key=lambda pair: self._volume(kept(pair)))
            joined = self._product(*pair, kept(pair), result if len(terms) == 2 else None)
            terms = [joined, *(term for term in terms if term not in pair)]
        return self._grouped(terms[0], list(result))

    def _summed(self, term: _Term, needed: str) -> _Term:
        labels = _among(term.labels, needed)
        if labels == term.labels:
            return term
        axes = self._constant([term.labels.index(n) for n in _without(term.labels, needed)])
        return self._term("ReduceSum", [term.value, axes], labels, {"keepdims": 0})

    def _product(self, a: _Term, b: _Term, kept: str, order: str | None) -> _Term:
        """`order` is that in which the labels are wanted, if it is known."""
        summed = _without(max(a.labels, b.labels, key=self._volume), kept)  # the larger stays put
        if not summed:
            labels = order or kept
            factors = [self._grouped(x, [_among(n, x.labels) for n in labels]) for x in (a, b)]
            return self._term("Mul", factors, labels)

        last = (order or kept)[-1:]
        left, right = (b, a) if last in _without(a.labels, b.labels) else (a, b)
        own_rows, own_columns = (
            _without(left.labels, right.labels),
            _without(right.labels, left.labels),
        )
        # The labels that lead the result are broadcast, if that leaves both sides a real matrix.
        columns = _trailing(order or kept, own_columns)
        rows = _trailing(_without(order or kept, columns), own_rows)
        if self._is_thin(rows, own_rows) or self._is_thin(columns, own_columns):
            rows, columns = own_rows, own_columns
        batch = _without(order or kept, rows + columns)
        if len(rows) > 1 and not _among(batch, right.labels):  # MatMul joins such rows itself
            batch, rows = batch + rows[:-1], rows[-1]
        layouts = [
            [*(_among(n, x.labels) for n in batch.lstrip(_without(batch, x.labels))), *matrix]
            for x, matrix in ((left, (rows, summed)), (right, (summed, columns)))
        ]
        inputs = [
            self._grouped(x, groups) for x, groups in zip((left, right), layouts, strict=True)
        ]
        groups = [*batch, rows, columns]
        result = insert(self._einsum, "MatMul", inputs, shape=list(map(self._size, groups)))
        labels = "".join(groups)
        return _Term(self._reshaped(result, groups, list(labels)), labels)

    def _is_thin(self, chosen: str, available: str) -> bool:
        return self._volume(chosen) < min(self._volume(available), 16)

    def _grouped(self, term: _Term, groups: Sequence[str]) -> ir.Value:
        """`term` with an axis for each group of its labels. An empty group has size 1."""
        labels = "".join(groups)
        if labels != term.labels:
            perm = [term.labels.index(label) for label in labels]
            term = self._term("Transpose", [term.value], labels, {"perm": perm})
        return self._reshaped(term.value, list(labels), groups)

    def _reshaped(self, value: ir.Value, old: Sequence[str], new: Sequence[str]) -> ir.Value:
        shape = list(map(self._size, new))
        if old == new:
            return value
        if [*filter(None, old)] != [*filter(None, new)]:
            sizes = insert(
                self._einsum, "Concat", [*map(self._length, new)], {"axis": 0}, shape=[len(new)]
            )
            return insert(self._einsum, "Reshape", [value, sizes], {"allowzero": 1}, shape=shape)
        for op, groups, after in (("Squeeze", old, [*filter(None, old)]), ("Unsqueeze", new, new)):
            if axes := [axis for axis, group in enumerate(groups) if not group]:
                inputs = [value, self._constant(axes)]
                value = insert(self._einsum, op, inputs, shape=list(map(self._size, after)))
        return value

    def _size(self, group: str) -> Size:
        axes = map(self._axes.__getitem__, group)
        return product([shape_of(value)[axis] for value, axis in axes])

    def _length(self, group: str) -> ir.Value:
        """The size of a group, as a tensor of one element."""
        if isinstance(size := self._size(group), int):
            return self._constant([size])
        if len(group) > 1:
            factors = [self._length(group[0]), self._length(group[1:])]
            return insert(self._einsum, "Mul", factors, shape=[1])
        value, axis = self._axes[group]
        span = {"start": axis, "end": axis + 1}
        return insert(self._einsum, "Shape", [value], span, shape=[1], dtype=_INT64)

    def _volume(self, labels: str) -> int:
        """An estimate, in which a free size counts as a long one."""
        sizes = map(self._size, labels)
        return math.prod(size if isinstance(size, int) else 256 for size in sizes)

    def _constant(self, values: Sequence[int]) -> ir.Value:
        return insert_constant(self._einsum, values)

    def _term(
        self,
        op: str,
        inputs: Sequence[ir.Value],
        labels: str,
        attributes: Mapping[str, int | list[int]] | None = None,
    ) -> _Term:
        shape = list(map(self._size, labels))
        return _Term(insert(self._einsum, op, inputs, attributes, shape=shape), labels)
