"""Whether a model can run on its input in pieces, and on pieces of which lengths."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ssmrt.export.analysis.axis_flow import ITEMS, Along, AxisFlow, Mixed
from ssmrt.export.analysis.calls import Formulas, op_name, user_inputs, user_outputs, value_of
from ssmrt.export.errors import ExportError
from ssmrt.export.sizes.dimensions import Axis, Dimension
from ssmrt.export.tracing.source_lines import at, node_line

_LONGEST_FRAME = 1 << 20


class NotCausalError(ExportError):
    """Along this axis, the model in pieces would not give what it gives for the whole."""


class StatelessError(NotCausalError):
    """Nothing along this axis looks back, so it is likely not time."""


@dataclass(frozen=True)
class Causality:
    """How a model that is causal along one dimension streams."""

    axes: tuple[Axis, ...]
    """The inputs' axes of time."""
    symbols: frozenset[str]
    """PyTorch's names for their sizes."""
    frame: int
    """A piece must be a whole number of frames, so that every stride starts where it would."""
    carrying_state: tuple[Node, ...]
    output_axes: tuple[int | None, ...]
    """Each output's axis of time. One that has none describes the last step."""

    @property
    def time(self) -> Dimension:
        return self.axes[0].dimension


def causality(program: ExportedProgram, axes: Sequence[Axis]) -> Causality:
    """Analyse the model along `axes`, which are of one dimension."""
    inputs, name = user_inputs(program), axes[0].dimension.name
    sizes = {value_of(inputs[axis.input]).shape[axis.index].node.expr: axis for axis in axes}
    scales = {size: axis.scale for size, axis in sizes.items() if size.is_Symbol}
    frame = _frame(program.graph, scales)
    analysis = AxisFlow(program.graph, {s: scale * frame * ITEMS for s, scale in scales.items()})

    output_axes = []
    for node in user_outputs(program):
        flow = analysis.flows[node]
        if isinstance(flow, Mixed) or (isinstance(flow, Along) and not analysis.is_in_order(node)):
            cause = flow.cause if isinstance(flow, Mixed) else node
            raise NotCausalError(
                f"run in pieces along {name}, the model would not give what it gives for the "
                f"whole: {op_name(cause) or 'an input'}{at(node_line(cause))} looks ahead or "
                "across time, or depends on the position in a way that a stream cannot carry; "
                "export only the causal part with stream=True"
            )
        output_axes.append(flow.axis if isinstance(flow, Along) else None)
    if not analysis.looking_back:
        raise StatelessError(
            "the model has no scan and no causal convolution, so no state to stream with; "
            "export it without stream=True"
        )
    symbols = frozenset(symbol.name for symbol in scales)
    return Causality(tuple(axes), symbols, frame, tuple(analysis.looking_back), tuple(output_axes))


def _frame(graph: torch.fx.Graph, scales: dict[sympy.Symbol, int]) -> int:
    """The smallest multiple of the dimension at which no size in the graph is rounded."""
    tensors = (value for node in graph.nodes if isinstance(value := value_of(node), torch.Tensor))
    sizes = {str(size): size for tensor in tensors for size in tensor.shape}
    frame = 1
    while frame < _LONGEST_FRAME:
        formulas = Formulas({symbol: scale * frame * ITEMS for symbol, scale in scales.items()})
        rounded = {part for size in sizes.values() for part in formulas.of(size).atoms(sympy.floor)}
        rates = (part.args[0].coeff(ITEMS).as_coeff_Mul()[0] for part in rounded)
        factor = math.lcm(*(rate.q for rate in rates))
        if factor == 1:
            break
        frame *= factor
    return frame
