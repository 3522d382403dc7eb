"""Reading the nodes of PyTorch's graph: their arguments by name, and their sizes as formulas."""

from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node

# PyTorch's own functions of sizes, in terms of those that sympy can simplify.
_FUNCTIONS = {
    "ToFloat": lambda x: x,
    "Identity": lambda x: x,
    "IntTrueDiv": lambda a, b: sympy.cancel(a / b),
    "FloatTrueDiv": lambda a, b: sympy.cancel(a / b),
    "FloorDiv": lambda a, b: _floor(a / b),
    "CleanDiv": lambda a, b: _floor(a / b),
    "Mod": lambda a, b: a - b * _floor(a / b),
    "PythonMod": lambda a, b: a - b * _floor(a / b),
    "TruncToInt": lambda x: _floor(x),
    "FloorToInt": lambda x: _floor(x),
    "CeilToInt": lambda x: -_floor(-x),
    "Min": sympy.Min,
    "Max": sympy.Max,
}


def op_name(node: Node) -> str:
    """Such as "cumsum" or "ssd_scan", whatever the overload."""
    return str(getattr(node.target, "_opname", None) or getattr(node.target, "__name__", ""))


def arguments(node: Node) -> dict[str, Any]:
    """Every argument of an op by its name in the schema, defaults included."""
    declared = (
        node.target._schema.arguments if isinstance(node.target, torch._ops.OpOverload) else []
    )
    given = dict(zip((each.name for each in declared), node.args, strict=False)) | node.kwargs
    return {each.name: given.get(each.name, each.default_value) for each in declared}


def value_of(node: Node) -> Any:
    """The fake tensor, symbolic number or list of these that `node` gave when it was traced."""
    return node.meta.get("val")


def user_inputs(program: ExportedProgram) -> list[Node]:
    """The tensors that the caller gives, without the weights."""
    names = program.graph_signature.user_inputs
    nodes = program.graph.find_nodes(op="placeholder")
    return [n for n in nodes if n.name in names and isinstance(value_of(n), torch.Tensor)]


def user_outputs(program: ExportedProgram) -> list[Node]:
    """The tensors that the model returns, in order."""
    nodes = {node.name: node for node in program.graph.nodes}
    return [nodes[name] for name in program.graph_signature.user_outputs if name in nodes]


class Formulas:
    """Sizes and numbers as sympy formulas, with some of PyTorch's symbols replaced.

    `prepare` rewrites each formula first, while it is still in PyTorch's terms.
    """

    def __init__(
        self,
        replacements: Mapping[sympy.Symbol, sympy.Expr],
        prepare: Callable[[sympy.Expr], sympy.Expr] = lambda formula: formula,
    ) -> None:
        self._prepare = prepare
        self._known: dict[sympy.Basic, sympy.Expr] = dict(replacements)

    def of(self, number: Any) -> sympy.Expr:
        """`number` is a Python or symbolic number, or the node that gives one."""
        number = value_of(number) if isinstance(number, Node) else number
        is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
        return self._rewritten(
            self._prepare(number.node.expr) if is_symbolic else sympy.sympify(number)
        )

    def shape(self, tensor: torch.Tensor) -> list[sympy.Expr]:
        return [self.of(size) for size in tensor.shape]

    def _rewritten(self, formula: sympy.Basic) -> sympy.Expr:
        if formula not in self._known:
            operands = [self._rewritten(operand) for operand in formula.args]
            if formula.is_Symbol and formula.name.startswith("s"):  # an input's size
                self._known[formula] = sympy.Symbol(formula.name, integer=True, positive=True)
            elif formula.is_Float:
                self._known[formula] = sympy.Rational(formula)
            else:
                function = _FUNCTIONS.get(type(formula).__name__, formula.func)
                self._known[formula] = function(*operands) if operands else formula
        return self._known[formula]


def _floor(formula: sympy.Expr) -> sympy.Expr:
    return sympy.floor(sympy.expand(sympy.cancel(formula)))
