"""Each kernel of a compiled convolution, forced, against PyTorch in float64."""

import contextlib
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from ssmrt.runtime import Session
from ssmrt.runtime.native.kernel_log import logging_kernels
from ssmrt.runtime.native.library import native_library
from tests.runtime.provider.graphs import BF16, FP16, FP32, assert_close
from tests.runtime.provider.modules.nets import Net, onnx_type

HOST = "ssmrt:host"
TOLERANCES = {FP32: 5e-6, FP16: 3e-3, BF16: 2e-2}
FUNCTIONS = {
    "Relu": functional.relu,
    "HardSwish": functional.hardswish,
    "Gelu": functional.gelu,
    "Sigmoid": torch.sigmoid,
}


@dataclass(frozen=True)
class Layer:
    inputs: int
    outputs: int
    taps: tuple = (1, 1)
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    pads: tuple | None = None
    """Top, left, bottom and right. By default they keep the size."""
    function: str | None = None
    gate: bool = False
    residual: bool = False
    norm: bool = False
    int8: bool = False


def depthwise(channels, taps, **options):
    return Layer(channels, channels, (taps, taps), groups=channels, **options)


def wide(array):
    return torch.from_numpy(array.astype(np.float64))


def in_8_bits(net, weight):
    """The nodes that `quantize="int8"` writes, and the weights that they give."""
    blocks = weight.astype(np.float32).reshape(len(weight), -1)
    scales = np.abs(blocks).max(1, keepdims=True) / 127
    integers = np.rint(blocks / scales).astype(np.int8)
    stored = net.Mul(net.Cast(integers, to=onnx_type(FP32)), scales)
    return net.Reshape(stored, list(weight.shape)), (integers * scales).reshape(weight.shape)


