"""Whether a model can run on its input in pieces, and how late its outputs then come."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ssmrt.export.analysis.axis_flow import Along, Mixed, read_by_value
from ssmrt.export.analysis.calls import op_name, user_inputs, user_outputs, value_of
from ssmrt.export.analysis.op_axes import OUR_OPS
from ssmrt.export.analysis.time_flow import TimeFlow
from ssmrt.export.analysis.time_ops import Excerpt, Positions, Recurrence, Window
from ssmrt.export.errors import ExportError
from ssmrt.export.sizes.dimensions import Axis, Dimension
from ssmrt.export.tracing.source_lines import at, node_line


class NotCausalError(ExportError):
    """Along this axis, the model in pieces would not give what it gives for the whole."""


class StatelessError(NotCausalError):
    """Nothing along this axis looks back, so it is likely not time."""

    def __init__(self) -> None:
        super().__init__(
            "no step of the model reads another step, so it has no state to stream with; "
            "export it without stream=True"
        )


@dataclass(frozen=True)
class Causality:
    """How a model streams along one dimension. Lengths are in units of that dimension."""

    axes: tuple[Axis, ...]
    """The inputs' axes of time."""
    flow: TimeFlow
    outputs: tuple[Node, ...]
    nodes: tuple[Node, ...]
    """Those on whose values the outputs depend, in order."""
    is_buffered: bool = False
    """Whether the stream gathers its pieces into frames, and has an end to flush."""

    @property
    def time(self) -> Dimension:
        return self.axes[0].dimension

    @property
    def frame(self) -> int:
        return self.flow.frame

    @property
    def output_axes(self) -> list[int | None]:
        """Each output's axis of time. One that has none describes the stream so far."""
        flows = (self.flow.flows[node] for node in self.outputs)
        return [flow.axis if isinstance(flow, Along) else None for flow in flows]

    @cached_property
    def warm_up(self) -> int:
        """The frames that the first run of the model needs."""
        return max(1, *(self.flow.warm_up.get(node, 1) for node in self.nodes))

    @cached_property
    def look_ahead(self) -> int:
        """How far the latest output lags behind the complete frames."""
        lags = (Fraction(-self._ready(node), self.flow.rate(node)) for node in self._observed)
        return math.ceil(max(lags, default=0) * self.frame)

    @property
    def latency(self) -> int:
        """The most steps of the first input that must follow a step before its outputs come."""
        if not self.is_buffered:
            return 0
        has_whole_frames = self.time.only_for_tracing and not self.time.example % self.frame
        wait = 0 if has_whole_frames else self.frame - 1
        return (wait + max(self.look_ahead, (self.warm_up - 1) * self.frame)) * self.axes[0].scale

    @cached_property
    def frames_to_flush(self) -> int:
        """The frames that must follow the last complete one for every output to come out."""
        flow = self.flow
        missing = ((max(flow.overhangs(n)) - self._ready(n), flow.rate(n)) for n in self._observed)
        return max([0, *(-(-steps // rate) for steps, rate in missing)])

    @property
    def keeps_pace(self) -> bool:
        """Whether whole frames give their own steps of each output, no more and no fewer."""
        ends = ((self.flow.ready(node), self.flow.overhangs(node)[0]) for node in self._observed)
        return self.warm_up == 1 and all(ready >= 0 == extra for ready, extra in ends)

    @property
    def shortest(self) -> int:
        """The length below which a slice of the signal comes out short, and the rules fail."""
        values = (value_of(each) for node in self.nodes for each in (node, *node.all_input_nodes))
        sizes: Iterable[Any] = (
            n for value in values if isinstance(value, torch.Tensor) for n in value.shape
        )
        return self.flow.clamps.shortest(n.node.expr for n in sizes if not isinstance(n, int))

    @property
    def needs_whole_frames(self) -> bool:
        return self.frame > 1 and not self.flow.needing_whole_frames.isdisjoint(self.nodes)

    @property
    def reads_positions(self) -> bool:
        return any(isinstance(self.flow.ops.get(node), Positions) for node in self.nodes)

    @property
    def has_standard_recurrence(self) -> bool:
        """Whether an op other than our own carries a state from step to step."""
        recurrent = (node for node in self.nodes if isinstance(self.flow.ops.get(node), Recurrence))
        return any(op_name(node) not in OUR_OPS for node in recurrent)

    def _ready(self, node: Node) -> int:
        return min(self.flow.ready(node), 0)

    @cached_property
    def _observed(self) -> list[Node]:
        """The outputs that carry time, and the tensors whose last step the others describe."""
        flow = self.flow
        found = [node for node in self.outputs if isinstance(flow.flows[node], Along)]
        for node in self.nodes:
            op = flow.ops.get(node)
            if isinstance(op, Excerpt) and op.start < 0:
                found += flow.signals(node)
            elif isinstance(op, Recurrence) and self._gives_state(node):
                found.append(node)
        return found

    def _gives_state(self, node: Node) -> bool:
        results = (user for user in node.users if op_name(user) == "getitem")
        return any(user.args[1] and user in self.nodes for user in results)


def causality(program: ExportedProgram, axes: Sequence[Axis]) -> Causality:
    """Analyse the model along `axes`, which are of one dimension."""
    inputs, outputs = user_inputs(program), user_outputs(program)
    sizes = {value_of(inputs[axis.input]).shape[axis.index].node.expr: axis for axis in axes}
    scales = {size: axis.scale for size, axis in sizes.items() if size.is_Symbol}
    flow = TimeFlow(program.graph, scales, axes[0].dimension.example)
    for node in outputs:
        found = flow.flows[node]
        if isinstance(found, Mixed):
            raise _cannot_stream(found.cause, axes[0].dimension)
        if isinstance(found, Along) and not flow.is_sequence(node):
            raise NotCausalError(
                f"the output of {_describe(node)} has {axes[0].dimension.name} and another size "
                "on one axis, so its pieces could not be joined; give each an axis of its own"
            )
    needed = set(outputs)
    for node in reversed(program.graph.nodes):
        needed.update(read_by_value(node) if node in needed else ())
    nodes = tuple(node for node in program.graph.nodes if node in needed)
    ops = (flow.ops[node] for node in nodes if node in flow.ops)
    if all(isinstance(op, Window) and op.span == op.stride == 1 for op in ops) and flow.frame == 1:
        raise StatelessError
    return Causality(tuple(axes), flow, tuple(outputs), nodes)


def _cannot_stream(cause: Node, time: Dimension) -> NotCausalError:
    return NotCausalError(
        f"the model cannot stream along {time.name}: {_describe(cause)} reads across time without "
        "bound, or depends on the signal's length; make that layer causal, or export only the "
        "part before it with stream=True"
    )


def _describe(node: Node) -> str:
    """The op, its line and the submodule that it is in."""
    path, kind = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", ""))
    layer = f" in layer {path!r} ({str(kind).rpartition('.')[2]})" if path else ""
    return f"{op_name(node) or 'an input'}{at(node_line(node))}{layer}"
