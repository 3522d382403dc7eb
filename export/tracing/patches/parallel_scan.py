"""mambapy's `pscan`, called by a model's own code, as one standard `Scan` node.

Its decays come already exponentiated, and may be zero or negative, so it is no `SelectiveScan`.
People copy that file into their projects, so the class is known by its name and parameters.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from onnx.defs import OpSchema
from torch import Tensor

from ssmrt.export.tracing.translations import Translations

_PARAMETERS = ["A_in", "X_in"]
# While torch.onnx translates, these take and return graph values, whatever their annotations say.
op: Any = onnxscript.opset18
# torch.onnx gives a node as many outputs as its schema lists, and ONNX's own lists one variadic.
_scan: Any = onnxscript.values.Op(
    op,
    "Scan",
    OpSchema(
        "Scan",
        "",
        op.version,
        inputs=[OpSchema.FormalParameter(name, "tensor(float)") for name in ("start", "A", "X")],
        outputs=[OpSchema.FormalParameter(name, "tensor(float)") for name in ("last", "H")],
        attributes=[
            OpSchema.Attribute("body", OpSchema.AttrType.GRAPH),
            OpSchema.Attribute("num_scan_inputs", OpSchema.AttrType.INT),
        ],
    ),
)


@torch.library.custom_op("ssmrt_export::recurrence", mutates_args=())
def _recurrence(start: Tensor, A: Tensor, X: Tensor) -> Tensor:
    """Every H[t] = A[t] * H[t - 1] + X[t], with time on the first axis."""
    states = [start]
    for decay, added in zip(A, X, strict=True):
        states.append(decay * states[-1] + added)
    return torch.stack(states[1:])


@_recurrence.register_fake
def _(start: Tensor, A: Tensor, X: Tensor) -> Tensor:
    return X.new_empty(X.shape)


@contextmanager
def parallel_scans_as_recurrences() -> Iterator[None]:
    """Replace the class's `forward`, which reaches it under any name it was imported by."""
    with ExitStack() as undo:
        for kind in torch.autograd.Function.__subclasses__():
            if kind.__name__ == "PScan" and "forward" in vars(kind):
                _, *parameters = inspect.signature(kind.forward).parameters
                if parameters == _PARAMETERS:
                    undo.callback(setattr, kind, "forward", vars(kind)["forward"])
                    setattr(kind, "forward", staticmethod(_forward))  # noqa: B010
        yield


def _forward(_context: object, A: Tensor, X: Tensor) -> Tensor:
    A, X = A.to(X.dtype).transpose(0, 1), X.transpose(0, 1)
    H: Tensor = _recurrence(X.new_zeros(X.shape[1:]), A, X)
    return H.transpose(0, 1)


def recurrence_translations() -> Translations:
    return {torch.ops.ssmrt_export.recurrence.default: _translate}


def _translate(start: ir.Value, A: ir.Value, X: ir.Value) -> Any:
    state, decay, added = (
        ir.Value(name=f"{X.name}.{name}", type=X.type) for name in ("state", "decay", "added")
    )
    kept = ir.node("Mul", [decay, state])
    new = ir.node("Add", [kept.outputs[0], added])
    seen = ir.node("Identity", new.outputs)
    for node in (kept, new, seen):
        node.outputs[0].name, node.outputs[0].type = f"{X.name}.{node.op_type}", X.type
    body = ir.Graph(
        [state, decay, added], [*new.outputs, *seen.outputs], nodes=[kept, new, seen], name="step"
    )
    return _scan(start, A, X, body=body, num_scan_inputs=2)[1]
