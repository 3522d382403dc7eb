"""Recognising the activations that our ops apply themselves, as torch.onnx writes them."""

import onnx_ir as ir

from ssmrt.export.passes.editing import kind, made_by, operand, readers, scalar, source

_PLAIN = {"Relu": "relu", "HardSwish": "hardswish"}


def activation_of(value: ir.Value) -> tuple[str, ir.Value]:
    """The name and the result of the activation that alone reads `value`, or "none" and `value`."""
    nodes = readers(value) or []
    for node in nodes:
        result = node.outputs[0]
        if len(nodes) == 2 and silu_input(result) is value:
            (sigmoid,) = (other for other in nodes if other is not node)
            if readers(sigmoid.outputs[0]) == [node]:
                return "silu", result
        if len(nodes) == 1 and node.inputs[0] is value and (name := _name(node)):
            return name, result
    return "none", value


def _name(node: ir.Node) -> str | None:
    if kind(node) == "Gelu" and node.attributes.get_string("approximate", "none") == "none":
        return "gelu"
    if kind(node) == "Clip" and (scalar(operand(node, 1)), scalar(operand(node, 2))) == (0, 6):
        return "relu6"
    return _PLAIN.get(kind(node))


def silu_input(value: ir.Value | None) -> ir.Value | None:
    """x, if `value` is x * sigmoid(x)."""
    if product := made_by(value, "Mul"):
        for x, other in (product.inputs, product.inputs[::-1]):
            if (sigmoid := made_by(other, "Sigmoid")) and source(sigmoid) is x:
                return x
    return None


def softplus_input(value: ir.Value | None) -> ir.Value | None:
    """x, if `value` is softplus(x), with or without PyTorch's shortcut above 20."""
    if choice := made_by(value, "Where"):
        test, x = made_by(choice.inputs[0], "Greater"), choice.inputs[1]
        is_shortcut = test and source(test) is x and (scalar(test.inputs[1]) or 0) >= 20
        return x if is_shortcut and softplus_input(choice.inputs[2]) is x else None
    softplus = made_by(value, "Softplus")
    return source(softplus) if softplus else None
