"""Tracing a user's module, with our ops in the place of its scans and its attention."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from ssmrt.export.errors import InternalError, TraceError
from ssmrt.export.module.call import Call
from ssmrt.export.module.plan import Plan
from ssmrt.export.module.snapshot import Snapshot
from ssmrt.export.sizes.dimensions import Axis
from ssmrt.export.streaming.resizing import resizing_translations
from ssmrt.export.tracing.guards import Guards
from ssmrt.export.tracing.patches import (
    free_sizes,
    model_files,
    recurrence_translations,
    substituted,
)
from ssmrt.export.tracing.patches.slice_writes import slice_write_translations
from ssmrt.export.tracing.trace import Captured, capture, capture_guards

T = TypeVar("T")


def capture_module(module: nn.Module, plan: Plan, axes: Sequence[Axis]) -> Captured:
    table = slice_write_translations() | recurrence_translations()
    table |= (resizing_translations() if plan.stream else {}) | plan.translations
    return _patched(module, axes, lambda root: capture(root, plan.call, axes, table, plan.opset))


def module_guards(module: nn.Module, call: Call, axes: Sequence[Axis]) -> Guards:
    return _patched(module, axes, lambda root: capture_guards(root, call, axes))


def _patched(module: nn.Module, axes: Sequence[Axis], trace: Callable[[nn.Module], T]) -> T:
    root = _Holder(module) if isinstance(module, torch.fx.GraphModule) else module

    def attempt() -> T:
        with Snapshot(module, values=False):  # a trace leaves fake tensors in any cache
            return trace(root)

    with substituted(root):
        if axes and (files := model_files(module)):
            try:
                with free_sizes(root, files):
                    return attempt()
            except (TraceError, InternalError):  # the model may need `int` as a type
                pass
        return attempt()


class _Holder(nn.Module):
    """PyTorch skips the hooks of a GraphModule at the root, and tracing relies on hooks."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self.inner(*inputs, **kwargs)
