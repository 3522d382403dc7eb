"""The fusions that only a GPU uses, and the GEMM kernels that it picks, against float64."""

import numpy as np
import pytest

from ssmrt.runtime import Session
from tests.runtime.provider.graphs import (
    BF16,
    FP16,
    FP32,
    Graph,
    assert_close,
    compiled,
    onnx_type,
    run,
)
from tests.runtime.provider.layers import TOLERANCES, convolve, project, silu

pytestmark = pytest.mark.parametrize(
    "device", ["ssmrt:mock", pytest.param("ssmrt:cuda", marks=pytest.mark.cuda)]
)
ROUNDED_INPUTS = 2e-2  # the CPU's quantised kernels round activations to 8 bits
KINDS = [(FP32, None), (FP16, None), (BF16, None), (FP32, 4), (FP16, 8), (BF16, 4), (BF16, 8)]


def tolerance(dtype, bits, device):
    return ROUNDED_INPUTS if bits and "mock" in device else TOLERANCES[dtype]


@pytest.mark.parametrize(("dtype", "bits"), KINDS, ids=str)
@pytest.mark.parametrize(("inputs", "features"), [(40, 5003), (36, 33), (4136, 70), (20480, 9)])
def test_a_norm_a_product_and_its_epilogue_are_one_step(
    dtype, bits, inputs, features, device, tmp_path
):
    g = Graph(inputs, dtype)
    residual = g.Mul(g.Cast(g.x, to=onnx_type(FP32)), np.float32(1e5))  # beyond fp16
    scale = g.weight(inputs, dtype=FP32)
    u, total = g.RMSNorm(g.x, scale, "", residual, domain="ai.ssmrt", outputs=2)
    y, layer = project(g, u, inputs, features, bits)
    y = g.Cast(g.silu(y), to=onnx_type(FP32))
    path = g.save(tmp_path / "g.onnx", y, total, dtype=FP32)
    for options in ("few_tokens=20", "few_tokens=20,overlap=0", "without=tiles+norms"):
        with Session(path, f"{device},{options}", 1) as session:
            steps = session._backend.compiled.few_tokens.steps
            assert (steps == {"Linear": 1, "Pointwise": 1}) == ("without" not in options)
            for tokens in (1, 3, 8, 19):
                feeds = g.feeds(tokens)
                total = feeds["x"].astype(float) * (1 + 1e5)
                u = total / np.sqrt(np.mean(total**2, -1, keepdims=True)) * scale
                found = session.run(feeds).values()
                assert_close(found, [silu(layer(u)), total], tolerance(dtype, bits, device))


@pytest.mark.parametrize(("dtype", "bits"), [*KINDS[1:3], *KINDS[4:], (FP16, 4)], ids=str)
@pytest.mark.parametrize(
    ("inputs", "features"), [(72, 4), (1160, 10004), (4104, 300), (8, 16500), (8, 36500)]
)
def test_16_bit_layers_take_a_batch(dtype, bits, inputs, features, device, tmp_path):
    g = Graph(inputs, dtype)
    y, layer = project(g, g.x, inputs, features, bits)
    with Session(g.save(tmp_path / "g.onnx", y), device, 1) as session:
        for feeds in map(g.feeds, (64, 5, 43, 65, 135)):
            expected = layer(feeds["x"].astype(float))
            assert_close(session.run(feeds).values(), [expected], tolerance(dtype, bits, device))


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_rows_are_padded_where_only_parts_of_them_are_read(dtype, device, tmp_path):
    g = Graph(32, dtype)
    (y, layer), (whole, other) = project(g, g.x, 32, 72, None), project(g, g.Relu(g.x), 32, 8, None)
    gate, x, _ = g.split(y, 32, 32, 8)
    path = g.save(
        tmp_path / "g.onnx", g.RMSNorm(x, "", "", "", gate, domain="ai.ssmrt"), g.Relu(whole)
    )
    feeds = g.feeds(100)
    gate, x, _ = np.split(layer(feeds["x"].astype(float)), [32, 64], -1)
    x *= silu(gate)
    expected = x / np.sqrt(np.mean(x * x, -1, keepdims=True))
    expected = [expected, np.maximum(other(np.maximum(feeds["x"].astype(float), 0)), 0)]
    for options, matches in (("", {"padding": 1}), (",without=padding", {})):
        assert_close(run(path, device + options, feeds), expected, TOLERANCES[dtype])
        assert compiled(path, device + options).many_tokens.fusions == matches


@pytest.mark.parametrize(("dtype", "bits"), KINDS[3:], ids=str)
@pytest.mark.parametrize(("tokens", "features"), [(300, 75), (2100, 76)])
def test_quantised_layers_take_many_tokens(dtype, bits, tokens, features, device, tmp_path):
    g = Graph(136, dtype)
    y, layer = project(g, g.x, 136, features, bits, biased=False)
    found = run(g.save(tmp_path / "g.onnx", y), device, g.feeds(tokens))
    assert_close(found, [layer(g.feeds(tokens)["x"].astype(float))], tolerance(dtype, bits, device))


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_a_quantised_layer_takes_its_unquantised_features_and_their_norm(dtype, device, tmp_path):
    g = Graph(800, dtype)
    u = g.RMSNorm(g.x, domain="ai.ssmrt")
    (y, layer), (tail, rest) = project(g, u, 800, 100, 4), project(g, u, 800, 21, None)
    path = g.save(tmp_path / "g.onnx", g.Relu(tail), g.Relu(y))
    for options in ("", ",without=tails"):
        with Session(path, device + options, 1) as session:
            program = session._backend.compiled.few_tokens
            apart, joined = {"RMSNorm": 1, "Linear": 2}, {"Linear": 1, "Pointwise": 2}
            assert program.steps == (apart if options else joined)
            x = g.feeds(3)["x"].astype(float)
            x /= np.sqrt(np.mean(x * x, -1, keepdims=True))
            expected = [np.maximum(function(x), 0) for function in (rest, layer)]
            assert_close(session.run(g.feeds(3)).values(), expected, tolerance(dtype, 4, device))


