"""What only the CUDA attention, experts, depthwise and quantised kernels can get wrong."""

import os
import subprocess
import sys

import pytest
import torch

from ssmrt.custom_ops.core import native
from tests.custom_ops import problems
from tests.custom_ops.backends import EAGER_CUDA, check, on
from tests.custom_ops.batches import cases, dense
from tests.custom_ops.calls import BF16, FP16, FP32, TOLERANCES, assert_close
from tests.custom_ops.problems import (
    attention,
    cached_attention,
    depthwise_conv,
    moe,
    quantized_linear,
    quantized_moe,
)


def lowest_bias():
    """transformers' padding: the lowest finite number, in some rows on every key."""
    call = attention(dense(1, 3), 2, 1, 64, keys=600)
    hidden = torch.arange(600) < torch.tensor([600, 500, 0])[:, None]
    return call.replace(bias=(hidden * -3e38)[None, None])


def skewed(tokens, experts):
    """Router logits that give the experts from a few tokens to several groups of them."""
    noise = torch.randn(tokens, experts, generator=torch.Generator().manual_seed(0))
    return noise + torch.linspace(0, 2.5, experts)


@on(EAGER_CUDA)
@cases(
    rings_wrap=lambda: attention(dense(1, 130), 1, 1, 128, keys=1000),
    split_tiles=lambda: attention(dense(1, 70), 2, 1, 64, keys=1100, causal=True),
    split_masked=lambda: attention(dense(2, 2), 2, 1, 72, keys=900, mask_shape=(2, 1, 2, 1)),
    split_window=lambda: attention(dense(1, 2), 3, 1, 256, keys=1500, causal=True, window=700),
    split_mix=lambda: cached_attention([(1100, 40), (0, 0), (600, 1), (3, 1)], 3, 1, 128, 64),
    odd_pages=lambda: cached_attention([(300, 70), (530, 1)], 2, 1, 64, 96, window=290),
    group_past_a_tile=lambda: cached_attention([(130, 1), (5, 2)], 71, 1, 8, 16),
    encoder=lambda: attention(dense(2, 197), 2, 2, 64, mask_shape=(2, 1, 197, 197)),
    padded_keys=lambda: attention(dense(3, 77), 3, 3, 32, mask_shape=(3, 1, 1, 77)),
    longest_encoder=lambda: attention(dense(1, 530), 2, 2, 24, value_dim=40, keys=512),
    one_key=lambda: attention(dense(2, 19), 2, 2, 8, keys=1, mask_shape=(2, 2, 19, 1)),
    strips=lambda: depthwise_conv(170, (9, 16), (3, 3), channels_last=True, pads=(2, 0, 0, 3)),
    wide_strips=lambda: depthwise_conv(172, (9, 17), (3, 3), channels_last=True, pads=(2, 0, 0, 3)),
    wide_strides=lambda: depthwise_conv(12, (31, 18), (3, 3), channels_last=True, strides=(2, 2)),
    bands=lambda: depthwise_conv(9, (61, 8), (7, 7), batch=1, channels_last=True),
    narrow_band=lambda: depthwise_conv(2, (70, 129), (4, 17), multiplier=2, dilations=(2, 1)),
    widest_band=lambda: depthwise_conv(5, (18, 64), (5, 33), channels_last=True),
    long_line=lambda: depthwise_conv(2, (5000,), (13,), batch=1, strides=(2,)),
    deep_experts=lambda: moe((140,), 328, 136, 2, top_k=2),
    every_group_width=lambda: moe((700,), 288, 160, 9, top_k=2, router_logits=skewed(700, 9)),
    squared_relu=lambda: moe(
        (900,),
        160,
        416,
        70,
        top_k=6,
        gated=False,
        activation="relu2",
        router_logits=skewed(900, 70),
    ),
    deep_int4=lambda: quantized_linear((9,), 2500, 70, 4),
)
def test_tiles_and_splits(backend, call):
    check(backend, call)


@on(EAGER_CUDA)
def test_the_lowest_finite_bias_does_not_overflow(backend):
    call = lowest_bias()
    for dtype in (FP32, BF16):
        rounded = call.to(dtype)
        assert_close(backend.run(rounded)["y"], rounded.expected["y"], TOLERANCES[dtype])


@on(EAGER_CUDA)
@cases(
    attention_rows=lambda: attention(dense(66000, 2), 1, 1, 8),
    attention_heads=lambda: attention(dense(1, 2), 66000, 66000, 8),
    cached_heads=lambda: cached_attention([(1, 1)], 66000, 66000, 8, 2),
    expert_rows=lambda: moe((66000,), 8, 8, 3),
    expert_channels=lambda: moe((2,), 530000, 8, 2),
    images=lambda: depthwise_conv(2, (4, 2), (3, 3), batch=66000, channels_last=True),
    planes=lambda: depthwise_conv(66000, (4, 2), (3, 3), batch=1, channels_last=True),
    quantized_rows=lambda: quantized_linear((66000,), 8, 8),
    quantized_expert_rows=lambda: quantized_moe((66000,), 32, 32, 3),
)
def test_more_than_65535_rows_or_channels(backend, call):
    check(backend, call, [FP32, FP16])


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("op", "arguments", "kernels"),
    [
        ("attention", (dense(1, 130), 2, 1, 64), ["warpgroups", "warps", "general"]),
        (
            "depthwise_conv",
            (32, (32, 32), (3, 3)),
            ["wide_channels", "channels", "banded", "space", "direct"],
        ),
        ("moe", ((64,), 512, 32, 4), ["warpgroups", "groups", "vectors"]),
        ("quantized_linear", ((64,), 32, 512), ["many", "few"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_last_of_more_than_two_billion_outputs_is_right(op, arguments, kernels):
    if torch.cuda.mem_get_info()[0] < 18 * 2**30:
        pytest.skip("needs 18 GB of free GPU memory")
    options = {"channels_last": True} if op == "depthwise_conv" else {}
    call = getattr(problems, op)(*arguments, **options).to(FP16)
    expected = call.expected["y"]
    repeats = 2**31 // expected.numel() + 2
    inputs = {name: x.cuda() for name, x in call.inputs.items()}
    for name in inputs.keys() & {"q", "k", "v", "x", "router_logits"}:
        inputs[name] = inputs[name].repeat(repeats, *[1] * (inputs[name].dim() - 1))
    y = torch.empty((repeats * len(expected), *expected.shape[1:]), dtype=FP16, device="cuda")
    try:
        for kernel in kernels:
            native._library().ssmrt_prefer_kernel(kernel.encode())
            call.op.run_into([y.fill_(torch.nan)], **inputs, **call.attributes)
            assert_close(y[-len(expected) :].cpu(), expected, TOLERANCES[FP16], kernel)
    finally:
        native._library().ssmrt_prefer_kernel(None)
        del inputs, y
        torch.cuda.empty_cache()


@pytest.mark.cuda
def test_the_sm_80_paths_are_right_on_this_gpu():
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-k", "tiles_and_splits and mix"]
    subprocess.run(command, env=os.environ | {"SSMRT_CUDA_ARCH": "80"}, check=True)
