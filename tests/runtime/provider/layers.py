"""Layers to add to a Graph, each with the same as a function in float64."""

import contextlib

import numpy as np
import pytest
import torch

from ssmrt.custom_ops.core.quant_layout import pack, unpack
from ssmrt.runtime.native.kernel_log import logging_kernels
from ssmrt.runtime.native.library import native_library
from tests.runtime.provider.graphs import BF16, FP16, FP32

TOLERANCES = {FP32: 1e-4, FP16: 2e-3, BF16: 1e-2}


@contextlib.contextmanager
def forcing(kernel):
    """Fails unless every GEMM in the block ran on `kernel`."""
    native_library().ssmrt_prefer_kernel(kernel.encode())
    try:
        with logging_kernels(tune=False) as log:
            yield
    finally:
        native_library().ssmrt_prefer_kernel(None)
    choices = [choice for choice in log.choices if choice.op == "Gemm"]
    assert choices
    names = {each.name for each in choices[0].candidates}
    if kernel not in names or any(declined(c).get(kernel) == "architecture" for c in choices):
        pytest.skip(f"this processor lacks the instructions of {kernel}")
    assert {choice.kernel for choice in choices} == {kernel}, choices


def declined(choice):
    return {each.name: each.declined for each in choice.candidates if each.declined}


def silu(u):
    return u / (1 + np.exp(-u))


def project(g, x, inputs, features, bits, biased=True):
    """A layer, and the same as a function in float64.

    `bits` is 4 or 8 for quantised weights, or the 16-bit type of weights that the graph upcasts.
    """
    if bits not in (4, 8):
        weight, bias = g.weight(features, inputs, dtype=bits), g.weight(features)
        y = g.Gemm(x, weight if bits is None else g.upcast(weight), *[bias] * biased, transB=1)
    else:
        limit, shape = 2 ** (bits - 1), (-(-features // 32) * 32, -(-inputs // 32) * 32)
        integers = torch.from_numpy(g.random.integers(-limit, limit, shape))
        scales = g.random.uniform(0.5, 2, (shape[0], shape[1] // 32)) / limit / np.sqrt(inputs)
        tiles, bias = pack(integers, torch.from_numpy(scales), bits), g.weight(features, dtype=FP32)
        weight = unpack(tiles).numpy()[:features, :inputs]
        operands = (x, tiles.numpy(), bias) if biased else (x, tiles.numpy())
        y = g.QuantizedLinear(*operands, features=features, domain="ai.ssmrt")
    return y, lambda u: u @ weight.astype(float).T + biased * bias.astype(float)


def convolve(g, x, channels, taps):
    """A convolution's outputs on the input `pool`, and the same as a function in float64."""
    indices = [g.input(name, np.int32, [name]) for name in ("offsets", "slots", "past_lengths")]
    pool = g.input("pool", FP32, ["rows", taps - 1, channels])
    weight, bias = g.weight(channels, taps, dtype=FP32), g.weight(channels, dtype=FP32)
    y, updated = g.CausalConv1d(
        x, weight, bias, pool, *indices, activation="silu", domain="ai.ssmrt", outputs=2
    )

    def convolution(x, offsets, slots, past_lengths, pool):
        after, outputs = pool.astype(float), []
        for slot, past, piece in zip(slots, past_lengths, np.split(x, offsets[1:-1]), strict=True):
            seen = np.vstack([after[slot] * (past > 0), piece])
            outputs.append(sum(seen[i : i + len(piece)] * weight[:, i] for i in range(taps)))
            after[slot] = seen[len(piece) :]
        return [silu(np.vstack(outputs) + bias), after]

    return y, updated, convolution
