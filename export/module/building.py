"""From a module to the graph that is saved: substitute, trace, rewrite, attach the bodies."""

import io
from collections.abc import Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ssmrt.custom_ops.onnx import attach_bodies
from ssmrt.export.errors import ExportError
from ssmrt.export.module.call import Call
from ssmrt.export.module.dimensions import Axis
from ssmrt.export.passes.activation_fusion import fuse_activations
from ssmrt.export.passes.causal_convs import generalise_causal_convs, specialise_causal_convs
from ssmrt.export.passes.concat_forwarding import forward_concats
from ssmrt.export.passes.depthwise_fusion import fuse_depthwise
from ssmrt.export.passes.flip_removal import remove_flips
from ssmrt.export.passes.inlining import inline_bodies
from ssmrt.export.passes.norm_fusion import fuse_norms
from ssmrt.export.passes.scan_fusion import fuse_into_scans
from ssmrt.export.passes.slice_removal import remove_slices
from ssmrt.export.passes.state_exposure import expose_state
from ssmrt.export.passes.transpose_removal import remove_transposes
from ssmrt.export.tracing.patches import (
    free_sizes,
    model_files,
    recurrence_translations,
    substituted,
)
from ssmrt.export.tracing.patches.slice_writes import slice_write_translations
from ssmrt.export.tracing.trace import FixedSizeError, Pass, Traced, trace_call
from ssmrt.export.tracing.translations import Translations
from ssmrt.runtime.format.metadata import write_metadata


@dataclass(frozen=True)
class Plan:
    """Everything about an export but the module."""

    call: Call
    axes: Sequence[Axis]
    passes: Sequence[Pass]
    opset: int
    input_names: Sequence[str]
    translations: Translations
    inline: bool


def choose_passes(optimize: bool, depthwise: str, stream: bool) -> list[Pass]:
    if depthwise not in ("auto", "always", "never"):
        raise ExportError(f"depthwise is {depthwise!r}; use 'auto', 'always' or 'never'")
    passes: list[Pass] = [remove_slices]
    if optimize:
        if depthwise != "never":
            passes += [partial(fuse_depthwise, everywhere=depthwise == "always")]
        passes += [
            forward_concats,
            fuse_norms,
            generalise_causal_convs,
            remove_transposes,
            remove_flips,
        ]
        # Activations and gates that a transpose kept apart from their op are beside it now.
        passes += [fuse_activations, fuse_into_scans, specialise_causal_convs]
    return [*passes, expose_state] if stream else passes


def build(module: nn.Module, plan: Plan, output_names: Sequence[str] = ()) -> Traced:
    traced = _trace(module, plan, output_names)
    attach_bodies(traced.model)
    if plan.inline:
        inline_bodies(traced.model)
    traced.model.metadata_props.update(write_metadata())
    return traced


def _trace(module: nn.Module, plan: Plan, output_names: Sequence[str]) -> Traced:
    root = _Holder(module) if isinstance(module, torch.fx.GraphModule) else module
    attempt = partial(
        trace_call,
        root,
        plan.call,
        plan.axes,
        plan.input_names,
        output_names,
        passes=plan.passes,
        custom_translations=slice_write_translations()
        | recurrence_translations()
        | plan.translations,
        opset=plan.opset,
    )
    # PyTorch prints a partial graph when a trace fails.
    with substituted(root), redirect_stderr(io.StringIO()):
        if plan.axes and (files := model_files(module)):
            try:
                with free_sizes(root, files):
                    return attempt()
            except FixedSizeError:  # the real builtins would fix it too, and take the blame
                raise
            except ExportError:  # the model may need `int` as a type
                pass
        return attempt()


class _Holder(nn.Module):
    """PyTorch skips the hooks of a GraphModule at the root, and tracing relies on hooks."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self.inner(*inputs, **kwargs)