@pytest.mark.parametrize(("dtype", "bits"), KINDS, ids=str)
@pytest.mark.parametrize("taps", [2, 4, 5])
def test_a_projection_takes_the_convolution_of_some_of_its_features(
    dtype, bits, taps, device, tmp_path
):
    g, channels = Graph(64, dtype), 45
    y, layer = project(g, g.x, 64, 72, bits)
    y, updated, convolution = convolve(g, g.split(y, 19, channels, 8)[1], channels, taps)
    path = g.save(tmp_path / "g.onnx", g.Cast(y, to=onnx_type(FP32)), updated, dtype=FP32)
    pool = g.random.standard_normal((4, taps - 1, channels)).astype(FP32)
    for options in ("", ",without=convolutions"):
        with Session(path, device + options, 1) as session:
            fusions = session._backend.compiled.few_tokens.fusions
            assert ("convolutions" in fusions) == (not options)
            for offsets in ([0, 1, 2, 3], [0, 2, 2, 3]):
                feeds = {"offsets": offsets, "slots": [3, 0, 1], "past_lengths": [7, 0, 1]}
                x = layer(g.feeds(3)["x"].astype(float))[:, 19 : 19 + channels]
                found = session.run(feeds | g.feeds(3) | {"pool": pool}).values()
                expected = convolution(x, **feeds, pool=pool)
                assert_close(found, expected, tolerance(dtype, bits, device))


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize(
    ("inputs", "parts", "taps"),
    [(8, (64, 64, 8), 2), (136, (192, 320, 200), 3), (776, (1536, 1792, 24), 4)],
)
def test_a_projection_takes_the_convolution_of_a_prompt(
    dtype, inputs, parts, taps, device, tmp_path
):
    g = Graph(inputs, dtype)
    y, layer = project(g, g.x, inputs, sum(parts), None, biased=False)
    before, x, after = g.split(y, *parts)
    y, updated, convolution = convolve(g, x, parts[1], taps)
    y = g.Cast(g.Concat(before, y, after, axis=1), to=onnx_type(FP32))
    path = g.save(tmp_path / "g.onnx", y, updated, dtype=FP32)
    pool = g.random.standard_normal((2, taps - 1, parts[1])).astype(FP32)
    lengths = (65, 81, 350, 500, 700, 2048, 2500) if "cuda" in device else (65, 81)
    for options in ("", ",without=convolutions"):
        with Session(path, device + options, 1) as session:
            assert ("convolutions" in session._backend.compiled.many_tokens.fusions) == (
                not options
            )
            for offsets in ([0, 30, 70], *([0, length] for length in lengths)):
                count, given = len(offsets) - 1, g.feeds(offsets[-1])
                feeds = {"offsets": offsets, "slots": [1, 0][:count], "pool": pool}
                feeds["past_lengths"] = [offsets[-1] % 4] * count
                expected = layer(given["x"].astype(float))
                x = expected[:, parts[0] : -parts[2]]
                x[:], state = convolution(x, **feeds)
                y, updated = session.run(feeds | given).values()
                assert_close([*y, updated], [*expected, state], TOLERANCES[dtype])


def test_features_that_something_else_reads_keep_their_own_convolution(device, tmp_path):
    g = Graph(64, BF16)
    y, _ = project(g, g.x, 64, 128, None, biased=False)
    _, x = g.split(y, 64, 64)
    y, updated, _ = convolve(g, x, 64, 4)
    path = g.save(tmp_path / "g.onnx", g.Cast(g.Add(y, x), to=onnx_type(FP32)), updated, dtype=FP32)
    assert compiled(path, device).many_tokens.steps["CausalConv1d"] == 1


@pytest.mark.parametrize("is_exact", [True, False])
def test_a_router_whose_weights_fit_bf16_skips_the_cast_to_fp32(is_exact, device, tmp_path):
    g = Graph(136, BF16)
    weight = g.weight(24, 136, dtype=BF16 if is_exact else FP32).astype(FP32)
    y = g.Gemm(g.Cast(g.x, to=onnx_type(FP32)), weight, transB=1)
    path = g.save(tmp_path / "g.onnx", y, dtype=FP32)
    assert ("routers" in compiled(path, device).many_tokens.fusions) == is_exact
    for feeds in map(g.feeds, (2, 40, 300)):
        assert_close(run(path, device, feeds), [feeds["x"].astype(float) @ weight.T], 1e-5)


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize("biased", [False, True])
def test_a_layer_adds_another_branch_to_its_output(dtype, biased, device, tmp_path):
    g = Graph(136, dtype)
    y, layer = project(g, g.Relu(g.x), 136, 72, None, biased)
    path = g.save(tmp_path / "g.onnx", g.Add(g.split(g.x, 64, 72)[1], y))
    assert compiled(path, device).many_tokens.fusions["sums"] == 1
    for feeds in map(g.feeds, (5, 64, 300)):
        x = feeds["x"].astype(float)
        expected = layer(np.maximum(x, 0)) + x[:, 64:]
        assert_close(run(path, device, feeds), [expected], TOLERANCES[dtype])
