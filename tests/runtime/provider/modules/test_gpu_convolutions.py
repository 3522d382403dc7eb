"""Each of a GPU's kernels for a compiled convolution, forced, against PyTorch in float64."""

import numpy as np
import pytest
from torch.nn import functional

from ssmrt.runtime import Session
from tests.runtime.provider.graphs import BF16, FP16, FP32, assert_close
from tests.runtime.provider.modules.nets import Net
from tests.runtime.provider.modules.test_convolutions import (
    DENSE,
    DENSE_3X3,
    DEPTHWISE,
    SMALL_DEPTHWISE,
    TOLERANCES,
    Layer,
    compare,
    depthwise,
    forcing,
    wide,
)

GPU = "ssmrt:cuda"
POINTWISE = [
    (Layer(3, 16, (3, 3), stride=2, function="HardSwish"), (2, 21, 40)),
    (Layer(16, 24, function="Relu"), (5, 150, 151)),  # a consumer has many turns
    (Layer(96, 384, function="Gelu"), (9, 28, 28)),
    (Layer(520, 200, residual=True), (3, 47, 47)),  # more steps than stages
    (Layer(381, 44), (1, 1, 197)),
    (Layer(1280, 1000, norm=True), (1, 1, 1)),
]
# TMA's im2col mode takes only inputs from 128 KB.
WINDOWED = [
    (Layer(72, 200, (3, 3), stride=2, function="Relu"), (3, 29, 31)),
    (Layer(64, 64, (3, 2), dilation=2, pads=(5, 0, 1, 3), residual=True), (4, 20, 21)),
    (Layer(96, 192, (2, 2), stride=2, pads=(0, 0, 0, 0)), (2, 28, 28)),
    (Layer(80, 48, (1, 5)), (2, 1, 900)),
]
GATED = [(Layer(120, 40, gate=True, residual=True), (7, 5, 5))]
GENERAL = DENSE + DENSE_3X3 + GATED
PATCHES = [
    *SMALL_DEPTHWISE[:2],
    (depthwise(41, 5, function="Relu"), (2, 3, 9)),
    (depthwise(120, 5, stride=2), (1, 15, 17)),
    (depthwise(96, 7, norm=True), (2, 9, 15)),
    (Layer(20, 20, (1, 4), groups=20, pads=(0, 3, 0, 0)), (3, 1, 43)),
]
CASES = {
    "resident_gemm_sm90": POINTWISE + WINDOWED,
    "streamed_gemm_sm90": POINTWISE + WINDOWED,
    "cublaslt": POINTWISE[:-1],
    "implicit_gemm_128x64": GENERAL,
    "implicit_gemm_64x32": GENERAL,
    "implicit_gemm_16x32": GENERAL,
    "depthwise_patch": PATCHES,
    "depthwise_op": SMALL_DEPTHWISE + DEPTHWISE,
}


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("kernel", "layer", "size"),
    [
        pytest.param(kernel, layer, size, id=f"{kernel}-{number}")
        for kernel, cases in CASES.items()
        for number, (layer, size) in enumerate(cases)
    ],
)
def test_each_kernel_matches_pytorch(tmp_path, kernel, layer, size):
    for dtype in (FP16, BF16) if kernel.endswith("sm90") else (FP32, FP16, BF16):
        compare(tmp_path / "conv.onnx", GPU, kernel, [layer], size, dtype)


def normed_layer(tokens, width, outputs, dtype, op="LayerNormalization"):
    """A norm and a linear layer, on tokens whose means are up to 40 times their deviations."""
    net = Net(dtype=dtype, opset=23)
    values = net.normal(tokens, width) + np.linspace(-1, 40, tokens)[:, None]
    (scale, shift), bias = net.normal(2, width), net.normal(outputs)
    weight, x = net.weight(width, outputs, fan_in=width), net.input(values=values.astype(dtype))
    expected = wide(net.feeds[x])
    if op == "LayerNormalization":
        x = net.LayerNormalization(x, scale, shift, epsilon=0.1)
        expected = functional.layer_norm(expected, [width], wide(scale), wide(shift), 0.1)
    else:
        x = net.RMSNormalization(x, scale, epsilon=0.1)
        expected = functional.rms_norm(expected, [width], wide(scale), 0.1)
    y = net.Gelu(net.Add(net.MatMul(x, weight), bias))
    return net, y, functional.gelu(expected @ wide(weight) + wide(bias)).numpy()


def run(net, y, path, device):
    with Session(net.save(path, y), f"{device},front_end=module") as session:
        results = session.run(net.feeds).values()
        return results, session._backend.compiled.regions[0]


@pytest.mark.parametrize("op", ["LayerNormalization", "RMSNormalization"])
@pytest.mark.parametrize("dtype", [FP32, FP16, BF16], ids=str)
def test_a_gpu_folds_a_norm_of_16_bits_into_the_next_layer(device, op, dtype, tmp_path):
    net, y, expected = normed_layer(9, 24, 16, dtype, op)
    results, region = run(net, y, tmp_path / "g.onnx", device)
    assert_close(results, [expected], TOLERANCES[dtype])
    folds = device != "ssmrt:host" and dtype != FP32
    assert ("input_norms" in region.fusions, "LayerNorm" in region.steps) == (folds, not folds)


@pytest.mark.cuda
@pytest.mark.parametrize("kernel", [name for name in CASES if not name.startswith("depthwise")])
def test_each_kernel_applies_a_folded_norm(tmp_path, kernel):
    for sizes, dtype in [((197, 384, 200), FP16), ((9001, 88, 96), FP16), ((70, 776, 48), BF16)]:
        net, y, expected = normed_layer(*sizes, dtype)
        with forcing("Conv", kernel):
            results, _ = run(net, y, tmp_path / "g.onnx", GPU)
        assert_close(results, [expected], TOLERANCES[dtype])


@pytest.mark.cuda
@pytest.mark.parametrize("kernel", ["streamed_gemm_sm90", "implicit_gemm_16x32"])
def test_gelu_after_a_layer_is_accurate_for_every_fp16(tmp_path, kernel):
    values = np.arange(2**16, dtype=np.uint16).view(FP16)
    values = values[np.isfinite(values)].reshape(-1, 8)
    net = Net(dtype=FP16)
    y = net.Gelu(net.MatMul(net.input(values=values), np.eye(8, dtype=FP16)))
    with forcing("Conv", kernel):
        (actual,), _ = run(net, y, tmp_path / "g.onnx", GPU)
    np.testing.assert_allclose(actual, functional.gelu(wide(values)), rtol=1e-3, atol=1e-4)
