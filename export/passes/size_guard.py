"""Make the graph itself fail on sizes that break a condition, in any runtime.

ONNX has no assertion. Each condition becomes a Reshape of one element to one element if it holds,
and to two if it does not; the node's name, which runtimes quote, is the message. The inputs are
passed through the result, so that it is computed first and is never pruned.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from ssmrt.export.passes.editing import made_by
from ssmrt.runtime.format.conditions import Condition, Expression, Operation, Size

MESSAGE_START = "The model needs "
"""csrc/embed/module.cc looks for this."""

_INT64, _DOUBLE, _BOOL = ir.DataType.INT64, ir.DataType.DOUBLE, ir.DataType.BOOL
_ARITHMETIC = {"+": "Add", "-": "Sub", "*": "Mul", "min": "Min", "max": "Max"}
_ROUNDING = {"floor": "Floor", "ceil": "Ceil", "round": "Round"}
_LOGIC = {
    "==": "Equal",
    "<": "Less",
    "<=": "LessOrEqual",
    ">": "Greater",
    ">=": "GreaterOrEqual",
    "not": "Not",
    "and": "And",
    "or": "Or",
}


def guard_sizes(model: ir.Model, conditions: Sequence[Condition]) -> None:
    if not conditions:
        return
    graph = model.graph
    inputs = {value.name or "": value for value in graph.inputs}
    names = dict.fromkeys(size.input for condition in conditions for size in condition.sizes)
    uses = {name: list(inputs[name].uses()) for name in names}
    builder = SizeArithmetic(inputs)

    zero = builder.value(0)
    for condition in conditions:
        shape = builder.add("Where", builder.value(condition.test), *map(builder.value, (1, 2)))
        zero = builder.add("Reshape", zero, shape, dtype=_INT64)
        where = " and ".join(map(str, condition.sizes))
        builder.nodes[-1].name = f"{MESSAGE_START}{condition}, for {where}"
    for name in names:
        x = inputs[name]
        shape = builder.add("Add", builder.add("Shape", x, dtype=_INT64), zero)
        shape.shape = ir.Shape([len(x.shape or ())])
        guarded = builder.add("Reshape", x, shape, allowzero=1)
        guarded.shape = x.shape
        for node, index in uses[name]:
            node.replace_input_with(index, guarded)
    graph.insert_before(graph[0], builder.nodes)
    NameFixPass()(model)


class SizeArithmetic:
    """Computes expressions on tensors of one element, in int64 where that is exact.

    A size is measured on its input, unless its value is `given`.
    """

    def __init__(
        self, inputs: dict[str, ir.Value], given: Mapping[Size, ir.Value] | None = None
    ) -> None:
        self.nodes: list[ir.Node] = []
        self._inputs = inputs
        self._values = {repr(size): value for size, value in (given or {}).items()}

    def add(
        self, op: str, *inputs: ir.Value, dtype: ir.DataType | None = None, **attributes: Any
    ) -> ir.Value:
        """The result has the type of the last input that is data, unless told."""
        node = ir.node(op, inputs, attributes)
        self.nodes.append(node)
        result = node.outputs[0]
        dtype = dtype or inputs[-1 if op == "Where" else 0].dtype
        assert dtype is not None
        result.dtype = dtype
        return result

    def value(self, expression: Expression) -> ir.Value:
        key = repr(expression)  # 2 and 2.0 are equal, but not of one type
        if key not in self._values:
            self._values[key] = self._compute(expression)
        return self._values[key]

    def _compute(self, expression: Expression) -> ir.Value:
        if isinstance(expression, Size):
            x, axis = self._inputs[expression.input], expression.axis
            return self.add("Shape", x, dtype=_INT64, start=axis, end=axis + 1)
        if not isinstance(expression, Operation):
            tensor = ir.tensor(
                np.array([expression], np.int64 if type(expression) is int else float)
            )
            return self.add("Constant", dtype=tensor.dtype, value=tensor)
        operator, operands = expression.operator, [self.value(o) for o in expression.operands]
        if operator in ("/", "**", "trunc", *_ROUNDING) or _DOUBLE in [o.dtype for o in operands]:
            operands = [
                self.add("Cast", operand, dtype=_DOUBLE, to=_DOUBLE) for operand in operands
            ]
        if operator in _LOGIC:
            return self.add(_LOGIC[operator], *operands, dtype=_BOOL)
        match operator:
            case "!=":
                return self.add("Not", self.add("Equal", *operands, dtype=_BOOL))
            case "/" | "**":
                return self.add("Div" if operator == "/" else "Pow", *operands)
            case "//" | "%":
                return self._divide(operator, *operands)
            case "trunc" | "floor" | "ceil" | "round":
                if operator in _ROUNDING:
                    operands = [self.add(_ROUNDING[operator], *operands)]
                return self.add("Cast", *operands, dtype=_INT64, to=_INT64)
        return self.add(_ARITHMETIC[operator], *operands)

    def _divide(self, operator: str, dividend: ir.Value, divisor: ir.Value) -> ir.Value:
        """Python's // and %, which round down, where ONNX's Div rounds towards zero."""
        if dividend.dtype == _DOUBLE:
            quotient = self.add("Floor", self.add("Div", dividend, divisor))
            if operator == "//":
                return quotient
            return self.add("Sub", dividend, self.add("Mul", quotient, divisor))
        if not made_by(divisor, "Constant"):  # an empty input must not crash the process
            is_zero = self.add("Equal", divisor, self.value(0), dtype=_BOOL)
            divisor = self.add("Where", is_zero, self.value(1), divisor)
        remainder = self.add("Mod", dividend, divisor)
        if operator == "%":
            return remainder
        return self.add("Div", self.add("Sub", dividend, remainder), divisor)
