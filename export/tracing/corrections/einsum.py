"""PyTorch's einsum broadcasts an axis of size 1 against any other. ONNX's does not."""

import string
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ssmrt.export.tracing.corrections.recording import Table, aten, described, op, shape_of, type_of


def _einsum(equation: str, tensors: Sequence[ir.Value], path: object = None) -> Any:
    """An axis that broadcasts is squeezed out, and its operand loses that label."""
    terms, result = _spelled_out(equation, [len(shape_of(x)) for x in tensors])
    sizes = [
        list(zip(term, shape_of(x), strict=True)) for term, x in zip(terms, tensors, strict=True)
    ]
    long = {label for axes in sizes for label, size in axes if size != 1}
    operands, kept = [], []
    for x, axes in zip(tensors, sizes, strict=True):
        lone = [axis for axis, (label, size) in enumerate(axes) if size == 1 and label in long]
        rest = [pair for axis, pair in enumerate(axes) if axis not in lone]
        shape = ir.Shape([size for _, size in rest])
        operands.append(described(op.Squeeze(x, lone), type_of(x), shape) if lone else x)
        kept.append("".join(label for label, _ in rest))
    return op.Einsum(*operands, equation=f"{','.join(kept)}->{result}")


def _spelled_out(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with no ellipsis and nothing implicit."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        once = (label for label in given if label.isalpha() and given.count(label) == 1)
        result = "..." + "".join(sorted(once))
    terms = given.split(",")
    covered = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(label for label in string.ascii_letters if label not in given)[: max(covered)]
    spelled = [
        t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, covered, strict=True)
    ]
    return spelled, result.replace("...", spare)


TRANSLATIONS: Table = {aten.einsum.default: _einsum}
