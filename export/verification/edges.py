"""Sizes at the edges of a file's rules: which are cheap to run, and refusing those outside."""

import math

import sympy
import torch

from ssmrt.export.analysis.calls import Formulas, value_of
from ssmrt.export.errors import InternalError
from ssmrt.export.module.building import Built
from ssmrt.export.module.call import Call
from ssmrt.export.sizes.dimensions import Sizes, resized, shapes_at
from ssmrt.export.verification.cases import describe
from ssmrt.export.verification.running import feeds_for
from ssmrt.runtime.format.stream_end import END, End, ending
from ssmrt.runtime.ort.errors import ORT_ERRORS
from ssmrt.runtime.ort.feeds import zero_state
from ssmrt.runtime.ort.loaded_model import LoadedModel
from ssmrt.runtime.session import session_over

# A size is run if it is within these, or within four times the example. The elements are those of
# every tensor in the graph; attention's scores are not among them, hence the limit on an axis.
_LONGEST_AXIS = 4096
_MOST_ELEMENTS = 1 << 26


def can_afford(built: Built, example: Call, sizes: Sizes) -> bool:
    def elements(sizes: Sizes) -> int:
        shapes = shapes_at(example, built.rules.axes, sizes)
        symbols = built.guards.symbols.items()
        formulas = Formulas({s: sympy.Integer(shapes[a.input][a.index]) for s, a in symbols})
        nodes = (node for node in built.program.graph.nodes if node.op == "call_function")
        tensors = (value for value in map(value_of, nodes) if isinstance(value, torch.Tensor))
        counts = (math.prod(formulas.shape(tensor), start=sympy.S.One) for tensor in tensors)
        return sum(int(count) for count in counts if count.is_Integer)

    if all(size <= 2 * dimension.example + 8 for dimension, size in sizes.items()):
        return True
    is_short = all(size <= max(4 * d.example, _LONGEST_AXIS) for d, size in sizes.items())
    return is_short and elements(sizes) <= max(4 * elements({}), _MOST_ELEMENTS)


def check_refusals(model: LoadedModel, built: Built, example: Call) -> None:
    """Just outside each rule, the graph must fail by itself, as it is to in stock onnxruntime."""
    rules = built.rules
    for _, sizes in (edge for rule in rules.enforced for edge in rules.edges(rule)):
        if not can_afford(built, example, sizes):
            continue
        feeds = feeds_for(session_over(model), resized(example, rules.axes, sizes))
        states = model.inputs[len(feeds) :]
        feeds |= {state.name: zero_state(state, model.inputs, feeds) for state in states}
        feeds = ending(feeds, End.AFTER_PIECE) if END.past in feeds else feeds
        try:
            model.run_unchecked(feeds, [output.name for output in model.outputs])
        except ORT_ERRORS:
            continue
        raise InternalError(f"the exported file does not refuse {describe(sizes)}")
