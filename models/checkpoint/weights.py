"""From stored tensors to a model's parameters and back, by a family's table of names."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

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


@dataclass(frozen=True)
class Rows:
    """A stored tensor that holds bands of so many rows, one after another, `groups` times."""

    name: str
    bands: tuple[int, ...]
    groups: int = 1


@dataclass(frozen=True)
class Joined:
    """Stored tensors to be joined row-wise, each with the groups of every band put together."""

    parts: tuple[Rows, ...]


Source = str | PerExpert | Joined
Names = Mapping[str, Source | tuple[Source, ...]]
# One factor for a whole parameter, or a (row count, factor) for each band of its rows.
Scale = float | tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class Layout:
    """Where a family stores each of our parameters.

    Attributes:
        names: from our name of a parameter, or of a module above it, to the stored name. The
            longest match counts. A tuple lists alternatives, of which the first that fits is read.
        scales: constant multipliers to fold into our parameters, by their full names.
        unused: stored modules that take no part in computing the logits.
    """

    names: Names
    scales: Mapping[str, Scale] = field(default_factory=dict)
    unused: tuple[str, ...] = ()


@dataclass(frozen=True)
class Storage:
    """How a checkpoint held a model's weights: their types, and the `scales` of its `Layout`."""

    types: frozenset[torch.dtype] = frozenset()
    scales: Mapping[str, Scale] = field(default_factory=dict)


def layer_names(
    layers: Iterable[int], names: Names, root: str = ""
) -> dict[str, tuple[Source, ...]]:
    """Repeat a table whose names are relative to one block and one stored layer."""
    return {
        f"blocks.{layer}.{ours}": tuple(
            _affixed(s, f"{root}layers.{layer}.") for s in _options(stored)
        )
        for layer in layers
        for ours, stored in names.items()
    }


def _options(sources: Source | tuple[Source, ...]) -> tuple[Source, ...]:
    return sources if isinstance(sources, tuple) else (sources,)


def _affixed(source: Source, prefix: str = "", suffix: str = "") -> Source:
    if isinstance(source, PerExpert):
        return PerExpert(tuple(prefix + name + suffix for name in source.names))
    if isinstance(source, Joined):
        return Joined(tuple(replace(p, name=prefix + p.name + suffix) for p in source.parts))
    return prefix + source + suffix


def fill(model: nn.Module, stored: StoredTensors, layout: Layout, *, copy: bool) -> None:
    """Replace each parameter of `model`, which is on the meta device, with the stored one.

    Every name and shape is checked before any weight is read. Parameters with one source become
    one tensor. Without `copy`, those that need no conversion stay memory-mapped.
    """
    targets = dict(model.named_parameters())
    names: Names = {**_ENDS, **layout.names}
    if "lm_head.weight" not in targets:
        names = {**names, "embedding": (EMBEDDING, HEAD)}
    chosen: dict[str, Source] = {}
    plan: dict[str, tuple[str, ...]] = {}
    claimed: set[str] = set()
    for name, target in targets.items():
        options = {s: _parts(name, target, s, stored) for s in _sources(name, names)}
        chosen[name] = max(options, key=lambda source: _likeness(options[source], stored))
        plan[name] = tuple(options[chosen[name]])
        claimed.update(*options.values())
        for part, shape in options[chosen[name]].items():
            _check(stored, part, shape)
    _refuse_leftovers(stored, claimed, layout.unused)
    _refuse_adapted_shared_weights(stored, plan)

    made: dict[tuple[str, ...], nn.Parameter] = {}
    for name, parts in plan.items():
        if parts not in made:
            value = _read(chosen[name], targets[name], stored, parts)
            value = _convert(name, targets[name], value, layout.scales.get(name, 1.0))
            if value.data_ptr() != stored.tensors[parts[0]].data_ptr():
                _refuse_overflow(value, stored.name_on_disk(parts[0]))
            elif copy:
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
        shape = _stored_shape(name, value)
        tensors[source] = value.detach().to("cpu", copy=True).reshape(shape)
    return tensors


def _sources(name: str, names: Names) -> list[Source]:
    module = name
    while module and module not in names:
        module = module.rpartition(".")[0]
    return [_affixed(s, suffix=name.removeprefix(module)) for s in _options(names[module])]


def _parts(
    name: str, target: Tensor, source: Source, stored: StoredTensors
) -> dict[str, tuple[int, ...]]:
    """The stored tensors of a parameter, in order, and the shape that each must have."""
    if isinstance(source, str):
        return {source: _stored_shape(name, target)}
    if isinstance(source, Joined):
        row = _stored_shape(name, target)[1:]
        return {part.name: (part.groups * sum(part.bands), *row) for part in source.parts}
    # A config may claim millions of experts. One more than the stored tensors shows a missing one.
    experts = range(min(len(target), len(stored.tensors) + 1))
    shape = target.shape[1] // len(source.names), target.shape[2]
    return {part.format(e=e): shape for e in experts for part in source.names}


def _likeness(parts: Mapping[str, tuple[int, ...]], stored: StoredTensors) -> tuple[bool, bool]:
    """Whether the first of `parts` is stored, and whether it has its shape."""
    name, shape = next(iter(parts.items()))
    tensor = stored.tensors.get(name)
    return tensor is not None, tensor is not None and _fits(tensor, shape)


def _fits(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    return [n for n in tensor.shape if n != 1] == [n for n in shape if n != 1]


def _stored_shape(name: str, target: Tensor) -> tuple[int, ...]:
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
    if not _fits(tensor, shape):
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


def _read(source: Source, target: Tensor, stored: StoredTensors, parts: tuple[str, ...]) -> Tensor:
    if isinstance(source, str):
        return stored.read(source).reshape(target.shape)
    value = torch.empty(target.shape, dtype=target.dtype)
    if isinstance(source, PerExpert):
        for rows, part in zip(value.view(len(parts), -1), parts, strict=True):
            rows.copy_(stored.read(part).reshape(-1))
        return value
    first = 0
    for each in source.parts:
        groups = stored.read(each.name).reshape(each.groups, sum(each.bands), *target.shape[1:])
        for band in groups.split(each.bands, 1):
            first, start = first + band.shape[0] * band.shape[1], first
            value[start:first] = band.flatten(0, 1)
    return value


def _convert(name: str, target: Tensor, value: Tensor, scale: Scale) -> Tensor:
    if name.endswith(".A"):  # stored as the logarithm of -A
        value = -value.float().exp()
    if scale != 1.0:
        value = _scaled(value, scale)
    return value.to(target.dtype).contiguous()


def _refuse_overflow(value: Tensor, stored_name: str) -> None:
    if value.dtype == torch.float16 and any(end.isinf() for end in value.aminmax()):
        raise CheckpointError(f"tensor {stored_name!r} overflows fp16; use bf16 or fp32")


def _scaled(value: Tensor, scale: Scale) -> Tensor:
    value = value.to(torch.float32, copy=True)
    runs = scale if isinstance(scale, tuple) else ((len(value), scale),)
    for rows, (_, factor) in zip(value.split([count for count, _ in runs]), runs, strict=True):
        rows.mul_(factor)
    return value
