"""What tracing took for granted about the free sizes, and at which line of the model.

A Python `if`, `range` or `int()` on a size leaves no trace in the graph. PyTorch follows the
example and notes a guard; the graph is right only for sizes that satisfy every guard.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import sympy
import torch
from torch import nn

from ssmrt.export.module.call import tensors_in
from ssmrt.export.module.dimensions import Axis, Dimension
from ssmrt.export.tracing.source_lines import SourceLine, running_line


@dataclass(frozen=True)
class Assumption:
    condition: str
    line: SourceLine | None
    dimensions: frozenset[Dimension]


@dataclass
class Assumptions:
    symbols: dict[sympy.Symbol, Axis] = field(default_factory=dict)
    guards: list[tuple[sympy.Basic, SourceLine | None]] = field(default_factory=list)

    def broken_by(self, sizes: Mapping[Dimension, int]) -> Iterator[Assumption]:
        """The assumptions that do not hold at `sizes`, in the order in which they were made."""
        values = {symbol: sympy.Integer(axis.size(sizes)) for symbol, axis in self.symbols.items()}
        names = {symbol: sympy.Symbol(axis.name) for symbol, axis in self.symbols.items()}
        for guard, line in self.guards:
            try:
                holds = guard.xreplace(values) is not sympy.false
            except ZeroDivisionError:
                holds = False
            if not holds:
                axes = (self.symbols[s] for s in guard.free_symbols if s in self.symbols)
                involved = frozenset(axis.dimension for axis in axes)
                yield Assumption(_readable(guard, names), line, involved)

    def pinning(self, dimension: Dimension, traced: Mapping[Dimension, int]) -> Assumption | None:
        """The first assumption that leaves `dimension` no size but the one it was `traced` at."""
        size = traced.get(dimension, dimension.example)
        sizes = (size + 1, 2 * size, 12 * size, *([size - 1] if size > 2 else []))
        others = [list(self.broken_by({**traced, dimension: n})) for n in sizes]
        in_all = (found for found in others[0] if all(found in broken for broken in others))
        return next((found for found in in_all if found.dimensions == {dimension}), None)


def _readable(guard: sympy.Basic, names: Mapping[sympy.Symbol, sympy.Symbol]) -> str:
    is_relation = isinstance(guard, sympy.core.relational.Relational)
    text = f"{guard.lhs} {guard.rel_op} {guard.rhs}" if is_relation else str(guard)
    for symbol in sorted(names, key=lambda symbol: -len(symbol.name)):
        text = text.replace(symbol.name, names[symbol].name)
    return text


@contextmanager
def recording(module: nn.Module, axes: Sequence[Axis], entry: CodeType) -> Iterator[Assumptions]:
    """Collect the guards of a trace of `module` that starts in the function `entry`."""
    found = Assumptions()

    def watch(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_dynamo_compiling():
            # torch.onnx retries a failed trace in strict mode: slow, and it reports the first
            # failure anyway.
            raise NotImplementedError("strict tracing is not used")
        tensors = tensors_in((args, kwargs))
        for axis in axes:
            size: object = tensors[axis.input].shape[axis.index]
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                if not found.symbols:
                    _listen(size.node.shape_env, found, entry)
                found.symbols.setdefault(size.node.expr, axis)

    with module.register_forward_pre_hook(watch, with_kwargs=True, prepend=True):
        yield found


def _listen(shape_env: Any, found: Assumptions, entry: CodeType) -> None:
    # PyTorch keeps only the innermost frame of a guard, which is seldom the user's. Without this
    # private method, messages lose their line and nothing else changes.
    log = getattr(shape_env, "_log_guard", None)

    def record(prefix: str, guard: sympy.Basic, *args: Any, **kwargs: Any) -> None:
        if "suppressed" not in prefix:
            found.guards.append((guard, running_line(entry)))
        if log is not None:
            log(prefix, guard, *args, **kwargs)

    shape_env._log_guard = record