def apply(net, layer, x, expected):
    """Adds the layer to the graph, and computes it. Both tensors have their channels first."""
    pads = layer.pads or 2 * [taps // 2 * layer.dilation for taps in layer.taps]
    if layer.gate:
        gate = net.input(x.shape[0], layer.inputs, 1, 1)
        x, expected = net.Mul(x, gate), expected * wide(net.feeds[gate])
    weight = net.weight(layer.outputs, layer.inputs // layer.groups, *layer.taps)
    stored, weight = in_8_bits(net, weight) if layer.int8 else (weight, weight)
    bias, steps = net.normal(layer.outputs), (layer.stride, layer.dilation)
    attributes = {"strides": 2 * [steps[0]], "dilations": 2 * [steps[1]], "pads": list(pads)}
    x = net.Conv(x, stored, bias, group=layer.groups, **attributes)
    padded = functional.pad(expected, (pads[1], pads[3], pads[0], pads[2]))
    expected = functional.conv2d(
        padded, wide(weight), wide(bias), layer.stride, 0, layer.dilation, layer.groups
    )
    if layer.function:
        x, expected = getattr(net, layer.function)(x), FUNCTIONS[layer.function](expected)
    if layer.residual:
        other, values = image(net, expected.shape)
        x, expected = net.Add(x, other), expected + values
    return x, expected


def image(net, shape):
    """An input with its channels last in memory."""
    x = net.input(*(shape[axis] for axis in (0, 2, 3, 1)))
    return net.Transpose(x, perm=[0, 3, 1, 2]), wide(net.feeds[x]).permute(0, 3, 1, 2)


@contextlib.contextmanager
def forcing(op, kernel):
    """Fails unless every `op` in the block ran on `kernel`."""
    native_library().ssmrt_prefer_kernel(kernel.encode())
    try:
        with logging_kernels(tune=False) as log:
            yield
    finally:
        native_library().ssmrt_prefer_kernel(None)
    choices = [choice for choice in log.choices if choice.op == op]
    candidates = [each for choice in choices for each in choice.candidates if each.name == kernel]
    if any(each.declined == "architecture" for each in candidates):
        pytest.skip(f"this processor cannot run {kernel}")
    assert {choice.kernel for choice in choices} == {kernel}, choices


def compare(path, device, kernel, layers, size, dtype=FP32, threads=1, tolerance=None):
    net = Net(dtype=dtype, opset=22)  # the first whose Conv takes bf16
    shape = (size[0], layers[0].inputs, *size[1:])
    if layers[0].inputs == 3:
        x = net.input(*shape)
        expected = wide(net.feeds[x])
    else:
        x, expected = image(net, shape)
    for layer in layers:
        x, expected = apply(net, layer, x, expected)
    x, expected = net.Transpose(x, perm=[0, 2, 3, 1]), expected.permute(0, 2, 3, 1)
    if layers[-1].norm:
        weight, bias = net.normal(2, layers[-1].outputs)
        x = net.LayerNormalization(x, weight, bias)
        expected = functional.layer_norm(expected, weight.shape, wide(weight), wide(bias))
    with (
        Session(net.save(path, x), f"{device},front_end=module", threads) as session,
        forcing("ConvChain" if len(layers) > 1 else "Conv", kernel),
    ):
        actual = session.run(net.feeds).values()
    assert_close(actual, [expected.numpy()], tolerance or TOLERANCES[dtype])


DENSE_3X3 = [
    (Layer(16, 16, (3, 3)), (1, 4, 4)),
    (Layer(60, 70, (3, 3), function="Gelu", residual=True), (2, 13, 18)),
    (Layer(33, 130, (3, 3), pads=(0, 2, 1, 0), gate=True, norm=True), (1, 9, 6)),
]
DENSE = [
    (Layer(3, 16, (3, 3), stride=2, function="HardSwish"), (2, 21, 40)),
    (Layer(3, 96, (4, 4), stride=4, pads=(0, 0, 0, 0), norm=True), (1, 16, 24)),
    (Layer(1100, 150, function="Relu", residual=True), (1, 9, 13)),
    (Layer(600, 40, gate=True, function="Gelu", norm=True), (2, 5, 7)),
    (Layer(963, 70, function="Sigmoid"), (1, 1, 1)),
    (Layer(24, 600, stride=2), (3, 20, 20)),
    (Layer(70, 20, (5, 2), dilation=3, pads=(7, 0, 1, 4)), (2, 9, 11)),
    (Layer(32, 32, (3, 3), groups=8, residual=True), (1, 7, 7)),
    (Layer(42, 57, groups=3, gate=True), (2, 3, 5)),
]
SMALL_DEPTHWISE = [
    (depthwise(16, 3, function="Relu"), (1, 5, 150)),
    (depthwise(72, 3, stride=2, pads=(0, 0, 1, 1), function="HardSwish"), (2, 14, 14)),
    (depthwise(40, 5, function="Gelu", residual=True, gate=True), (2, 3, 9)),
    (depthwise(120, 5, stride=2, norm=True), (1, 15, 17)),
    (Layer(12, 36, (3, 3), groups=12), (1, 1, 1)),
]
DEPTHWISE = [
    (depthwise(96, 7, norm=True), (2, 9, 16)),
    (depthwise(5, 3, dilation=2, residual=True), (1, 8, 31)),
    (depthwise(200, 31, norm=True), (1, 4, 5)),
    (Layer(20, 20, (1, 4), groups=20, pads=(0, 3, 0, 0), function="Sigmoid"), (3, 1, 40)),
]
CASES = {
    (HOST, "implicit_gemm"): DENSE + DENSE_3X3,
    (HOST, "winograd"): DENSE_3X3,
    (HOST, "depthwise_sweep"): SMALL_DEPTHWISE,
    (HOST, "depthwise_strips"): SMALL_DEPTHWISE + DEPTHWISE,
}


def each_case():
    for (device, kernel), cases in CASES.items():
        marks = [] if device == HOST else [pytest.mark.cuda]
        for number, (layer, size) in enumerate(cases):
            yield pytest.param(device, kernel, layer, size, marks=marks, id=f"{kernel}-{number}")


@pytest.mark.parametrize(("place", "kernel", "layer", "size"), list(each_case()))
def test_each_kernel_matches_pytorch(tmp_path, place, kernel, layer, size):
    for dtype, threads in ((FP32, 1), (FP32, 3), (FP16, 2), (BF16, 1)):
        compare(tmp_path / "conv.onnx", place, kernel, [layer], size, dtype, threads)


@pytest.mark.parametrize(
    ("layer", "size"),
    [
        (Layer(100, 70, function="Gelu", residual=True), (2, 9, 17)),
        (Layer(256, 96, gate=True, norm=True), (1, 1, 3)),
        (Layer(24, 64, (3, 3), stride=2, function="Relu"), (1, 11, 12)),
    ],
)
def test_quantised_filters_are_multiplied_in_8_bits(tmp_path, layer, size):
    for threads in (1, 3):
        layers = [replace(layer, int8=True)]
        compare(tmp_path / "conv.onnx", HOST, "int8_gemm", layers, size, FP32, threads, 0.015)


CHAINS = {
    "inverted_residual": (
        [
            Layer(8, 72, function="Relu"),
            depthwise(72, 3, function="HardSwish"),
            Layer(72, 8, residual=True),
        ],
        (2, 37, 45),
    ),
    "strided": ([Layer(8, 64), depthwise(64, 5, stride=2, pads=(1, 1, 2, 2))], (1, 50, 47)),
    "separable": ([depthwise(48, 3, residual=True), Layer(48, 20, norm=True)], (1, 61, 50)),
    "sequence": ([Layer(16, 128, function="Gelu"), Layer(128, 16, norm=True)], (2, 1, 1001)),
}


@pytest.mark.parametrize("kernel", ["bands", "layer_by_layer"])
@pytest.mark.parametrize("name", CHAINS)
def test_chains_of_layers_match_pytorch(tmp_path, name, kernel):
    for dtype, threads in ((FP32, 1), (FP32, 3), (FP16, 2)):
        compare(tmp_path / "chain.onnx", HOST, kernel, *CHAINS[name], dtype, threads)


def test_gelu_is_accurate_everywhere(tmp_path):
    net = Net()
    values = np.concatenate([np.linspace(-9, 9, 20001), [1e-20, -1e30, 1e30, np.inf, np.nan]])
    x = net.input(values=values.astype(FP32))
    with Session(net.save(tmp_path / "gelu.onnx", net.Gelu(x)), f"{HOST},front_end=module") as s:
        (actual,) = s.run(net.feeds).values()
    exact = wide(net.feeds[x])
    expected = exact * torch.special.ndtr(exact)
    np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=8e-7)
    assert actual[20001] == pytest.approx(0.5e-20, rel=1e-5, abs=0)
