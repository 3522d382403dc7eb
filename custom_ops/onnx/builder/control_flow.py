"""If and Loop, traced from Python functions, and a way to fail."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from ssmrt.custom_ops.onnx.builder.scope import current_scope, new_scope
from ssmrt.custom_ops.onnx.builder.tensor import BOOL, INT64, Tensor, arange, constant, node, scalar

Step = Callable[..., Sequence[Tensor]]


def branch(condition: Tensor, if_true: Step, if_false: Step) -> list[Tensor]:
    """Run one of two functions without arguments, whose results agree in type and rank."""

    def arm(function: Step) -> tuple[ir.Graph, list[Tensor]]:
        return _subgraph(lambda: [*function(), _deterrent()], [])

    (then_graph, results), (else_graph, _) = arm(if_true), arm(if_false)
    graphs = {"then_branch": then_graph, "else_branch": else_graph}
    values = current_scope().add("If", [condition.value], graphs, outputs=len(results))
    return [_like(value, result) for value, result in zip(values, results, strict=True)][:-1]


def scan(
    step: Step,
    carried: Sequence[Tensor],
    sliced: Sequence[Tensor],
    *,
    axis: int = 0,
    reverse: bool = False,
) -> list[Tensor]:
    """Run `step(*carried, *slices) -> (*carried, *outputs)` along axis 0 or 1, not empty.

    Returns the last carried values, then the outputs stacked along that axis.
    """
    # This is a Loop because OpenVINO's Scan cannot read values from outside its body.
    count = scalar(sliced[0].measure(axis))

    def body(turn: Tensor, _: Tensor, *state: Tensor) -> list[Tensor]:
        index = count - 1 - turn if reverse else turn
        return [constant(True, BOOL), *step(*state, *(x.take(index, axis) for x in sliced))]

    graph, (_, *results) = _subgraph(
        body, [(INT64, 0), (BOOL, 0), *((x.dtype, x.rank) for x in carried)]
    )
    inputs = [x.value for x in (count, constant(True, BOOL), *carried)]
    values = current_scope().add("Loop", inputs, {"body": graph}, outputs=len(results))
    outputs = [_like(value, x) for value, x in zip(values, carried, strict=False)]
    for value, result in zip(values[len(carried) :], results[len(carried) :], strict=True):
        stacked = _like(value, result, extra_axes=1)
        if reverse:
            stacked = stacked.take(count - 1 - arange(sliced[0].measure(axis)))
        outputs.append(stacked.swap(0, 1) if axis else stacked)
    return outputs


def require(faults: Tensor, checked: Tensor, rule: str) -> Tensor:
    """The int64 `checked`. If one of the booleans `faults` is true, the run fails, quoting `rule`.

    ONNX has no assertion. This is a Gather out of range, whose name the error message gives.
    """
    count = faults.to(INT64).sum(0)
    return checked + node("Gather", constant([0], INT64), count, rank=0, name=rule)


def _deterrent() -> Tensor:
    """An unused, empty result, for which OpenVINO's provider leaves an If to onnxruntime.

    In OpenVINO 2025.4 a graph with an If gives wrong values, and no error, on the run after the
    branch changes or a tensor grows.
    """
    return constant([])


def _like(value: ir.Value, model: Tensor, extra_axes: int = 0) -> Tensor:
    return Tensor(value, model.dtype, (None,) * (model.rank + extra_axes))


def _subgraph(
    function: Step, parameters: Sequence[tuple[ir.DataType, int]]
) -> tuple[ir.Graph, list[Tensor]]:
    with new_scope() as scope:
        inputs = [
            Tensor(ir.Value(name=scope.fresh_name()), dtype, (None,) * rank)
            for dtype, rank in parameters
        ]
        returned = function(*inputs)
        outputs = scope.as_outputs([result.value for result in returned])
        results = [_like(value, result) for value, result in zip(outputs, returned, strict=True)]
        # onnxruntime refuses a subgraph whose inputs and outputs have no type and rank.
        for tensor in (*inputs, *results):
            tensor.value.type = ir.TensorType(tensor.dtype)
            tensor.value.shape = ir.Shape([None] * tensor.rank)
        return scope.graph([x.value for x in inputs], outputs), results
