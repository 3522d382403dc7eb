"""Offsets into memory pass 2^31 and 2^32 elements."""

import math
import mmap

import pytest
import torch

from tests.custom_ops import problems
from tests.custom_ops.batches import dense, packed
from tests.custom_ops.calls import FP16, TOLERANCES, assert_close

CALLS = {
    "ssd_scan": lambda: problems.ssd_scan(packed(68, 1, 1), 2, 64, 128, 1),
    "selective_scan": lambda: problems.selective_scan(packed(68, 1, 1), 32, 16, 1),
    "mamba3_scan": lambda: problems.mamba3_scan(packed(68, 1, 1)),
    "causal_conv1d": lambda: problems.causal_conv1d(packed(68, 1, 1), 40),
    "rms_norm": lambda: problems.rms_norm(70, 40),
    "attention": lambda: problems.attention(packed(68, 2), 2, 1, 64, causal=True),
    "cached_attention": lambda: problems.cached_attention([(70, 69), (3, 1)], 2, 1, 64, 64),
}


def untouched(*shape, dtype):
    """A tensor that takes memory only where it is written."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
    try:
        memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags)
    except OSError:
        pytest.skip("this system does not overcommit memory")
    return torch.frombuffer(memory, dtype=dtype).view(shape)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", CALLS)
def test_tokens_and_slots_lie_past_four_billion_elements(name, device):
    def vast(*shape, dtype):
        if device == "cpu":
            return untouched(*shape, dtype=dtype)
        return allocate(*shape, dtype=dtype)

    call = CALLS[name]().to(FP16)
    inputs = {key: x if x.dtype == torch.int32 else x.to(device) for key, x in call.inputs.items()}
    rows, used = vast(70, 2**26, dtype=FP16), 0
    for key in inputs.keys() & call.op.row_axes.keys():
        x, used = inputs[key], used + 4096
        inputs[key] = rows[:, used : used + x[0].numel()].view(x.shape).copy_(x)

    outputs = {key: torch.empty_like(x, device=device) for key, x in call.blank_outputs().items()}
    pools = outputs.keys() & inputs.keys()
    # Only the CPU has address space for every pool of an op that has several.
    far = 2**32 // max(inputs[key][0].numel() for key in pools) if pools and device == "cpu" else 0
    for key in pools:
        outputs[key] = vast(far + len(inputs[key]), *inputs[key].shape[1:], dtype=inputs[key].dtype)
        outputs[key][far:] = inputs[key]
    inputs |= {key: outputs[key] for key in pools}
    inputs |= {key: inputs[key] + far for key in inputs.keys() & {"slots", "block_table"}}

    call.op.run_into(list(outputs.values()), **inputs, **call.attributes)
    for key, got in outputs.items():
        got = got[far:] if key in pools else got
        assert_close(got.cpu(), call.expected[key], TOLERANCES[FP16], key)


def allocate(*shape, dtype):
    try:
        return torch.empty(shape, dtype=dtype, device="cuda")
    except torch.OutOfMemoryError:
        pytest.skip("needs about 18 GB of free GPU memory")


@pytest.fixture(autouse=True)
def release_gpu_memory():
    yield
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["causal_conv1d", "ssd_scan", "selective_scan"])
def test_the_end_of_a_million_steps_of_4096_channels_matches_a_run_in_pieces(name):
    sizes = {"causal_conv1d": (4096,), "ssd_scan": (64, 64, 64, 1), "selective_scan": (4096, 16, 1)}
    period, repeats = 1025, 1024
    call = getattr(problems, name)(dense(1, period), *sizes[name]).replace(z=None).to(FP16)
    piece = {key: x.cuda() for key, x in call.inputs.items()}
    if name == "selective_scan":
        piece["dt"] = piece["x"]
    whole = {}
    for key in [key for key in piece if key in call.op.row_axes]:
        x = piece[key]
        if key == "dt" and x is piece["x"]:
            whole[key] = whole["x"]
        else:
            whole[key] = allocate(repeats, *x.shape[1:], dtype=FP16).copy_(x).flatten(0, 1)[None]
    y, state = allocate(*whole["x"].shape, dtype=FP16), torch.empty_like(piece["state"])
    call.op.run_into([y, state], **piece | whole, **call.attributes)

    for _ in range(repeats):
        last, piece["state"] = call.op(**piece, **call.attributes)
    assert_close(y[:, -period:].cpu(), last.cpu(), TOLERANCES[FP16])
    assert_close(state.cpu(), piece["state"].cpu(), TOLERANCES[FP16], "state")
