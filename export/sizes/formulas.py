"""From PyTorch's sympy formulas to the expressions that a file stores, and on to text."""

from collections.abc import Mapping
from functools import reduce

import sympy

from ssmrt.runtime.format.conditions import Expression, Operation, Size

# By the name of the class, since PyTorch has its own versions of many of sympy's functions.
_OPERATORS = {
    "Add": "+",
    "Mul": "*",
    "IntTrueDiv": "/",
    "FloatTrueDiv": "/",
    "FloorDiv": "//",
    "CleanDiv": "//",
    "Mod": "%",
    "PythonMod": "%",
    "Pow": "**",
    "PowByNatural": "**",
    "FloatPow": "**",
    "Min": "min",
    "Max": "max",
    "floor": "floor",
    "FloorToInt": "floor",
    "ceiling": "ceil",
    "CeilToInt": "ceil",
    "TruncToInt": "trunc",
    "TruncToFloat": "trunc",
    "RoundToInt": "round",
    "Equality": "==",
    "Unequality": "!=",
    "StrictLessThan": "<",
    "LessThan": "<=",
    "StrictGreaterThan": ">",
    "GreaterThan": ">=",
    "Not": "not",
    "And": "and",
    "Or": "or",
}
_LOOSEST_FIRST = (("or",), ("and",), ("==", "!=", "<", "<=", ">", ">="), ("+", "-"))
_PRODUCTS = ("*", "/", "//", "%")


class UnsupportedFormulaError(ValueError):
    """The formula has a function that a file cannot store."""


def to_expression(formula: sympy.Basic, sizes: Mapping[sympy.Symbol, Expression]) -> Expression:
    """`formula`, with `sizes` in the place of its symbols."""
    if formula.is_Symbol:
        return sizes[formula]
    if formula.is_Number:
        return int(formula) if formula.is_Integer else float(formula)
    if formula.is_Add:
        first, *terms = sorted(formula.as_ordered_terms(), key=_is_negative)
        total = to_expression(first, sizes)
        for term in terms:
            sign, term = ("-", -term) if _is_negative(term) else ("+", term)
            total = Operation(sign, (total, to_expression(term, sizes)))
        return total
    operands = [to_expression(operand, sizes) for operand in formula.args]
    match type(formula).__name__:
        case "ToFloat" | "Identity":
            return operands[0]
        case "OpaqueUnaryFn_sqrt":
            return Operation("**", (operands[0], 0.5))
        case "BitwiseFn_bitwise_and" if 1 in operands:
            return Operation("%", (operands[operands[0] == 1], 2))
        case "Abs":
            return Operation("max", (operands[0], Operation("-", (0, operands[0]))))
        case name if name not in _OPERATORS:
            raise UnsupportedFormulaError(name)
        case name if len(operands) == 1:
            return Operation(_OPERATORS[name], (operands[0],))
        case name:
            return reduce(lambda left, right: Operation(_OPERATORS[name], (left, right)), operands)


def _is_negative(term: sympy.Expr) -> bool:
    return bool(term.as_coeff_Mul()[0] < 0)


def to_text(expression: Expression) -> str:
    """As Python would write it."""
    if isinstance(expression, Size):
        return expression.name
    if not isinstance(expression, Operation):
        return str(expression)
    operator, operands = expression.operator, expression.operands
    if _binding(expression) is None:
        return f"{operator}({', '.join(map(to_text, operands))})"

    def operand_text(operand: Expression, is_left: bool) -> str:
        inner, outer = _binding(operand), _binding(expression)
        if inner is None or outer is None or inner > outer:
            return to_text(operand)
        continues = inner == outer and is_left and operator != "**"
        return to_text(operand) if continues else f"({to_text(operand)})"

    return f"{operand_text(operands[0], True)} {operator} {operand_text(operands[1], False)}"


def _binding(expression: Expression) -> int | None:
    """How tightly an infix operator binds; None for anything that needs no brackets."""
    groups = enumerate((*_LOOSEST_FIRST, _PRODUCTS, ("**",)))
    operator = expression.operator if isinstance(expression, Operation) else None
    return next((level for level, group in groups if operator in group), None)
