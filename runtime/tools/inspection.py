"""What runs each of a model's ops on a device, and why."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from ssmrt.runtime.format.model_file import DOMAIN
from ssmrt.runtime.native.handles import CompiledModule
from ssmrt.runtime.native.library import describe_library
from ssmrt.runtime.ort.devices import CPU_PROVIDER, Device
from ssmrt.runtime.ort.loaded_model import LoadedModel


@dataclass(frozen=True)
class OpPlacement:
    op: str
    count: int
    runs_on: str
    reason: str


def place_ops(model: LoadedModel) -> list[OpPlacement]:
    """Where the nodes of a model opened with `record_placement` went. Our own ops come first."""
    file, session, chosen = model.file, model.session, model.placement
    assigned: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for part in session.get_provider_graph_assignment_info():
        for node in part.get_nodes():
            assigned[node.domain, node.op_type][part.ep_name] += 1
    ops = sorted(file.ops.items(), key=lambda item: (item[0][0] != DOMAIN, -item[1], item[0]))

    compiled = model.compiled
    left = compiled.left if isinstance(compiled, CompiledModule) else []

    def place(domain: str, op: str) -> tuple[str, str]:
        if reasons := dict.fromkeys(node.reason for node in left if node.op == op):
            return _counted(assigned[domain, op]), f"left, as {'; '.join(reasons)}"
        if chosen.target is not None and (not left or assigned[domain, op]):
            kernel = "CUDA kernel" if chosen.on_cuda else f"CPU kernel ({describe_library().simd})"
            runs_on = f"ssmrt {kernel}" if domain == DOMAIN else chosen.provider
            return runs_on, "in a compiled region" if left else "the graph is compiled whole"
        return (_place_ours if domain == DOMAIN else _place_stock)(assigned[domain, op], chosen)

    return [
        OpPlacement(f"{domain}.{op}" if domain else op, count, *place(domain, op))
        for (domain, op), count in ops
    ]


def _place_ours(providers: Counter[str], device: Device) -> tuple[str, str]:
    if not providers:
        cause = "the library has no such kernel" if device.our_kernels else "the device asks for it"
        return f"function body on {device.provider}", cause
    if providers.keys() == {CPU_PROVIDER}:
        simd = describe_library().simd
        on_cpu = device.provider == CPU_PROVIDER
        cause = "the widest instruction set allowed here" if on_cpu else "no CUDA kernel took it"
        return f"ssmrt CPU kernel ({simd})", cause
    return "ssmrt CUDA kernel", f"registered for {device.provider}"


def _place_stock(providers: Counter[str], device: Device) -> tuple[str, str]:
    if not providers:
        return "-", "onnxruntime folded, fused or expanded it"
    if providers.keys() == {device.provider}:
        return device.provider, "not one of our ops"
    return _counted(providers), f"{device.provider} declined some, or they only compute shapes"


def _counted(providers: Counter[str]) -> str:
    if len(providers) < 2:
        return next(iter(providers), "-")
    return ", ".join(f"{provider} ({count})" for provider, count in providers.most_common())
