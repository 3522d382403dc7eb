"""What a model's device means for the engine: where its pools lie, their types, a step's size."""

from dataclasses import replace

from ssmrt.runtime.errors import DeviceError
from ssmrt.runtime.format.model_file import BFLOAT16
from ssmrt.runtime.format.signature import PackedLayout
from ssmrt.runtime.native.cuda_driver import Gpu
from ssmrt.runtime.native.gpu_memory import GpuMemory, memory_of
from ssmrt.runtime.ort.devices import CUDA_PROVIDER
from ssmrt.runtime.ort.loaded_model import LoadedModel


def pool_gpu(model: LoadedModel) -> GpuMemory | None:
    """The GPU on which this model's pools belong, if they do not belong on the host."""
    placement = model.placement
    if placement.target is not None:
        return memory_of(placement.target)
    on_gpu = placement.provider == CUDA_PROVIDER and placement.our_kernels
    return Gpu(placement.gpu) if on_gpu else None


def default_step_tokens(model: LoadedModel) -> int:
    # On two CPU cores, pieces of 256 read mamba2-130m's prompts as fast as pieces of 512, and
    # pieces of 128 a tenth slower. An H100 takes 3 ms for 2048 tokens of that model.
    return 4096 if model.placement.on_cuda else 256


def stored_layout(model: LoadedModel, state_dtype: str) -> PackedLayout:
    """The model's layout, with the types that its pools are to have."""
    layout, graph = model.layout, model.graph_on_gpu
    assert layout is not None
    if state_dtype == "fp32":
        return layout
    if graph is None or not model.placement.on_cuda:
        raise DeviceError(
            f"state in bf16 needs a model that is compiled for a GPU, and the device is "
            f"'{model.device}'; use fp32"
        )
    slot_states = tuple(
        replace(spec, dtype=BFLOAT16) if graph.is_ssd_pool(spec.past) else spec
        for spec in layout.slot_states
    )
    if slot_states == layout.slot_states:
        raise DeviceError(
            f"only Mamba-2 layers keep bf16 state, and {model.file.path} has none; use fp32"
        )
    return replace(layout, slot_states=slot_states)
