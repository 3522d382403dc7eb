"""Where in the signal a run is, and the sizes that follow from that."""

from collections.abc import Sequence
from functools import cached_property

import onnx_ir as ir
import sympy
from torch.export import ExportedProgram
from torch.fx import Node

from ssmrt.custom_ops.onnx.builder.tensor import INT64, Size, Tensor, arange, scalar
from ssmrt.export.analysis.axis_flow import ITEMS
from ssmrt.export.analysis.calls import user_inputs, value_of
from ssmrt.export.analysis.causality import Causality
from ssmrt.export.analysis.time_flow import LENGTH
from ssmrt.export.passes.size_guard import SizeArithmetic
from ssmrt.export.sizes.formulas import to_expression
from ssmrt.export.streaming.editor import new_input, tensor
from ssmrt.runtime.format import conditions

_FRAMES = "stream_frames"


class Clock:
    """Each reading is an int64 tensor of one element.

    The readings are inputs of the graph until `buffering.py` computes them. Once the start of the
    signal no longer matters, `position` and `total` stop growing, so that streams of different ages
    can share a run.
    """

    def __init__(self, graph: ir.Graph, program: ExportedProgram, causality: Causality) -> None:
        self.causality, self.is_buffered = causality, causality.is_buffered
        self.readings: dict[str, ir.Value] = {}
        """Those that the graph uses."""
        self.settled = causality.warm_up
        """The position from which the start of the signal no longer matters."""
        self._graph = graph
        self._inputs = {str(index): value for index, value in enumerate(graph.inputs)}
        self._measured = {
            size.node.expr.name: conditions.Size(str(index), axis, "")
            for index, node in enumerate(user_inputs(program))
            for axis, size in enumerate(value_of(node).shape)
            if not isinstance(size, int) and size.node.expr.is_Symbol
        }
        symbol, scale = next(iter(causality.flow.scales.items()))
        self._lead, self._lead_rate = self._measured[symbol.name], scale * causality.frame
        self.symbols = {_FRAMES} if self.is_buffered else {s.name for s in causality.flow.scales}
        """The names that the sizes along time have in the graph's shapes."""
        plain = symbol.name if self._lead_rate == 1 else f"({symbol.name}//{self._lead_rate})"
        self._name = sympy.Symbol(_FRAMES if self.is_buffered else plain)
        self._sizes = SizeArithmetic(self._inputs)

    @property
    def position(self) -> Tensor:
        """The frames that earlier runs took."""
        return self._reading("position")

    @property
    def uncounted(self) -> Tensor:
        """The frames that have passed since `position` stopped growing."""
        return self._reading("uncounted")

    @property
    def fresh(self) -> Tensor:
        """The frames by which this run advances. If there are none, it computes one in vain."""
        return self._reading("fresh") if self.is_buffered else self.frames

    @property
    def is_first(self) -> Tensor:
        return scalar(self.position).equals(0)

    @cached_property
    def frames(self) -> Tensor:
        """The frames that this run computes."""
        return self._computed(self._sizes, self._frames)

    def length(self, node: Node) -> Tensor:
        """The steps that the tensor would have if the signal ended with this piece."""
        return self._computed(self._lengths, self.causality.flow.length(node))

    def start(self, rate: int, offset: int, landmark: int = 0) -> Tensor:
        """The index of the step at `offset` in this run. It is compared with `landmark` at most."""
        self.settled = max(self.settled, -((offset - landmark) // rate))
        position = self.position if rate == 1 else self.position * rate
        return position + offset if offset else position

    def indices(self, rate: int, lo: int, hi: int, landmark: int = 0) -> Tensor:
        """The index in the whole tensor of each step from offset `lo` to offset `hi`."""
        return arange(self.size(rate * ITEMS + hi - lo)) + self.start(rate, lo, landmark)

    def size(self, formula: sympy.Expr) -> Size:
        """`formula` has `ITEMS` for the frames of this run, and PyTorch's symbols."""
        if formula.is_Integer:
            return int(formula)
        sizes = {
            symbol: self._frames if symbol == ITEMS else self._measured[symbol.name]
            for symbol in formula.free_symbols
        }
        return self._computed(self._sizes, to_expression(formula, sizes))

    def can_measure(self, formula: sympy.Expr) -> bool:
        """Not a size that comes from the values in a tensor."""
        return all(s == ITEMS or s.name in self._measured for s in formula.free_symbols)

    def declared(self, shape: Sequence[sympy.Expr]) -> list[int | str]:
        """`shape` as the graph writes it."""
        sizes = (sympy.expand(size) for size in shape)
        return [int(n) if n.is_Integer else str(n.xreplace({ITEMS: self._name})) for n in sizes]

    @property
    def _frames(self) -> conditions.Expression:
        rate = self._lead_rate
        return self._lead if rate == 1 else conditions.Operation("//", (self._lead, rate))

    @cached_property
    def _lengths(self) -> SizeArithmetic:
        return SizeArithmetic(self._inputs, {LENGTH: self._reading("total").value})

    def _reading(self, name: str) -> Tensor:
        if name not in self.readings:
            self.readings[name] = new_input(self._graph, f"clock.{name}", INT64, [1]).value
        return tensor(self.readings[name])

    def _computed(self, arithmetic: SizeArithmetic, expression: conditions.Expression) -> Tensor:
        value = arithmetic.value(expression)
        self._graph.extend(arithmetic.nodes)
        arithmetic.nodes.clear()
        assert value.dtype is not None
        return Tensor(value, value.dtype, (1,)).to(INT64)
