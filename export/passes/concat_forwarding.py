"""Take a slice of a Concat from the Concat's inputs, and join Concats of Concats."""

from collections.abc import Sequence

import onnx_ir as ir

from ssmrt.export.passes.editing import (
    insert,
    insert_constant,
    integers,
    made_by,
    nodes_of,
    only_reader,
    operand,
    replace,
    shape_of,
    source,
)


def forward_concats(model: ir.Model) -> None:
    for node in nodes_of(model, "Slice"):
        starts, ends, axes = (integers(operand(node, index)) for index in (1, 2, 3))
        is_dense = operand(node, 4) is None or integers(node.inputs[4]) == [1]
        if node.graph is not None and starts and ends and axes and len(axes) == 1 and is_dense:
            _forward(node, axes[0] % len(shape_of(source(node))), slice(starts[0], ends[0]))
    for node in nodes_of(model, "Concat"):
        axis = _axis(node)
        parts = [
            part
            for value in filter(None, node.inputs)
            for part in (only_reader(value, "Concat") and _parts(value, axis)) or [value]
        ]
        if len(parts) > len(node.inputs):
            _replace_by_concat(node, parts, axis)


def _axis(concat: ir.Node) -> int:
    return concat.attributes.get_int("axis", 0) % len(shape_of(concat.outputs[0]))


def _parts(value: ir.Value, axis: int) -> list[ir.Value]:
    """What `value` was joined from along `axis`, all the way down; empty if it was not."""
    concat = made_by(value, "Concat")
    if concat is None or value.shape is None or _axis(concat) != axis:
        return []
    return [
        part for given in filter(None, concat.inputs) for part in _parts(given, axis) or [given]
    ]


def _forward(node: ir.Node, axis: int, bounds: slice) -> None:
    parts = _parts(source(node), axis)
    sizes = [size for p in parts if p.shape is not None and isinstance(size := p.shape[axis], int)]
    wanted = range(sum(sizes))[bounds]
    if len(sizes) < len(parts) or not wanted:
        return
    pieces, offset = [], 0
    for part, size in zip(parts, sizes, strict=True):
        start, end = max(wanted.start - offset, 0), min(wanted.stop - offset, size)
        offset += size
        if end - start == size:
            pieces.append(part)
        elif start < end:
            shape = [*shape_of(part)[:axis], end - start, *shape_of(part)[axis + 1 :]]
            limits = [insert_constant(node, [n]) for n in (start, end, axis)]
            pieces.append(insert(node, "Slice", [part, *limits], shape=shape))
    _replace_by_concat(node, pieces, axis)


def _replace_by_concat(node: ir.Node, parts: Sequence[ir.Value], axis: int) -> None:
    old = node.outputs[0]
    if len(parts) > 1:
        parts = [insert(node, "Concat", parts, {"axis": axis}, shape=shape_of(old))]
    replace(old, parts[0])
