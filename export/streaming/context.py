"""What the streaming rules share while they rewrite one graph."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir
import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ssmrt.custom_ops.onnx.builder.tensor import Tensor, constant, scalar
from ssmrt.export.analysis.axis_flow import ITEMS
from ssmrt.export.analysis.calls import value_of
from ssmrt.export.analysis.causality import Causality
from ssmrt.export.streaming.clock import Clock
from ssmrt.export.streaming.editor import new_input, tensor, typed
from ssmrt.export.streaming.signal import Signal
from ssmrt.export.streaming.translation import Translation


class Context:
    def __init__(self, graph: ir.Graph, program: ExportedProgram, causality: Causality) -> None:
        self.graph, self.flow = graph, causality.flow
        self.translation = Translation(graph, program)
        self.clock = Clock(graph, program, causality)
        self.input_shapes: list[ir.Shape | None] = []
        """As the caller sees them, before a buffered stream has cut its pieces into frames."""
        self.signals: dict[Node, Signal] = {}
        self.states: list[tuple[str, ir.Value]] = []
        """The kind and the past of each state. Their presents are the graph's last outputs."""
        self.remembered: list[Node] = []
        """The tensors for which a stream keeps state."""

    def shape(self, node: Node) -> list[sympy.Expr]:
        """The whole tensor's, with complex numbers as pairs."""
        value = value_of(node)
        value = value if isinstance(value, torch.Tensor) else value[0]
        return self.flow.formulas.shape(value) + [sympy.Integer(2)] * value.is_complex()

    def traced(self, node: Node) -> Tensor:
        """What torch.onnx made of a tensor."""
        return tensor(self.translation.values[node])

    def signal(self, node: Node, data: Tensor, lo: int, hi: int) -> Signal:
        """`data`, which holds these steps of `node`."""
        flow, extent = self.flow.layout(node)
        sizes = self.shape(node)
        sizes[flow.axis] = extent.per_item
        rate = self.flow.rate(node)
        return Signal(data, self.clock, tuple(sizes), flow.axis, flow.run, rate, lo, hi)

    def result(self, node: Node, lo: int, hi: int, data: Tensor | None = None) -> Signal:
        """As `signal`, and declares the shape. By default `data` is the node's own translation."""
        data = self.traced(node) if data is None else data
        return self.signal(node, data, lo, hi).holding(data)

    def steps(self, node: Node, lo: int, hi: int) -> Signal:
        """These steps of an earlier node."""
        signal = self.signals[node]
        if lo < signal.lo and signal.run is not None:
            self.remembered.append(node)
        return signal.between(lo, hi)

    def varying(self, node: Node) -> Signal:
        """The signal of `node`, as one whose steps need not be equal."""
        signal = self.signals[node]
        if signal.run is not None:
            return signal
        ready = self.flow.ready(node)
        return replace(signal.between(min(ready, 0), ready), run=signal.sizes[signal.axis])

    def end_of(self, node: Node) -> Tensor | None:
        """The tensor's length, if a run can reach past it."""
        return self.clock.length(node) if self.clock.is_buffered else None

    def feed(
        self, node: Node, data: Mapping[Node, Tensor], overlap: sympy.Expr = sympy.S.Zero
    ) -> None:
        """Give the translation of `node` this `data`. The sizes along time that it takes as
        arguments become those of a run, which is longer than its frames by `overlap` frames."""
        values = {each: x.value for each, x in data.items()}
        for size in filter(self.flow.counts_items, node.all_input_nodes):
            per_frame = sympy.expand(self.flow.formulas.of(size)).coeff(ITEMS)
            count = self.clock.size(sympy.expand(per_frame * (ITEMS + overlap)))
            values[size] = typed(scalar(count), []).value
        self.translation.feed(node, values)

    def past(self, kind: str, dtype: ir.DataType, shape: Sequence[sympy.Expr]) -> Tensor:
        """A new state. Its `present` must be given before the next one is made."""
        name = f"past.{len(self.states)}.{kind}"
        past = new_input(self.graph, name, dtype, self.clock.declared(shape))
        self.states.append((kind, past.value))
        return past

    def present(self, x: Tensor) -> None:
        past = self.states[-1][1]
        assert past.shape is not None
        self.graph.outputs.append(typed(x, past.shape.dims).value)

    def zeros(self, dtype: ir.DataType, shape: Sequence[sympy.Expr]) -> Tensor:
        zeros = (
            constant(0, dtype).expand(*map(self.clock.size, shape)) if shape else constant(0, dtype)
        )
        return typed(zeros, self.clock.declared(shape))

    def redirect(self, old: ir.Value, new: ir.Value, uses: Sequence[tuple[ir.Node, int]]) -> None:
        """Make `uses` of `old` read `new`, and later rules and the model's own outputs too."""
        values = self.translation.values
        values |= {node: new for node, value in values.items() if value is old}
        for reader, index in uses:
            reader.replace_input_with(index, new)
        for index in range(len(self.clock.causality.outputs)):
            if self.graph.outputs[index] is old:
                self.graph.outputs[index] = new
