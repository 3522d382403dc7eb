"""The CPU's GEMM candidates, each one forced, on weights of every type."""

import numpy as np
import pytest

from ssmrt.runtime import Session
from ssmrt.runtime.native.kernel_log import logging_kernels
from tests.runtime.provider.graphs import BF16, FP16, FP32, Graph, assert_close
from tests.runtime.provider.layers import TOLERANCES, forcing, project, silu

ON_BLOCKS = ["amx", "bf16_dot_product", "amx_emulated"]
FORMATS = [(FP32, None), (FP32, FP16), (FP32, BF16), (FP16, None), (BF16, None)]
FP32_ROUNDING = 1e-6  # two parts of bf16 in place of three would leave over twice this

each_format = pytest.mark.parametrize(("dtype", "stored"), FORMATS, ids=str)


def check_layer(path, kernel, dtype, stored, k, n, lengths):
    g = Graph(k, dtype)
    y, layer = project(g, g.x, k, n, stored)
    with Session(g.save(path, y), "ssmrt:host", 3) as session:
        for feeds in map(g.feeds, lengths):
            with forcing(kernel):
                found = session.run(feeds).values()
            tolerance = FP32_ROUNDING if dtype == FP32 else TOLERANCES[dtype]
            assert_close(found, [layer(feeds["x"].astype(float))], tolerance)


@each_format
@pytest.mark.parametrize("kernel", [*ON_BLOCKS, "general"])
def test_each_candidate_has_the_accuracy_of_its_activations(kernel, dtype, stored, tmp_path):
    check_layer(tmp_path / "a.onnx", kernel, dtype, stored, 19, 5, (9, 290))
    check_layer(tmp_path / "b.onnx", kernel, dtype, stored, 1601, 40, (70,))


@each_format
def test_the_gemv_takes_every_number_of_tokens(dtype, stored, tmp_path):
    for k, n in [(3, 1), (200, 197)]:
        check_layer(tmp_path / f"{k}.onnx", "general", dtype, stored, k, n, range(1, 9))


@pytest.mark.parametrize("kernel", ON_BLOCKS)
def test_blocks_compute_the_prologue_and_epilogue(kernel, tmp_path):
    g = Graph(72)
    y, layer = project(g, g.RMSNorm(g.x, domain="ai.ssmrt"), 72, 72, BF16)
    path = g.save(tmp_path / "g.onnx", g.Add(g.silu(y), g.x))
    with Session(path, "ssmrt:host,few_tokens=40", 1) as session, forcing(kernel):
        found = session.run(g.feeds(37)).values()
    x = g.feeds(37)["x"].astype(float)
    assert_close(found, [silu(layer(x / np.sqrt(np.mean(x * x, -1, keepdims=True)))) + x])


@pytest.mark.parametrize("kernel", ON_BLOCKS)
def test_a_nan_stays_in_its_token(kernel, tmp_path):
    g = Graph(40)
    path = g.save(tmp_path / "g.onnx", project(g, g.x, 40, 8, BF16)[0])
    x = g.feeds(12)["x"]
    x.view(np.uint32)[3, 5] = 0xFFFFFFFF  # which rounding up would turn into zero
    with Session(path, "ssmrt:host", 1) as session, forcing(kernel):
        (y,) = session.run({"x": x}).values()
    assert np.isnan(y).tolist() == [[token == 3] * 8 for token in range(12)]


@each_format
def test_the_heuristic_takes_amx_for_16_bits_and_never_the_emulation(dtype, stored, tmp_path):
    g = Graph(64, dtype)
    path = g.save(tmp_path / "g.onnx", project(g, g.x, 64, 64, stored)[0])
    with Session(path, "ssmrt:host", 1) as session, logging_kernels(tune=False) as log:
        session.run(g.feeds(128))
    (choice,) = log.choices
    offered = {each.name for each in choice.candidates if not each.declined}
    if "amx" in offered and (dtype != FP32 or stored == BF16):
        assert choice.kernel == "amx"
    else:
        assert choice.kernel == "general" or (choice.kernel, dtype) == ("bf16_dot_product", BF16)
