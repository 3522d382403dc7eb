"""Convolutions in a quantised module."""

import numpy as np
import pytest
import torch
from torch import nn

from ssmrt.export import export
from ssmrt.runtime import Session


def convolutions():
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Conv2d(3, 64, 3),
        nn.Conv2d(64, 128, 3, groups=2),
        nn.BatchNorm2d(128),
        nn.ReLU(),
        nn.Conv2d(128, 128, 1),
        nn.ConvTranspose2d(128, 16, 4, stride=2),
    )
    net[2].running_var.uniform_(1e-2, 1e2)  # so each channel needs its own scale
    net[4].weight.data[5] = 0
    return net.eval()


@pytest.mark.parametrize(("quantize", "dtype"), [("int8", "fp32"), ("int4", "fp16")])
def test_dense_filters_take_a_byte_for_each_weight(quantize, dtype, tmp_path):
    net, path, x = convolutions(), tmp_path / "net.onnx", torch.randn(2, 3, 13, 9)
    expected = net(x).detach().numpy()
    x = x.half() if dtype == "fp16" else x
    options = {"dynamic_shapes": [{0: "batch", 2: "height"}], "input_names": ["x"]}
    report = export(net.to(x.dtype), x[:, :, :8], path, quantize=quantize, **options)
    assert report.size < 1.35 * sum(weight.numel() for weight in net.parameters())
    for device in ("cpu", "portable"):
        [found] = Session(path, device).run({"x": x.numpy()}).values()
        assert np.linalg.norm(found - expected) < 1e-2 * np.linalg.norm(expected)


def test_a_1x1_convolution_among_linear_layers_runs_in_8_bits(tmp_path):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(64)
            self.mlp = nn.Sequential(nn.Conv2d(64, 96, 1), nn.GELU(), nn.Conv2d(96, 64, 1))

        def forward(self, x):
            return self.mlp(self.norm(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    report = export(Block(), torch.randn(2, 5, 7, 64), tmp_path / "net.onnx", quantize="int8")
    assert report.ops["QuantizedLinear"] == 2 and report.divergence < 2e-2
