"""The GPU's GEMM candidates: each one forced, the heuristic's choices, and tuning."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from ssmrt.runtime import Session
from ssmrt.runtime.native.kernel_log import logging_kernels
from tests.custom_ops.problems import quantized_linear
from tests.runtime.provider.graphs import BF16, FP16, FP32, Graph, assert_close, onnx_type
from tests.runtime.provider.layers import TOLERANCES, convolve, declined, forcing, project, silu

pytestmark = pytest.mark.cuda
DENSE_16 = [(FP16, None), (BF16, None)]
QUANTIZED_16 = [(FP16, 4), (FP16, 8), (BF16, 4), (BF16, 8)]
DENSE_32 = [(FP32, None), (FP32, FP16), (FP32, BF16)]
DENSE, QUANTIZED = DENSE_32 + DENSE_16, [(FP32, 4), (FP32, 8), *QUANTIZED_16]
# The formats that each candidate takes, and numbers of rows around its tile's edges.
PLAIN = {
    "gemv": (DENSE + QUANTIZED, (1, 8, 19)),
    "gemm_small_m_sm90": (DENSE_16, (1, 43, 64)),
    "gemm_split_sm90": (DENSE_32, (1, 33, 700, 2100)),
    "gemm_split_sm80": (DENSE_32, (1, 64, 135)),
    "cublaslt": ([(FP32, None), *DENSE_16], (1, 65, 300)),
    "dequantize_cublaslt": (QUANTIZED_16, (32, 300)),
    "qgemm_sm90": (QUANTIZED_16, (1, 64, 135)),
    "many": (QUANTIZED, (1, 64, 135)),
    "few": (QUANTIZED, (1, 8, 19)),
    "general": (DENSE, (1, 4, 19)),
}


def choice_for(path, feeds):
    with Session(path, "ssmrt:cuda", 1) as session, logging_kernels(tune=False) as log:
        session.run(feeds)
    (choice,) = (choice for choice in log.choices if choice.op == "Gemm")
    return choice


def each_format(*kernels):
    cases = [(kernel, *kind) for kernel in kernels for kind in PLAIN[kernel][0]]
    return pytest.mark.parametrize(("kernel", "dtype", "bits"), cases, ids=str)


def prefill(path, k, dtype, tokens):
    """Saves a projection with a convolution of some of its features. Gives feeds and results."""
    g = Graph(k, dtype)
    y, layer = project(g, g.x, k, 392, None, biased=False)
    before, x, after = g.split(y, 128, 192, 72)
    y, updated, convolution = convolve(g, x, 192, 4)
    y = g.Cast(g.Concat(before, y, after, axis=1), to=onnx_type(FP32))
    g.save(path, y, updated, dtype=FP32)
    feeds = {"offsets": [0, tokens], "slots": [1], "past_lengths": [5]}
    feeds = {name: np.int32(indices) for name, indices in feeds.items()}
    feeds["pool"] = g.random.standard_normal((2, 3, 192)).astype(FP32)
    expected = layer(g.feeds(tokens)["x"].astype(float))
    expected[:, 128:320], state = convolution(expected[:, 128:320], **feeds)
    return feeds | g.feeds(tokens), [expected, state]


@each_format(*PLAIN)
def test_each_candidate_computes_a_plain_layer(kernel, dtype, bits, tmp_path):
    for k, n in [(72, 4), (1160, 1004)]:
        g = Graph(k, dtype)
        y, layer = project(g, g.x, k, n, bits, biased=kernel != "dequantize_cublaslt")
        with Session(g.save(tmp_path / f"{k}.onnx", y), "ssmrt:cuda", 1) as session:
            for feeds in map(g.feeds, PLAIN[kernel][1]):
                with forcing(kernel):
                    (found,) = session.run(feeds).values()
                assert_close(found, layer(feeds["x"].astype(float)), 2 * TOLERANCES[dtype])


@pytest.mark.parametrize("kernel", ["gemv", "gemm_split_sm90", "gemm_split_sm80"])
@pytest.mark.parametrize("stored", [FP32, FP16, BF16], ids=str)
def test_split_products_have_the_accuracy_and_range_of_fp32(kernel, stored, tmp_path):
    """Positive terms would show a biased sum, and every row has another magnitude."""
    g, most = Graph(4096), 3 if stored == FP16 else 15
    weight = np.abs(g.weight(200, 4096)) * np.logspace(-most, most, 200)[:, None]
    weight = weight.astype(stored)
    y = g.Gemm(g.x, weight if stored == FP32 else g.upcast(weight), transB=1)
    x = (np.abs(g.feeds(40)["x"]) * np.logspace(-15, 15, 40)[:, None]).astype(FP32)
    x[7] = np.nan
    with Session(g.save(tmp_path / "g.onnx", y), "ssmrt:cuda", 1) as session, forcing(kernel):
        (found,) = session.run({"x": x}).values()
    np.testing.assert_allclose(found, x.astype(float) @ weight.astype(float).T, rtol=1.5e-6)


@each_format("gemv", "many", "few", "general")
def test_candidates_compute_the_prologue_and_epilogue(kernel, dtype, bits, tmp_path):
    g = Graph(264, dtype)
    y, layer = project(g, g.RMSNorm(g.x, domain="ai.ssmrt"), 264, 70, bits)
    path = g.save(tmp_path / "g.onnx", g.silu(y))
    with Session(path, "ssmrt:cuda", 1) as session, forcing(kernel):
        found = session.run(g.feeds(3)).values()
    x = g.feeds(3)["x"].astype(float)
    x /= np.sqrt(np.mean(x * x, -1, keepdims=True))
    assert_close(found, [silu(layer(x))], TOLERANCES[dtype])


@pytest.mark.parametrize(("tokens", "kernel"), [(4, "gemv"), (5, "separate_norm")])
def test_a_wide_layers_norm_is_separate_from_five_tokens_on(tokens, kernel, tmp_path):
    g = Graph(5120, BF16)
    y, layer = project(g, g.RMSNorm(g.x, domain="ai.ssmrt"), 5120, 72, None)
    path, feeds = g.save(tmp_path / "g.onnx", y), g.feeds(tokens)
    with Session(path, "ssmrt:cuda", 1) as session:
        found = session.run(feeds).values()
    x = feeds["x"].astype(float)
    assert_close(found, [layer(x / np.sqrt(np.mean(x * x, -1, keepdims=True)))], TOLERANCES[BF16])
    assert choice_for(path, feeds).kernel == kernel


@pytest.mark.parametrize("kernel", ["gemm_conv_sm90", "cublaslt", "gemv", "general"])
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize("k", [136, 2560])
def test_a_convolution_is_right_whether_or_not_the_candidate_fuses_it(kernel, dtype, k, tmp_path):
    feeds, expected = prefill(tmp_path / "g.onnx", k, dtype, 300)
    with Session(tmp_path / "g.onnx", "ssmrt:cuda", 1) as session, forcing(kernel):
        found = session.run(feeds).values()
    assert_close(found, expected, TOLERANCES[dtype])


@pytest.mark.parametrize("kernel", ["gemm_gated_sm90", "cublaslt"])
@pytest.mark.parametrize(("dtype", "is_gate_first"), [(FP16, True), (BF16, False)], ids=str)
def test_swiglu_is_right_whether_or_not_the_candidate_fuses_it(
    kernel, dtype, is_gate_first, tmp_path
):
    order = 1 if is_gate_first else -1
    for k, n, lengths in [(136, 200, (9, 300)), (64, 4224, (380, 470, 500, 1100))]:
        g = Graph(k, dtype)
        y, layer = project(g, g.x, k, 2 * n, None, biased=False)
        gate, up = g.split(y, n, n)[::order]
        path = g.save(tmp_path / f"{k}.onnx", g.Mul(g.silu(gate), up))
        with Session(path, "ssmrt:cuda", 1) as session:
            for feeds in map(g.feeds, lengths):
                with forcing(kernel):
                    (found,) = session.run(feeds).values()
                gate, up = np.split(layer(feeds["x"].astype(float)), 2, axis=1)[::order]
                assert_close(found, silu(gate) * up, 2 * TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("dtype", "bits", "tokens", "on_hopper", "on_ampere"),
    [
        (BF16, None, 1, "gemv", "gemv"),
        (BF16, None, 64, "gemm_small_m_sm90", "cublaslt"),
        (BF16, None, 65, "cublaslt", "cublaslt"),
        (FP32, None, 1, "gemv", "gemv"),
        (FP32, BF16, 1, "gemv", "gemv"),
        (FP32, None, 512, "gemm_split_sm90", "gemm_split_sm80"),
        (FP32, FP16, 64, "gemm_split_sm90", "gemm_split_sm80"),
        (FP32, None, 20, "cublaslt", "cublaslt"),
        (BF16, 4, 1, "gemv", "gemv"),
        (BF16, 4, 256, "qgemm_sm90", "dequantize_cublaslt"),
        (BF16, 4, 512, "dequantize_cublaslt", "dequantize_cublaslt"),
        (FP32, 8, 2048, "many", "many"),
    ],
    ids=str,
)
def test_the_heuristic_picks(dtype, bits, tokens, on_hopper, on_ampere, tmp_path):
    g = Graph(256, dtype)
    y, _ = project(g, g.x, 256, 1024, bits, biased=False)
    choice = choice_for(g.save(tmp_path / "g.onnx", y), g.feeds(tokens))
    is_hopper = "architecture" not in declined(choice).values()
    assert choice.kernel == (on_hopper if is_hopper else on_ampere)


def test_candidates_say_why_they_decline(tmp_path):
    g = Graph(36, BF16)
    y, _ = project(g, g.RMSNorm(g.x, domain="ai.ssmrt"), 36, 8, None)
    choice = choice_for(g.save(tmp_path / "g.onnx", y), g.feeds(1))
    assert choice.kernel == "general"
    assert (
        declined(choice).items() >= {"gemv": "shape", "cublaslt": "option", "few": "type"}.items()
    )


def test_the_op_on_its_own_has_the_same_candidates_but_never_uses_cublaslt():
    call = quantized_linear((2048,), 256, 64, without=("bias",)).to(torch.bfloat16)
    with logging_kernels(tune=False) as log:
        call.op(**{name: x.cuda() for name, x in call.inputs.items()}, **call.attributes)
    (choice,) = log.choices
    assert (choice.op, declined(choice)["dequantize_cublaslt"]) == ("Gemm", "library")


def swiglu(path, k, dtype, tokens):
    g = Graph(k, dtype)
    gate, up = g.split(project(g, g.x, k, 400, None, biased=False)[0], 200, 200)
    g.save(path, g.Mul(g.silu(gate), up))
    return g.feeds(tokens), None


@pytest.mark.parametrize(
    ("problem", "bucket"),
    [(prefill, "fp16 n=392 k=136 m<=64 conv=prefill"), (swiglu, "fp16 n=400 k=136 m<=64 gating")],
)
def test_tuning_checks_and_times_every_candidate_that_takes_the_problem(problem, bucket, tmp_path):
    feeds, _ = problem(tmp_path / "g.onnx", 136, FP16, 60)
    np.savez(tmp_path / "in.npz", **feeds)
    command = [sys.executable, "-c", "from ssmrt.cli.main import main; main()", "tune", "g.onnx"]
    report = subprocess.check_output(
        [*command, "--device", "ssmrt:cuda", "--input", "in.npz", "--json"],
        env=os.environ | {"SSMRT_CACHE": str(tmp_path), "SSMRT_TUNING": "on"},
        cwd=tmp_path,
    )
    (choice,) = (each for each in json.loads(report)["kernels"] if each["op"] == "Gemm")
    assert choice["bucket"] == bucket
    assert all(each["declined"] or each["nanoseconds"] for each in choice["candidates"])
    assert sum(bool(each["nanoseconds"]) for each in choice["candidates"]) >= 3
