"""The fusions that only a GPU uses, and its kernel for few tokens, against float64."""

import numpy as np
import pytest
import torch

from ssmrt.custom_ops.tiles import pack, unpack
from ssmrt.runtime import Session, provider
from tests.runtime.provider.graphs import BF16, FP16, FP32, Graph, assert_close, onnx_type, run

pytestmark = pytest.mark.parametrize(
    "device", ["ssmrt:mock", pytest.param("ssmrt:cuda", marks=pytest.mark.cuda)]
)
TOLERANCES = {FP32: 1e-4, FP16: 2e-3, BF16: 1e-2}
ROUNDED_INPUTS = 2e-2  # the CPU's quantised kernels round activations to 8 bits
KINDS = [(FP32, None), (FP16, None), (BF16, None), (FP32, 4), (FP16, 8), (BF16, 4), (BF16, 8)]


def silu(u):
    return u / (1 + np.exp(-u))


def project(g, x, inputs, features, bits, biased=True):
    """A layer, and the same as a function in float64."""
    if bits is None:
        weight, bias = g.weight(features, inputs), g.weight(features)
        y = g.Gemm(x, weight, bias, transB=1)
    else:
        limit, shape = 2 ** (bits - 1), (-(-features // 32) * 32, -(-inputs // 32) * 32)
        integers = torch.from_numpy(g.random.integers(-limit, limit, shape))
        scales = g.random.uniform(0.5, 2, (shape[0], shape[1] // 32)) / limit / np.sqrt(inputs)
        tiles, bias = pack(integers, torch.from_numpy(scales), bits), g.weight(features, dtype=FP32)
        weight = unpack(tiles).numpy()[:features, :inputs]
        operands = (x, tiles.numpy(), bias) if biased else (x, tiles.numpy())
        y = g.QuantizedLinear(*operands, features=features, domain="ai.ssmrt")
    return y, lambda u: u @ weight.astype(float).T + biased * bias.astype(float)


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
            steps = provider.last_compiled().few_tokens.steps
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
            program = provider.last_compiled().few_tokens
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
    _, x, _ = g.split(y, 19, channels, 8)
    indices = [g.input(name, np.int32, [name]) for name in ("offsets", "slots", "past_lengths")]
    pool = g.input("pool", FP32, ["rows", taps - 1, channels])
    weight, bias = g.weight(channels, taps, dtype=FP32), g.weight(channels, dtype=FP32)
    y, updated = g.CausalConv1d(
        x, weight, bias, pool, *indices, activation="silu", domain="ai.ssmrt", outputs=2
    )
    path = g.save(tmp_path / "g.onnx", g.Cast(y, to=onnx_type(FP32)), updated, dtype=FP32)
    before = g.random.standard_normal((4, taps - 1, channels)).astype(FP32)
    for options in ("", ",without=convolutions"):
        with Session(path, device + options, 1) as session:
            fusions = provider.last_compiled().few_tokens.fusions
            assert ("convolutions" in fusions) == (not options)
            for offsets in ([0, 1, 2, 3], [0, 2, 2, 3]):
                feeds = {"offsets": offsets, "slots": [3, 0, 1], "past_lengths": [7, 0, 1]}
                x = layer(g.feeds(3)["x"].astype(float))[:, 19 : 19 + channels]
                after, expected = before.astype(float), []
                after[0] = 0
                for slot, piece in zip(feeds["slots"], np.split(x, offsets[1:-1]), strict=True):
                    for token in piece:
                        window = np.vstack([after[slot], token])
                        expected.append(silu((window * weight.T).sum(0) + bias))
                        after[slot] = window[1:]
                found = session.run(feeds | g.feeds(3) | {"pool": before}).values()
                assert_close(found, [np.array(expected), after], tolerance(dtype, bits, device))
