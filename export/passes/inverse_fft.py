"""Compute the inverse of a real FFT as a complex one of the whole spectrum.

ONNX infers the wrong length for a one-sided inverse whose length is free, and onnxruntime then
fails. That is the long convolution of S4 and Hyena.
"""

import numpy as np
import onnx_ir as ir

from ssmrt.export.passes.editing import (
    insert,
    insert_constant,
    integers,
    kind,
    operand,
    replace,
    source,
)


def mirror_spectra(model: ir.Model) -> None:
    for node in [node for node in model.graph.all_nodes() if kind(node) == "DFT"]:
        is_real = node.attributes.get_int("inverse") and node.attributes.get_int("onesided")
        if is_real and operand(node, 1):
            _mirror(node)


def _mirror(dft: ir.Node) -> None:
    """In the upper half, bin k is the conjugate of bin `length - k`."""

    def add(op: str, *inputs: ir.Value | int, **attributes: int) -> ir.Value:
        given = [insert_constant(dft, [x]) if isinstance(x, int) else x for x in inputs]
        return insert(dft, op, given, attributes, shape=None)

    (axis,) = integers(operand(dft, 2)) or [dft.attributes.get_int("axis", -2)]
    lower = source(dft)  # PyTorch has cut or padded it to length // 2 + 1 bins
    last = add("Div", add("Sub", add("Reshape", source(dft, 1), 1), 1), 2)
    signs = add("CastLike", insert_constant(dft, np.array([1, -1], np.float32)), lower)
    signs.type = lower.type
    upper = add("Mul", add("Slice", lower, last, 0, axis, -1), signs)
    inputs = [add("Concat", lower, upper, axis=axis), None, *dft.inputs[2:]]
    attributes = {"inverse": 1, **({"axis": axis} if "axis" in dft.attributes else {})}
    signal = insert(dft, "DFT", inputs, attributes, shape=None)
    replace(dft.outputs[0], add("Slice", signal, 0, 1, -1))
