"""What a model's device means for the engine: its runner, its pools' types and a step's size."""

import functools
from dataclasses import replace

from ssmrt.runtime.engine.cache.capacity import Capacity
from ssmrt.runtime.engine.runners.base import ModelRunner
from ssmrt.runtime.engine.runners.native import NativeRunner
from ssmrt.runtime.engine.runners.ort import CopyingRunner, InPlaceRunner
from ssmrt.runtime.engine.runners.ort_pools import GpuPool, HostPool
from ssmrt.runtime.errors import DeviceError, InferenceError, ModelError
from ssmrt.runtime.format.model_file import BFLOAT16
from ssmrt.runtime.format.signature import PackedLayout
from ssmrt.runtime.host import available_memory, default_threads, physical_cores
from ssmrt.runtime.native import binding
from ssmrt.runtime.native.cuda_driver import Gpu
from ssmrt.runtime.native.library import last_error
from ssmrt.runtime.ort.devices import CPU_PROVIDER
from ssmrt.runtime.ort.errors import ORT_ERRORS, one_line
from ssmrt.runtime.ort.loaded_model import LoadedModel
from ssmrt.runtime.ort.provider import HOST
from ssmrt.runtime.types.tensors import StateSpec


def make_runner(model: LoadedModel, layout: PackedLayout, capacity: Capacity) -> ModelRunner:
    """`layout` must come from `stored_layout`."""
    model.require_open()
    try:
        if model.native is not None:
            return NativeRunner(model, layout, capacity)
        if (gpu := _pool_gpu(model)) is not None:
            return InPlaceRunner(model, layout, capacity, functools.partial(GpuPool, gpu=gpu))
        if model.placement.provider == CPU_PROVIDER:
            return InPlaceRunner(model, layout, capacity, HostPool)
        return CopyingRunner(model, layout, capacity)
    except InferenceError:
        reason = last_error()
    except ORT_ERRORS as error:
        reason = one_line(error)
    raise DeviceError(f"the state pools cannot be allocated ({reason}); lower state_bytes")


def _pool_gpu(model: LoadedModel) -> Gpu | None:
    placement = model.placement
    return Gpu(placement.gpu) if placement.on_cuda and placement.our_kernels else None


def free_pool_memory(model: LoadedModel) -> int:
    """The free bytes where this model's pools belong."""
    gpu = _pool_gpu(model)
    return gpu.free_memory() if gpu else available_memory()


def spare_device_bytes(model: LoadedModel, free_bytes: int, capacity: Capacity) -> int:
    """The most that the prefix cache may keep on a compiled model's GPU."""
    target = model.placement.target
    if model.native is None or target is None or target.place == HOST:
        return 0
    return max(free_bytes - capacity.nbytes, 0) // 4


def default_step_tokens(model: LoadedModel) -> int:
    # On two CPU cores, chunks of 256 prefill mamba2-130m as fast as chunks of 512, and chunks of
    # 128 a tenth slower. On sixteen, each core's share of 256 is too small to repay packing its
    # operands. A GPU needs thousands of tokens to fill its SMs.
    if model.placement.on_cuda:
        return 4096
    return 512 if (model.threads or default_threads() or physical_cores()) >= 8 else 256


def stored_layout(model: LoadedModel, state_dtype: str = "fp32") -> PackedLayout:
    """The model's layout, with its pools in the order and the types in which they are kept."""
    layout, is_bf16 = model.layout, state_dtype == "bf16"
    assert layout is not None and model.file.language is not None
    if is_bf16 and (model.native is None or not model.placement.on_cuda):
        raise DeviceError(
            f"state in bf16 needs a model that is compiled for a GPU, and the device is "
            f"'{model.device}'; use fp32"
        )
    if model.native is None:
        return layout
    damaged = ModelError(f"{model.file.path} lacks a language model's signature; export it again")
    try:
        info = model.native.info()
    except InferenceError:
        raise damaged from None
    specs = {spec.past: spec for spec in layout.slot_states + layout.paged_states}
    pools = info.pools[: info.pool_count]
    names = {pool.name.decode() for pool in pools}
    if names != specs.keys() or info.token_count != model.file.language.token_count:
        raise damaged
    if is_bf16 and not any(pool.follows_state_type for pool in pools):
        raise DeviceError(
            f"only Mamba-2 layers keep bf16 state, and {model.file.path} has none; use fp32"
        )
    slots: list[StateSpec] = []
    pages: list[StateSpec] = []
    for pool in pools:
        spec = specs[pool.name.decode()]
        spec = replace(spec, dtype=BFLOAT16) if is_bf16 and pool.follows_state_type else spec
        (pages if pool.first_axis == binding.PAGES else slots).append(spec)
    return replace(layout, slot_states=tuple(slots), paged_states=tuple(pages))
