"""After a mismatch: running the graph as it was before our rewrites, to see where it is wrong.

Nothing is traced again, so a refusal takes little longer than the export would have.
"""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
from torch import nn
from torch.fx import Node

from ssmrt.custom_ops.onnx import attach_bodies
from ssmrt.export.io.saving import save
from ssmrt.export.module.call import Call
from ssmrt.export.tracing.trace import Captured, finish
from ssmrt.export.verification.comparison import distance
from ssmrt.export.verification.running import open_session, run_file, runnable
from ssmrt.export.verification.submodules import describe_submodule, intermediates
from ssmrt.runtime.errors import SsmrtError
from ssmrt.runtime.types.tensors import Array


def run_as_traced(
    traced: Captured, call: Call, device: str, names: Sequence[str] = ()
) -> Sequence[Array]:
    """The model's outputs, or else the values that have these `names`."""
    model = traced.model.clone()
    if names:
        values = ir.convenience.create_value_mapping(model.graph)
        copies = [ir.node("Identity", [values[name]]) for name in names]
        model.graph.extend(copies)
        model.graph.outputs[:] = [copy.outputs[0] for copy in copies]
        for name, output in zip(names, model.graph.outputs, strict=True):
            output.type, output.shape = values[name].type, values[name].shape
    model = finish(replace(traced, model=model, result=None, alternatives=()), (), (), ())
    attach_bodies(model)
    with tempfile.TemporaryDirectory() as folder:
        save(model, written := Path(folder) / "trial.onnx")
        with runnable(model, written) as path, open_session(model, path, device) as session:
            return run_file(session, call)


def first_wrong_module(
    module: nn.Module, call: Call, traced: Captured, device: str, tolerance: float
) -> str | None:
    """A submodule is wrong if its part of the graph has results of the right shape, and none of
    them has the right values. None if the graph does not run."""
    results = _results_of_calls(traced)
    names = list(dict.fromkeys(name for each in results.values() for name in each))
    try:
        actual = dict(zip(names, run_as_traced(traced, call, device, names), strict=False))
    except SsmrtError:
        return None
    for (name, count, _), expected in intermediates(module, call).items():
        alike = [actual[n] for n in results[name, count] if actual[n].shape == expected.shape]
        if alike and all(distance(result, expected) > tolerance for result in alike):
            return describe_submodule(module, name)
    return describe_submodule(module, "")


def _results_of_calls(traced: Captured) -> dict[tuple[str, int], list[str]]:
    """For each call of a submodule, the names of the values that it makes for others to read."""
    values = ir.convenience.create_value_mapping(traced.model.graph)
    calls, counts = dict[str, tuple[str, int]](), Counter[str]()
    results = defaultdict[tuple[str, int], list[str]](list)
    for node in traced.program.graph.nodes:
        is_made = node.op == "call_function" and node.name in values
        for key, (name, _) in _scopes(node).items() if is_made else ():
            if key not in calls:
                calls[key] = name, counts[name]
                counts[name] += 1
            is_tensor = isinstance(values[node.name].type, ir.TensorType)
            if is_tensor and any(u.op == "output" or key not in _scopes(u) for u in node.users):
                results[calls[key]].append(node.name)
    return results


def _scopes(node: Node) -> dict[str, tuple[str, str]]:
    """The calls of submodules within which `node` was traced, with their names and classes."""
    return node.meta.get("nn_module_stack") or {}
