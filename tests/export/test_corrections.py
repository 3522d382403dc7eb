"""Ops that torch.onnx or onnxscript alone get wrong, against PyTorch on awkward values."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ssmrt.export import export
from ssmrt.runtime import Session
from tests.export.agreement import BATCH_AND_LENGTH, Lambda

MAGNITUDES = torch.tensor([0, 1e-20, 1e-7, 1e-3, 0.1, 0.5, 1, 1.5, 2.5, 3, 7, 20, 100, 1e4, 1e10])


def inputs(batch, length):
    """Two reals of every magnitude and sign, small reals with ties, and two integers."""
    shape = (batch, length, 6)

    def signed(x):
        return x * (2 * torch.randint(2, shape) - 1)

    x, y = (signed(MAGNITUDES[torch.randint(len(MAGNITUDES), shape)]) for _ in range(2))
    ties = torch.randint(-2, 3, shape).float()
    return x, y, ties, torch.randint(-9, 10, shape), signed(torch.randint(1, 5, shape))


def elementary(x, y, t, i, j):
    return {
        "atan2": torch.atan2(x, y),
        "atan2 of infinities": torch.atan2(x.abs().exp(), -y.abs().exp()),
        "atan2 of integers": torch.atan2(i, j),
        "angle": torch.complex(x, y).angle(),
        "hypot": torch.hypot(x * 1e15, y),
        "copysign": torch.copysign(x, y),
        "log1p": x.log1p(),
        "expm1": x.expm1(),
        "logsigmoid": F.logsigmoid(x),
        "logaddexp": torch.logaddexp(x, -y.exp()),
        "logaddexp2": torch.logaddexp2(x + 200, y + 201),
        "logcumsumexp": (x - 200).masked_fill(t > 0, -math.inf).logcumsumexp(1),
        "cumprod": t.cumprod(-1),
        "erfc": x.erfc(),
        "erfcx": torch.special.erfcx(x),
    }


def division(x, y, t, i, j):
    large, length = i * 2**40 + 1, x.shape[1]
    return {
        "remainder": x % y,
        "remainder by a number": x % -1.5,
        "remainder of a number": 3 % x,
        "floor": x // y,
        "floor by a number": x // 0.1,
        "floor of integers": i // j,
        "floor of a number": 7 // j,
        "floor of integers by a real": i // 2.5,
        "large floor": large.div(j * 7, rounding_mode="floor"),
        "large truncation": large.div(j * 7, rounding_mode="trunc"),
        "parity of a size": t * (length & 1),
        "ceiling of a size": t * -(-length // 5),
        "floor of a difference": t * ((3 - length) // 2),
        "floor of a real size": t * (length * 0.7 // 2),
    }


def integers(x, y, t, i, j):
    large = i * 2**31 + j
    return {
        "maximum": torch.maximum(large, j),
        "clamp": large.clamp(0, 2**33),
        "sign": large.sign(),
        "relu": large.relu(),
        "round": i.round() + i.floor(),
        "sum of booleans": (i > 0) + (j > 0),
    }


def structure(x, y, t, i, j):
    index = j.abs()[..., :4]
    return {
        "chunk": torch.cat(t.chunk(2, 1)[::-1], 1),
        "split": t.split(t.shape[1] - 2, 1)[0],
        "squeeze": t.squeeze(-1),
        "roll": t.roll((t.shape[1] // 2, -1), (1, -1)),
        "stable sort": t.sort(dim=1, descending=True, stable=True)[1],
        "sort of booleans": (t > 0).argsort(dim=1, stable=True),
        "scatter_add": t.scatter_add(-1, index, t),
        "scatter mean": t.scatter_reduce(-1, index, t, "mean"),
        "scatter mean alone": t.scatter_reduce(-1, index, t, "mean", include_self=False),
        "repeat_interleave": t.repeat_interleave(t.shape[0], 1),
        "copy": t.new_zeros(t.shape).copy_(i[0, 0]),
        "int32 indices": t.clone().index_put((torch.arange(2, dtype=torch.int32),), t[:2] + 1),
        "divisor": F.avg_pool2d(t[:, None], 2, divisor_override=3),
        "baddbmm": torch.baddbmm(t[..., :1] / 0, t, t.mT, beta=0, alpha=2),
        "hamming": t * torch.hamming_window(6),
        "einsum": torch.einsum("blh,blp->bhp", t[:, :1], t),
        "einsum with capitals": torch.einsum("blh,bLh", t, t + 1),
        "einsum with an ellipsis": torch.einsum("...h,...h", t[0, :, None], t[:, :, None, :1]),
    }


def rewrites(x, y, t, i, j):
    square = t[0, :4, :4]
    return {
        "epsilon": (x.abs() + 1e-9).log(),
        "nearly one": t * 1.000005 - t,
        "clamps apart": x.clamp(0, 1).clamp(2, 3),
        "relu of a clamp": x.clamp(max=-1).relu(),
        "added to every row": square.index_put((torch.arange(4),), square, accumulate=True),
        "two flattenings": t.flatten(1).sum() + t.flatten(0, -2),
    }


@pytest.mark.parametrize("ops", [elementary, division, integers, structure, rewrites])
def test_each_op_agrees_with_pytorch_entry_by_entry(path, ops):
    module, free = Lambda(lambda _, *given: ops(*given)), [(BATCH_AND_LENGTH,) * 5]
    export(module, inputs(3, 12), path, dynamic_shapes=free, verify=False)
    given, session = inputs(8, 97), Session(path, device="portable", threads=1)
    actual = session.run({s.name: x.numpy() for s, x in zip(session.inputs, given, strict=True)})
    for name, expected in ops(*given).items():
        if expected.is_floating_point():
            np.testing.assert_allclose(actual[name], expected, 1e-4, 1e-30, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], expected, name)
        assert actual[name].dtype == expected.numpy().dtype, name
