"""What only the CUDA backward kernels can get wrong: tiles, passes, grids, streams and memory."""

import ctypes
import json
import math
from contextlib import contextmanager
from itertools import accumulate

import pytest
import torch

from ssmrt.custom_ops import selective_scan, ssd_scan
from ssmrt.custom_ops.core import native
from tests.custom_ops.test_scan_backward import gradients

pytestmark = pytest.mark.cuda

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def scan_inputs(op, lengths, row, groups, d_state, dtype, without=(), **options):
    """`lengths` is (batch, length), or a list of packed lengths. Rows have aligned gaps of NaN."""
    torch.manual_seed(0)
    tokens, pool = lengths, lengths[0]
    if isinstance(lengths, list):
        tokens, pool = (sum(lengths),), len(lengths) + 1
        options |= {
            "offsets": torch.tensor([0, *accumulate(lengths)]).int(),
            "slots": torch.randperm(pool)[1:].int(),
            "past_lengths": (torch.arange(1, pool) % 3).int(),
        }

    def activations(*shape):
        size = math.prod(shape)
        gapped = torch.full((*tokens, size + 8), torch.nan, dtype=dtype)
        return gapped[..., :size].normal_().unflatten(-1, shape)

    units = row[0]
    arguments = {
        **{name: activations(*row) for name in "xz"},
        **{name: activations(groups, d_state) for name in "BC"},
        "dt": activations(units),
        "A": -(torch.randn(units if op is ssd_scan else (units, d_state)) - 1).exp(),
        "D": torch.randn(row if options.pop("D_per_channel", False) else units),
        "dt_bias": torch.randn(units) - 3,
        "state": torch.randn(pool, *row, d_state),
    }
    return {name: value for name, value in arguments.items() if name not in without} | options


@contextmanager
def backward_kernel(name):
    """The choice belongs to a thread, so autograd must not hand the work to another."""
    library = native._library()
    library.ssmrt_end_kernel_log.restype = ctypes.c_char_p
    library.ssmrt_prefer_kernel(name.encode())
    library.ssmrt_begin_kernel_log(0)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        library.ssmrt_prefer_kernel(None)
        choices = json.loads(library.ssmrt_end_kernel_log())["choices"]
    assert [each["kernel"] for each in choices if each["op"] == "SSDScanBackward"] == [name]


@pytest.fixture(autouse=True)
def scratch_starts_as_nan(monkeypatch):
    allocate = native._Scratch.allocate

    def poisoned(scratch, size):
        address = allocate(scratch, size)
        if address:
            scratch._tensors[-1].fill_(255)
        return address

    monkeypatch.setattr(native._Scratch, "allocate", poisoned)


def assert_right(op, arguments, found):
    expected = gradients(op.reference, arguments, "cpu", wide=True)
    errors = {
        name: float((found[name] - right).norm() / right.norm()) for name, right in expected.items()
    }
    tolerance = TOLERANCES[arguments["x"].dtype]
    assert not {name: error for name, error in errors.items() if not error < tolerance}


SSD_CASES = {
    "one_tile": ((1, 64), (1, 64), 1, 64, ["z", "D", "dt_bias", "state"], {}),
    "dense": ((2, 200), (3, 64), 1, 128, ["z"], {}),
    "packed": ([70, 0, 1, 64, 129, 3], (4, 24), 2, 40, [], {"dt_min": 0.02, "dt_max": 0.2}),
    "slices_and_passes": ((1, 100), (2, 136), 1, 200, [], {"D_per_channel": True}),
    "heads_share_a_block": ([2] * 140 + [70], (5, 8), 1, 72, ["z"], {}),
    "a_group_for_each_head": ((1, 130), (3, 32), 3, 32, ["D"], {}),
}


