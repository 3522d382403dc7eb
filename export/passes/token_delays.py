"""Turn a scan's output, delayed by one token, into a causal convolution.

Hydra rolls each direction's output and zeroes its first token. As a convolution with the taps
(1, 0), that can run backwards, so the flips around it can go.
"""

import numpy as np
import onnx_ir as ir

from ssmrt.export.passes.editing import (
    OUR,
    Attribute,
    constant,
    insert,
    insert_constant,
    integers,
    kind,
    made_by,
    nodes_of,
    operand,
    replace,
    shape_of,
    source,
)
from ssmrt.export.passes.regions import RESHAPES
from ssmrt.export.passes.sizes import is_equal, same_shape, size_held


def convolve_delays(model: ir.Model) -> None:
    for node in nodes_of(model, "Concat", "ScatterElements"):
        y = node.outputs[0]
        if len(shape_of(y)) != 3 or node.attributes.get_int("axis", 0) not in (1, -2):
            continue
        x = _after_zeros(node) if kind(node) == "Concat" else _rolled_and_zeroed(node)
        channels = shape_of(y)[-1]
        if x is not None and same_shape(x, y) and isinstance(channels, int) and _is_scanned(x):
            taps = insert_constant(node, np.tile(np.array([1, 0], np.float32), (channels, 1)))
            options: dict[str, Attribute] = {"pads": [1, 0], "channels_last": 1}
            replace(y, insert(node, OUR + "DepthwiseConv", [x, taps], options, shape=shape_of(y)))


def _is_scanned(value: ir.Value) -> bool:
    while view := made_by(value, *RESHAPES):
        value = source(view)
    return made_by(value, OUR + "SSDScan", OUR + "SelectiveScan") is not None


def _is_zero(value: ir.Value | None) -> bool:
    while view := made_by(value, "Expand", *RESHAPES):
        value = source(view)
    return (array := constant(value)) is not None and not array.any()


def _is_one_token(value: ir.Value) -> bool:
    return value.shape is not None and value.shape[1] == 1


def _token_slice(value: ir.Value | None) -> ir.Node | None:
    node = made_by(value, "Slice")
    is_dense = node and (operand(node, 4) is None or integers(node.inputs[4]) == [1])
    return node if node and is_dense and integers(operand(node, 3)) in ([1], [-2]) else None


def _after_zeros(concat: ir.Node) -> ir.Value | None:
    """x, if `concat` is a token of zeros and then the start of x."""
    rest = _token_slice(concat.inputs[1]) if len(concat.inputs) == 2 else None
    if rest is None or integers(rest.inputs[1]) != [0]:
        return None
    return source(rest) if _is_zero(concat.inputs[0]) and _is_one_token(source(concat)) else None


def _rolled_and_zeroed(scatter: ir.Node) -> ir.Value | None:
    """x, if `scatter` writes zeros over the first token of x rolled by one."""
    roll, zeros = made_by(source(scatter), "Concat"), source(scatter, 2)
    if roll is None or len(roll.inputs) != 2 or roll.attributes.get_int("axis", 0) not in (1, -2):
        return None
    last, rest = map(_token_slice, roll.inputs)
    cut = made_by(last.inputs[1], "Mod") if last else None
    if not (last and rest and cut) or source(last) is not source(rest) or zeros.shape is None:
        return None
    x = source(rest)
    is_roll = (
        x.shape is not None
        and integers(rest.inputs[1]) == [0]
        and rest.inputs[2] is last.inputs[1]
        and integers(cut.inputs[0]) == [-1]
        and not cut.attributes.get_int("fmod", 0)
        and is_equal(size_held(cut.inputs[1]), x.shape[1])
    )
    is_whole_token = all(map(is_equal, shape_of(zeros)[::2], shape_of(roll.outputs[0])[::2]))
    is_zeroed = _is_zero(scatter.inputs[1]) and _is_zero(zeros) and is_whole_token
    overwrites = scatter.attributes.get_string("reduction", "none") == "none"
    return x if is_roll and is_zeroed and overwrites else None
