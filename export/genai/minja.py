"""Translating a Jinja template for minja, which reads the same syntax with other results.

minja keeps the whitespace round blocks, ranks operators differently, finds no string `in` another,
and lacks some methods and filters. So text becomes literals, every operation is bracketed, and what
minja lacks is spelled with what it has.
"""

from collections.abc import Iterable, Sequence

from jinja2 import nodes
from jinja2.compiler import operators

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})


class UntranslatableError(Exception):
    """The template uses a part of Jinja that has no counterpart here."""


def translate(statements: Iterable[nodes.Node]) -> str:
    return "".join(map(_statement, statements))


def literal(value: object) -> str:
    return f'"{value.translate(_ESCAPES)}"' if isinstance(value, str) else repr(value)


def _tag(text: str) -> str:
    return f"{{% {text} %}}"


def _statement(node: nodes.Node) -> str:
    match node:
        case nodes.Output(nodes=parts):
            return "".join(f"{{{{ {_expression(part)} }}}}" for part in parts)
        case nodes.If():
            branches = [("if", node), *(("elif", branch) for branch in node.elif_)]
            text = "".join(
                _tag(f"{word} {_expression(branch.test)}") + translate(branch.body)
                for word, branch in branches
            )
            return text + _else(node.else_) + _tag("endif")
        case nodes.For(recursive=False):
            test = f" if {_expression(node.test)}" if node.test else ""
            head = _tag(f"for {_target(node.target)} in {_expression(node.iter)}{test}")
            return head + translate(node.body) + _else(node.else_) + _tag("endfor")
        case nodes.Assign():
            return _tag(f"set {_target(node.target)} = {_expression(node.node)}")
        case nodes.AssignBlock(filter=None):
            return _tag(f"set {_target(node.target)}") + translate(node.body) + _tag("endset")
        case nodes.Macro():
            defaults = [""] * (len(node.args) - len(node.defaults))
            defaults += [f"={_expression(default)}" for default in node.defaults]
            names = ", ".join(a.name + d for a, d in zip(node.args, defaults, strict=True))
            return _tag(f"macro {node.name}({names})") + translate(node.body) + _tag("endmacro")
        case nodes.Break() | nodes.Continue():
            return _tag(type(node).__name__.lower())
        case nodes.Scope():  # what {% generation %} is parsed as
            return _tag("generation") + translate(node.body) + _tag("endgeneration")
    raise UntranslatableError(type(node).__name__)


def _else(body: Sequence[nodes.Node]) -> str:
    return _tag("else") + translate(body) if body else ""


def _target(node: nodes.Node) -> str:
    if isinstance(node, nodes.NSRef):
        return f"{node.name}.{node.attr}"
    return _listed(node.items) if isinstance(node, nodes.Tuple) else _expression(node)


def _listed(items: Iterable[nodes.Node]) -> str:
    return ", ".join(map(_expression, items))


def _expression(node: nodes.Node) -> str:
    match node:
        case nodes.Name():
            return node.name
        case nodes.Const(value=value) | nodes.TemplateData(data=value):
            return literal(value)
        case nodes.List(items=items) | nodes.Tuple(items=items):
            return f"[{_listed(items)}]"
        case nodes.Dict():
            return f"{{ {_listed(node.items)} }}"
        case nodes.Pair():
            return f"{_expression(node.key)}: {_expression(node.value)}"
        case nodes.Keyword():
            return f"{node.key}={_expression(node.value)}"
        case nodes.Getattr():
            return f"{_expression(node.node)}.{node.attr}"
        case nodes.Getitem():
            return f"{_expression(node.node)}[{_expression(node.arg)}]"
        case nodes.Slice():
            bounds = [node.start, node.stop, *([node.step] if node.step else [])]
            return ":".join(_expression(bound) if bound else "" for bound in bounds)
    return f"({_operation(node)})"


def _operation(node: nodes.Node) -> str:
    match node:
        case nodes.BinExpr():
            return f"{_expression(node.left)} {node.operator} {_expression(node.right)}"
        case nodes.UnaryExpr():
            return f"{node.operator} {_expression(node.node)}"
        case nodes.Concat():
            first, *others = map(_expression, node.nodes)
            return "(" * len(others) + first + "".join(f" ~ {other})" for other in others)
        case nodes.CondExpr():
            otherwise = f" else {_expression(node.expr2)}" if node.expr2 else ""
            return f"{_expression(node.expr1)} if {_expression(node.test)}{otherwise}"
        case nodes.Compare():
            lefts = [node.expr, *(operand.expr for operand in node.ops)]
            return " and ".join(map(_comparison, lefts, node.ops))
        case nodes.Test(name="sequence"):  # in Jinja, so is a string or a mapping
            return f"{_expression(node.node)} is iterable"
        case nodes.Test(args=[]):
            return f"{_expression(node.node)} is {node.name}"
        case (
            nodes.Call(node=nodes.Getattr(node=text, attr="replace"), args=[old, new], kwargs=[])
            | nodes.Filter(node=nodes.Expr() as text, name="replace", args=[old, new], kwargs=[])
        ):
            return f"{_expression(text)}.split({_expression(old)}) | join({_expression(new)})"
        case nodes.Call(dyn_args=None, dyn_kwargs=None):
            return f"{_expression(node.node)}({_listed([*node.args, *node.kwargs])})"
        case nodes.Filter(node=nodes.Expr() as value, name="first"):
            return f"{_expression(value)}[0]"
        case nodes.Filter(node=nodes.Expr() as value, dyn_args=None, dyn_kwargs=None):
            # minja's tojson never escapes, and takes no option that says so.
            given = [_expression(argument) for argument in (*node.args, *node.kwargs)]
            arguments = ", ".join(each for each in given if each != "ensure_ascii=False")
            return f"{_expression(value)} | {node.name}" + (f"({arguments})" if arguments else "")
    raise UntranslatableError(type(node).__name__)


def _comparison(left: nodes.Node, operand: nodes.Operand) -> str:
    a, b = _expression(left), _expression(operand.expr)
    if operand.op not in ("in", "notin"):
        return f"{a} {operators[operand.op]} {b}"
    in_text = f'{a} == "" or ({b}.split({a}) | length) > 1'
    return f"{'not ' * (operand.op == 'notin')}(({in_text}) if ({b} is string) else ({a} in {b}))"
