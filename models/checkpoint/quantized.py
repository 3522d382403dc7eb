"""Checkpoints quantised by compressed-tensors or by ModelOpt, read as their dequantised weights."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ssmrt.models.checkpoint.settings import Settings, read_json
from ssmrt.models.checkpoint.tensors import StoredTensors, relative_name
from ssmrt.models.errors import CheckpointError

MODELOPT_CONFIG = "hf_quant_config.json"

_ADVICE = "use the fp32, fp16 or bf16 checkpoint"
_FORMATS = dict.fromkeys(
    (
        *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized"),
        *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"),
    )
)
_MODELOPT_ALGORITHMS = dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"))
_PARTS = ("", "_packed", "_shape", "_scale", "_global_scale", "_zero_point", "_g_idx")
# These are for runtimes that round activations and the KV cache as well. ssmrt keeps both exact.
_ACTIVATION_SCALES = tuple(
    f".{what}_{part}"
    for what in ("input", "output", "q", "k", "v")
    for part in ("scale", "global_scale", "zero_point")
)
_FP4_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@dataclass(frozen=True)
class Quantization:
    """What the config says and the tensors cannot: each module uses one of these."""

    packed_bits: Collection[int] = ()
    blocks: Collection[tuple[int, int]] = ()
    """The rows and columns that share a scale, where that is less than a whole row."""


def read_quantization(settings: Settings, folder: Path) -> Quantization | None:
    """None for a checkpoint that is not quantised. Refuses a layout that cannot be read."""
    if settings.has("quantization_config"):
        config = settings.section("quantization_config")
        readers = {"compressed-tensors": _compressed_tensors, "modelopt": _modelopt}
        method = config.values.get("quant_method")
        if not isinstance(method, str) or method not in readers:
            config.refuse("quant_method", f"only {' and '.join(readers)} are read, so {_ADVICE}")
        return readers[method](config)
    if (folder / MODELOPT_CONFIG).exists():
        return _modelopt(Settings(read_json(folder / MODELOPT_CONFIG), file=MODELOPT_CONFIG))
    return None


def _modelopt(config: Settings) -> Quantization:
    config = config.section("quantization") if config.has("quantization") else config
    config.choice("quant_algo", among=_MODELOPT_ALGORITHMS)
    return Quantization()


def _compressed_tensors(config: Settings) -> Quantization:
    config.choice("format", among=_FORMATS)
    if config.section("transform_config").values.get("config_groups"):
        config.refuse("transform_config", f"rotated weights are not supported, so {_ADVICE}")
    config.section("sparsity_config").choice("format", among={"dense": None}, default="dense")
    bits, blocks = set[int](), set[tuple[int, int]]()
    groups = config.section("config_groups")
    for group in map(groups.section, groups.values):
        group.choice("format", among=_FORMATS, default="mixed-precision")
        weights = group.section("weights")
        if not weights.values:
            continue
        if weights.size("num_bits", default=8) not in (4, 8):
            weights.refuse("num_bits", "only 4 and 8 bits are supported")
        bits.add(weights.size("num_bits", default=8))
        if weights.has("block_structure"):
            rows, columns = map(int, weights.numbers("block_structure", (1, 1)))
            blocks.add((max(rows, 1), max(columns, 1)))
        elif weights.has("group_size") and weights.values["group_size"] != -1:
            blocks.add((1, weights.size("group_size")))
    return Quantization(bits, blocks)


def dequantized(stored: StoredTensors, quantization: Quantization) -> StoredTensors:
    """`stored` with a plain weight for each quantised one. It is computed only when it is read."""
    tensors = {n: t for n, t in stored.tensors.items() if not n.endswith(_ACTIVATION_SCALES)}
    decoders = {}
    for name in [n.removesuffix("_scale") for n in tensors if n.endswith("weight_scale")]:
        parts = {part: tensors.pop(name + part) for part in _PARTS if name + part in tensors}
        decode = partial(_decoded, parts, quantization, stored.name_on_disk(name), stored.folder)
        name = relative_name(name, "")
        decoders[name] = decode
        tensors[name] = torch.empty(()).expand(_shape(parts) or ())
    return replace(stored, tensors=tensors, decoders=decoders)


def _shape(parts: Mapping[str, Tensor]) -> tuple[int, ...] | None:
    if "_packed" not in parts:
        return tuple(parts[""].shape) if "" in parts else None
    if parts["_packed"].dtype == torch.uint8:  # two FP4 values in a byte
        return (*parts["_packed"].shape[:-1], 2 * math.prod(parts["_packed"].shape[-1:]))
    sizes = parts["_shape"].flatten().tolist() if "_shape" in parts else []
    return tuple(sizes) if all(type(size) is int and size > 0 for size in sizes) else None


def _decoded(
    parts: Mapping[str, Tensor], quantization: Quantization, name: str, folder: Path
) -> Tensor:
    try:
        return _dequantize(parts, quantization)
    except CheckpointError:
        raise
    except (ValueError, RuntimeError, IndexError) as error:
        raise CheckpointError(
            f"the parts of quantised tensor {name!r} in {folder} do not fit each other or the "
            f"config's quantisation settings; use the config that was saved with them, or {_ADVICE}"
        ) from error


def _dequantize(parts: Mapping[str, Tensor], quantization: Quantization) -> Tensor:
    """(values - zero point) * scale, in fp32. Raises if the parts are inconsistent."""
    rows, columns = _shape(parts) or ()
    packed, scale, zero = parts.get("_packed"), parts["_scale"], parts.get("_zero_point")
    scale = torch.exp2(scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
    scale = scale.reshape(-1, 1) if scale.dim() < 2 else scale
    if packed is None:
        values = parts[""].float()
    elif packed.dtype == torch.uint8:
        codes = _unpack(packed, 4)
        values = _FP4_MAGNITUDES[codes % 8] * torch.where(codes < 8, 1, -1)
    else:
        words = packed.shape[1]
        (bits,) = (n for n in quantization.packed_bits if math.ceil(columns * n / 32) == words)
        values = _unpack(packed, bits)[:, :columns] - 2.0 ** (bits - 1)
        if zero is not None and zero.dtype == torch.int32:  # packed down the rows
            zero = _unpack(zero.T, bits)[:, :rows].T - 2 ** (bits - 1)
    if "_global_scale" in parts:
        scale = scale / parts["_global_scale"].float()

    row_of, column_of = _scale_indices(rows, columns, scale.shape, quantization)
    if "_g_idx" in parts and (parts["_g_idx"] >= 0).all():  # GPTQ's order of the columns
        column_of = parts["_g_idx"].long()
    if zero is not None:
        values -= zero.float().reshape(scale.shape)[row_of][:, column_of]
    return values.mul_(scale[row_of][:, column_of])


def _unpack(packed: Tensor, bits: int) -> Tensor:
    """The unsigned fields of each row's integers, from the lowest bits up."""
    shifts = torch.arange(0, 8 * packed.itemsize, bits, dtype=packed.dtype)
    fields: Tensor = (packed[..., None] >> shifts) & (2**bits - 1)
    return fields.flatten(1).int()


def _scale_indices(
    rows: int, columns: int, scales: tuple[int, ...], quantization: Quantization
) -> tuple[Tensor, Tensor]:
    """For each row and each column of a weight, that of its scale."""
    blocks = {(min(r, rows), min(c, columns)) for r, c in quantization.blocks}
    (height, width), *others = (
        (r, c)
        for r, c in blocks | {(rows, columns), (1, columns)}
        if (math.ceil(rows / r), math.ceil(columns / c)) == scales
    )
    if others:
        raise CheckpointError(
            f"a weight of {rows} x {columns} has as many scales in blocks of {(height, width)} as "
            f"in blocks of {others[0]}, and the config lists both; {_ADVICE}"
        )
    return torch.arange(rows) // height, torch.arange(columns) // width
