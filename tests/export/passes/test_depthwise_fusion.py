from functools import partial

import numpy as np
import pytest

from ssmrt.export.passes.depthwise_fusion import fuse_depthwise
from tests.export.passes.graphs import parse, random, rewritten

everywhere = partial(fuse_depthwise, everywhere=True)


@pytest.mark.parametrize(
    ("space", "weight", "attributes"),
    [
        ("9", (4, 1, 5), "pads=[4,0]"),
        ("9,8", (8, 1, 3, 2), "pads=[0,1,2,0], strides=[2,1], dilations=[1,2]"),
    ],
)
def test_bias_and_batch_norm_are_folded_in(space, weight, attributes):
    free = ",".join("?" for _ in weight)
    model = parse(
        f"""g(float[s0,4,{space}] x) => (float[{free}] y) {{
            c = Conv<group=4, {attributes}>(x, weight, shift)
            y = BatchNormalization<epsilon=0.1>(c, gain, shift, gain, variance)
        }}""",
        weight=random(*weight),
        gain=random(weight[0]),
        shift=random(weight[0])[::-1],
        variance=np.abs(random(weight[0])),
    )
    assert rewritten(model, everywhere) == {"DepthwiseConv": 1}


@pytest.mark.parametrize(("weight", "group"), [((4, 2, 3), 2), ((4, 4, 3), 1)])
def test_a_convolution_that_mixes_channels_stays(weight, group):
    text = f"g(float[s0,4,9] x) => (float[s0,4,7] y) {{ y = Conv<group={group}>(x, weight) }}"
    assert rewritten(parse(text, weight=random(*weight)), everywhere) == {"Conv": 1}


@pytest.mark.parametrize(
    ("weight", "then", "is_ours"),
    [
        ((8, 1, 3, 3), "Relu", False),
        ((8, 1, 7, 7), "Relu", False),
        ((8, 1, 7, 7), "Transpose<perm=[0,2,3,1]>", True),
        ((8, 1, 13, 13), "Relu", True),
        ((3, 1, 3, 3), "Relu", True),
        ((8, 1, 3), "Relu", True),
    ],
)
def test_a_convolution_that_onnxruntime_runs_blocked_stays_with_it(weight, then, is_ours):
    channels, space = weight[0], ",".join("14" for _ in weight[2:])
    model = parse(
        f"""g(float[1,{channels},{space}] x) => (float[{",".join("?" for _ in weight)}] y) {{
            c = Conv<group={channels}>(x, weight)
            y = {then}(c)
        }}""",
        weight=random(*weight),
    )
    assert ("DepthwiseConv" in rewritten(model, fuse_depthwise)) == is_ours
