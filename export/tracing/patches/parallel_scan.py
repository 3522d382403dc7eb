"""mambapy's `pscan`, called by a model's own code, as one standard `Scan` node.

Its decays come already exponentiated, and may be zero or negative, so it is no `SelectiveScan`.
People copy that file into their projects and edit it. The class's name and parameters make it a
candidate, and it is replaced only if it computes the plain recurrence.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ssmrt.export.equivalence import Substitute
from ssmrt.export.tracing.corrections.cumulative import Emit, scan
from ssmrt.export.tracing.translations import Translations

_PARAMETERS = ["A_in", "X_in"]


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
                    setattr(kind, "forward", staticmethod(_checked(kind.forward)))  # noqa: B010
        yield


def _checked(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def alone(A_in: Tensor, X_in: Tensor) -> Tensor:
        return forward(FunctionCtx(), A_in, X_in)

    substitute = Substitute(alone, _pscan, dict.fromkeys(_PARAMETERS, 1))
    return lambda context, A, X: substitute.instead_of(partial(forward, context), A, X)


def _pscan(A_in: Tensor, X_in: Tensor) -> Tensor:
    if A_in.is_complex() or X_in.is_complex():
        raise TypeError("ONNX has no complex arithmetic")
    A, X = A_in.to(X_in.dtype).transpose(0, 1), X_in.transpose(0, 1)
    H: Tensor = _recurrence(X.new_zeros(X.shape[1:]), A, X)
    return H.transpose(0, 1)


def recurrence_translations() -> Translations:
    return {torch.ops.ssmrt_export.recurrence.default: _translate}


def _translate(start: ir.Value, A: ir.Value, X: ir.Value) -> Any:
    def step(emit: Emit, state: ir.Value, added: ir.Value, decay: ir.Value) -> ir.Value:
        return emit("Add", emit("Mul", decay, state), added)

    return scan(start, [X, A], step, axis=0)
