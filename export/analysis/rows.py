"""Whether the rows of a batch are independent, so that different clients may share a run."""

from collections.abc import Sequence

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ssmrt.export.analysis.axis_flow import ITEMS, Along, AxisFlow, Extent
from ssmrt.export.analysis.calls import Formulas, user_inputs, user_outputs, value_of


def has_independent_rows(program: ExportedProgram, carrying_state: Sequence[Node] = ()) -> bool:
    """Whether row i of every output depends on row i of each input, and on nothing else.

    A stream keeps state for the tensors in `carrying_state`, which needs such rows too.
    """
    batches = [next(iter(value_of(node).shape), None) for node in user_inputs(program)]
    symbols = [size.node.expr for size in batches if isinstance(size, torch.SymInt)]
    if not batches or len(symbols) < len(batches) or not all(s.is_Symbol for s in symbols):
        return False
    analysis = AxisFlow(program.graph, Formulas(dict.fromkeys(symbols, ITEMS)))

    def has_one_row_each(node: Node) -> bool:
        is_along = isinstance(analysis.flows[node], Along) and analysis.is_in_order(node)
        return is_along and analysis.extent(value_of(node)) == Extent(0, 1, 0)

    return all(map(has_one_row_each, user_outputs(program))) and all(
        map(analysis.is_in_order, carrying_state)
    )
