"""From stored tensors to a model's parameters and back, by a family's table of names."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ssmrt.models.checkpoint.tensors import EMBEDDING, HEAD, StoredTensors, is_plain
from ssmrt.models.errors import CheckpointError

# Buffers that some versions save, though the config determines them.
_DERIVED = re.compile(r"(.*\.)?(rotary_emb\.(original_)?inv_freq|mup_vector|b_c_rms|dt_rms)")
# Stored with heads and their channels on one axis.
_FLATTENED = ("mamba.D", "mamba.norm_weight")
_ENDS = {"embedding": EMBEDDING, "lm_head": "lm_head"}


@dataclass(frozen=True)
class PerExpert:
    """Tensors stored for each expert `{e}`, to be joined row-wise and stacked."""

    names: tuple[str, ...]


Source = str | PerExpert
Names = Mapping[str, Source | tuple[Source, ...]]
# One factor for a whole parameter, or a (row count, factor) for each band of its rows.
Scale = float | tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class Layout:
    """Where a family stores each of our parameters.

    Attributes:
        names: from our name of a parameter, or of a module above it, to the stored name. The
            longest match counts. A tuple lists alternatives, of which the first present is read.
        scales: constant multipliers to fold into our parameters, by their full names.
        unused: stored modules that take no part in computing the logits.
    """

    names: Names
    scales: Mapping[str, Scale] = field(default_factory=dict)
    unused: tuple[str, ...] = ()


def layer_names(layers: Iterable[int], names: Names) -> dict[str, tuple[Source, ...]]:
    """Repeat a table whose names are relative to one block and one stored layer."""
    return {
        f"blocks.{layer}.{ours}": tuple(_under(f"layers.{layer}.", s) for s in _options(stored))
        for layer in layers
        for ours, stored in names.items()
    }


def _options(sources: Source | tuple[Source, ...]) -> tuple[Source, ...]:
    return sources if isinstance(sources, tuple) else (sources,)


def _under(prefix: str, source: Source) -> Source:
    if isinstance(source, PerExpert):
        return PerExpert(tuple(prefix + name for name in source.names))
    return prefix + source


def fill(model: nn.Module, stored: StoredTensors, layout: Layout, *, copy: bool) -> None:
    """Replace each parameter of `model`, which is on the meta device, with the stored one.

    Every name and shape is checked before any weight is read. Parameters with one source become
    one tensor. Without `copy`, those that need no conversion stay memory-mapped.
    """
    targets = dict(model.named_parameters())
    names: Names = {**_ENDS, **layout.names}
    if "lm_head.weight" not in targets:
        names = {**names, "embedding": (EMBEDDING, HEAD)}
    plan: dict[str, tuple[str, ...]] = {}
    claimed: set[str] = set()
    for name, target in targets.items():
        options = [_expand(source, target, stored) for source in _sources(name, names)]
        plan[name] = next((o for o in options if o[0] in stored.tensors), options[0])
        claimed.update(*options)
        for part in plan[name]:
            _check(stored, part, _stored_shape(name, target, plan[name]))
    _refuse_leftovers(stored, claimed, layout.unused)
    _refuse_adapted_shared_weights(stored, plan)

    made: dict[tuple[str, ...], nn.Parameter] = {}
    for name, parts in plan.items():
        if parts not in made:
            value = _convert(name, targets[name], stored, parts, layout.scales.get(name, 1.0))
            if copy and value.data_ptr() == stored.tensors[parts[0]].data_ptr():
                value = value.clone()
            made[parts] = nn.Parameter(value, requires_grad=False)
        module, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(module), leaf, made[parts])


def as_stored(parameters: Mapping[str, Tensor], layout: Layout) -> dict[str, Tensor]:
    """Copies under the names and in the shapes that `fill` reads, for a family without experts."""
    tensors = {}
    for name, value in parameters.items():
        source = _sources(name, {**_ENDS, **layout.names})[0]
        assert isinstance(source, str)
        shape = _stored_shape(name, value, (source,))
        tensors[source] = value.detach().to("cpu", copy=True).reshape(shape)
    return tensors


def _sources(name: str, names: Names) -> list[Source]:
    module = name
    while module and module not in names:
        module = module.rpartition(".")[0]
    rest = name.removeprefix(module)
    return [s + rest if isinstance(s, str) else s for s in _options(names[module])]


def _expand(source: Source, target: Tensor, stored: StoredTensors) -> tuple[str, ...]:
    if isinstance(source, str):
        return (source,)
    # A config may claim millions of experts. One more than the stored tensors shows a missing one.
    count = min(len(target), len(stored.tensors) + 1)
    return tuple(name.format(e=e) for e in range(count) for name in source.names)


def _stored_shape(name: str, target: Tensor, parts: tuple[str, ...]) -> tuple[int, ...]:
    if len(parts) > 1:
        experts, rows, columns = target.shape
        return rows // max(len(parts) // experts, 1), columns
    if name.endswith(_FLATTENED):
        return (target.numel(),)
    if name.endswith("conv1d.weight"):
        return target.shape[0], 1, target.shape[1]
    return tuple(target.shape)


def _check(stored: StoredTensors, name: str, shape: tuple[int, ...]) -> None:
    tensor = stored.tensors.get(name)
    subject = f"tensor {stored.name_on_disk(name)!r} in {stored.folder}"
    if tensor is None:
        raise CheckpointError(
            f"{subject} is missing; the weights are incomplete or config.json is another model's"
        )
    if not is_plain(tensor):
        raise CheckpointError(
            f"{subject} is not a plain floating-point tensor ({tensor.dtype}, {tensor.layout}, "
            f"on {tensor.device}); use the fp32, fp16 or bf16 checkpoint"
        )
    if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
        raise CheckpointError(
            f"{subject} has shape {tuple(tensor.shape)}, but config.json implies {shape}; use the "
            "config that was saved with the weights"
        )


def _refuse_leftovers(stored: StoredTensors, claimed: set[str], unused: tuple[str, ...]) -> None:
    leftovers = [
        name
        for name, tensor in stored.tensors.items()
        if name not in claimed
        and tensor.numel()
        and not name.startswith(unused)
        and not _DERIVED.fullmatch(name)
    ]
    if leftovers:
        more = f" (and {len(leftovers) - 1} more)" if len(leftovers) > 1 else ""
        raise CheckpointError(
            f"unexpected tensor {stored.name_on_disk(leftovers[0])!r}{more} in {stored.folder}: "
            "the model in config.json has no place for it; use the config that was saved with "
            "the weights"
        )


def _refuse_adapted_shared_weights(
    stored: StoredTensors, plan: Mapping[str, tuple[str, ...]]
) -> None:
    """PEFT adapts each use of a shared weight separately, which one merged matrix cannot hold."""
    uses = Counter(part for parts in plan.values() for part in parts)
    for name in sorted(stored.adapted - {EMBEDDING, HEAD}):
        if uses[name] != 1:
            raise CheckpointError(
                f"the adapter changes {stored.name_on_disk(name)!r}, which several layers share, "
                "so it cannot be merged; train it without that module"
            )


def _convert(
    name: str, target: Tensor, stored: StoredTensors, parts: tuple[str, ...], scale: Scale
) -> Tensor:
    if len(parts) > 1:
        value = torch.empty(target.shape, dtype=target.dtype)
        for rows, part in zip(value.view(len(parts), -1), parts, strict=True):
            rows.copy_(stored.read(part).reshape(-1))
    else:
        value = stored.read(parts[0]).reshape(target.shape)
        if name.endswith("mamba.A"):
            value = -value.float().exp()
        if scale != 1.0:
            value = _scaled(value, scale)
        value = value.to(target.dtype).contiguous()
    is_converted = value.data_ptr() != stored.tensors[parts[0]].data_ptr()
    if (
        is_converted
        and target.dtype == torch.float16
        and any(end.isinf() for end in value.aminmax())
    ):
        raise CheckpointError(
            f"tensor {stored.name_on_disk(parts[0])!r} overflows fp16; use bf16 or fp32"
        )
    return value


def _scaled(value: Tensor, scale: Scale) -> Tensor:
    value = value.to(torch.float32, copy=True)
    runs = scale if isinstance(scale, tuple) else ((len(value), scale),)
    for rows, (_, factor) in zip(value.split([count for count, _ in runs]), runs, strict=True):
        rows.mul_(factor)
    return value
