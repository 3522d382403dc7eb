from functools import partial

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from ssmrt.custom_ops.core.activations import ACTIVATIONS
from tests.custom_ops.backends import check, on_every_backend
from tests.custom_ops.batches import cases, sizes, some_examples, subsets
from tests.custom_ops.calls import assert_close
from tests.custom_ops.problems import depthwise_conv

SHAPES = {
    "odd_sizes": ((5, (9, 13), (2, 4)), {"pads": (0, 3, 2, 1)}),
    "ones": ((1, (1, 1), (1, 1)), {"batch": 1}),
    "no_images": ((4, (5, 5), (3, 3)), {"batch": 0}),
    "bare": ((16, (8, 20), (3, 3)), {"without": ("bias", "pads")}),
    "mobilenet": ((72, (28, 28), (3, 3)), {"activation": "relu6"}),
    "mobilenet_strided": ((32, (37, 56), (3, 3)), {"strides": (2, 2), "activation": "hardswish"}),
    "blazeface": ((24, (32, 32), (3, 3)), {"strides": (2, 2), "pads": (0, 0, 2, 2)}),
    "efficientnet": ((80, (14, 14), (5, 5)), {"activation": "silu"}),
    "efficientnet_strided": ((40, (14, 14), (5, 5)), {"strides": (2, 2), "activation": "relu"}),
    "convnext": ((96, (14, 14), (7, 7)), {"activation": "gelu"}),
    "large_filter": ((16, (20, 20), (31, 31)), {"batch": 1}),
    "large_filter_few_channels": ((3, (45, 70), (31, 31)), {"batch": 1}),
    "dilated": ((20, (17, 35), (3, 3)), {"dilations": (2, 5), "pads": (2, 5, 2, 5)}),
    "multiplier": ((6, (11, 18), (3, 2)), {"multiplier": 3, "strides": (1, 3)}),
    "padding_past_the_filter": ((16, (3, 4), (3, 3)), {"pads": (5, 4, 4, 6)}),
    "audio_causal": ((96, (260,), (4,)), {"pads": (3, 0), "activation": "silu"}),
    "audio_conformer": ((48, (129,), (31,)), {"activation": "relu2"}),
    "audio_dilated": ((7, (100,), (5,)), {"dilations": (8,), "strides": (2,), "multiplier": 2}),
    "audio_long_dilated": ((3, (4300,), (15,)), {"dilations": (2,), "multiplier": 2, "batch": 1}),
}


@on_every_backend
@cases(
    **{
        f"{name}_{layout}": partial(depthwise_conv, *sizes, channels_last=layout == "last", **rest)
        for name, (sizes, rest) in SHAPES.items()
        for layout in ("first", "last")
    }
)
def test_matches_the_reference(backend, call):
    check(backend, call)


@on_every_backend
@some_examples
@given(st.data())
def test_matches_the_reference_on_any_shape(backend, data):
    draw = data.draw
    axes = draw(st.integers(1, 2))

    def each(strategy, count=axes):
        return draw(st.tuples(*[strategy] * count))

    taps, dilations = each(sizes(3, 5, 7, most=9)), each(st.sampled_from([1, 1, 2, 3]))
    call = depthwise_conv(
        draw(sizes(16, 32, 64, most=40)),
        [(n - 1) * d + draw(st.integers(1, 40)) for n, d in zip(taps, dilations, strict=True)],
        taps,
        multiplier=draw(st.sampled_from([1, 1, 2, 3])),
        strides=each(st.integers(1, 3)),
        dilations=dilations,
        pads=each(st.integers(0, 4), 2 * axes),
        channels_last=draw(st.booleans()),
        activation=draw(st.sampled_from(list(ACTIVATIONS))),
        without=draw(subsets("bias")),
    )
    check(backend, call, [draw(st.sampled_from(backend.dtypes))])


def test_the_reference_sums_the_taps():
    options = {"strides": (2, 1), "dilations": (1, 3), "pads": (1, 2, 0, 4), "channels_last": True}
    call = depthwise_conv(3, (6, 7), (3, 2), multiplier=2, **options)
    x, weight, bias = (u.double().numpy() for u in call.inputs.values())
    x = np.pad(x, [(0, 0), (1, 0), (2, 4), (0, 0)])
    y = np.empty((2, 3, 10, 6))
    for b, i, j, o in np.ndindex(y.shape):
        y[b, i, j, o] = bias[o] + (x[b, 2 * i : 2 * i + 3, j : j + 4 : 3, o // 2] * weight[o]).sum()
    assert_close(call.expected["y"], torch.from_numpy(y), 1e-12)