@pytest.mark.parametrize("case", SSD_CASES)
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        ("tiles_hopper", torch.bfloat16),
        ("tiles", torch.bfloat16),
        ("tiles", torch.float16),
        ("tiles_one_stage", torch.float16),
        ("general", torch.float32),
        ("general", torch.float16),
    ],
    ids=str,
)
def test_each_ssd_kernel_gives_the_gradients_of_the_reference(case, kernel, dtype):
    *sizes, without, options = SSD_CASES[case]
    arguments = scan_inputs(ssd_scan, *sizes, dtype, without, **options)
    with backward_kernel(kernel):
        found = gradients(ssd_scan, arguments, "cuda")
    assert_right(ssd_scan, arguments, found)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    ("lengths", "channels", "groups", "d_state", "reverse"),
    [((2, 150), 96, 1, 16, False), ([33, 0, 1, 16, 50], 80, 2, 37, True)],
)
def test_the_selective_kernel_does_too(lengths, channels, groups, d_state, reverse, dtype):
    op = selective_scan
    arguments = scan_inputs(op, lengths, (channels,), groups, d_state, dtype, reverse=reverse)
    assert_right(op, arguments, gradients(op, arguments, "cuda"))


@pytest.mark.parametrize(
    ("op", "lengths", "row", "d_state", "dtype"),
    [
        (ssd_scan, (66000, 2), (3, 8), 8, torch.float16),
        (ssd_scan, (66000, 2), (1, 2), 2, torch.float32),
        (ssd_scan, (1, 2), (66000, 2), 2, torch.float32),
        (selective_scan, (66000, 2), (35,), 2, torch.float32),
        (selective_scan, (13000, 2), (35,), 17, torch.float32),
        (selective_scan, (1, 2), (66000,), 2, torch.float32),
    ],
)
def test_very_many_rows_or_channels(op, lengths, row, d_state, dtype):
    arguments = scan_inputs(op, lengths, row, 1, d_state, dtype)
    assert_right(op, arguments, gradients(op, arguments, "cuda"))


def test_tensor_cores_repeat_to_the_last_bit():
    arguments = scan_inputs(ssd_scan, (3, 1000), (24, 64), 1, 128, torch.bfloat16)
    first, second = (gradients(ssd_scan, arguments, "cuda") for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(("op", "row"), [(ssd_scan, (2, 16)), (selective_scan, (32,))])
def test_both_passes_wait_for_the_current_stream(op, row):
    arguments = scan_inputs(op, (2, 70), row, 1, 16, torch.float32)
    arguments = {name: tensor.cuda() for name, tensor in arguments.items()}
    x = arguments.pop("x").requires_grad_()

    def late(tensor):
        result = torch.full_like(tensor, torch.nan)
        torch.cuda._sleep(10**8)
        return result.copy_(tensor)

    def x_gradient(delay):
        y = op(delay(x), **arguments)[0]
        return torch.autograd.grad(y, x, delay(y.detach()))[0].cpu()

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        assert torch.equal(x_gradient(torch.clone), x_gradient(late))


def test_scratch_memory_is_torchs_and_running_out_of_it_says_so(monkeypatch):
    arguments = scan_inputs(ssd_scan, (1, 70), (2, 16), 1, 16, torch.float32)
    before = torch.cuda.memory_allocated()
    with torch.autograd.set_multithreading_enabled(False):  # its thread lets go of results late
        gradients(ssd_scan, arguments, "cuda")
    assert torch.cuda.memory_allocated() == before

    allocate = native._Scratch.allocate
    monkeypatch.setattr(
        native._Scratch, "allocate", lambda self, size: allocate(self, size + 2**42)
    )
    with pytest.raises(torch.OutOfMemoryError):
        gradients(ssd_scan, arguments, "cuda")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "row", "d_state"),
    [(ssd_scan, (24, 64), 64), (ssd_scan, (24, 64), 62), (selective_scan, (1536,), 9)],
)
def test_the_last_of_many_equal_sequences_lies_past_2_to_the_31(op, row, d_state):
    if torch.cuda.get_device_properties().total_memory < 70e9:
        pytest.skip("needs a GPU with 70 GB")
    one = scan_inputs(op, (1, 2048), row, 1, d_state, torch.bfloat16, ["z", "state"])
    arguments = {name: tensor.cuda() for name, tensor in one.items()}
    leaves = {
        name: torch.cat([arguments[name]] * 730).requires_grad_() for name in ("x", "dt", "B", "C")
    }
    y = op(**arguments | leaves)[0]
    assert y.numel() > 2**31
    for gradient in torch.autograd.grad(y, [*leaves.values()], y):
        assert gradient[0].any()
        assert torch.equal(gradient[0], gradient[-1])
