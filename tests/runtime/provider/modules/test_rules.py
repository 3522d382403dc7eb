"""Each rewrite and fusion rule: the steps that it leaves, and that the result is unchanged."""

import numpy as np
import pytest
import torch

from ssmrt.custom_ops.core.quant_layout import pack
from ssmrt.runtime import Session
from tests.runtime.provider.modules.nets import Net, Tensor, check, onnx_type
from tests.runtime.provider.modules.recipes import group_norm

TOKENS = (2, 7, 16)


def image(net):
    """With its channels last in memory. It costs a Conv step."""
    return net.conv(net.input(2, 3, 6, 5), 8)


def pooled(net, y):
    """It reads any layout, so no copy to the output's hides among the steps."""
    return net.GlobalAveragePool(y)


def gelu_by_erf(net, x):
    n = net.number
    return net.Mul(x, net.Mul(n(0.5), net.Add(n(1), net.Erf(net.Mul(x, n(0.5**0.5))))))


def gelu_by_tanh(net, x):
    n = net.number
    inner = net.Mul(n((2 / np.pi) ** 0.5), net.Add(x, net.Mul(net.Pow(x, n(3)), n(0.044715))))
    return net.Mul(net.Mul(x, n(0.5)), net.Add(net.Tanh(inner), n(1)))


def relu6_of_3_more(net, x):
    return net.Clip(net.Add(x, net.number(3)), net.number(0), net.number(6))


def spelled_layer_norm(net, x):
    centred = net.Sub(x, net.ReduceMean(x, [-1]))
    variance = net.ReduceMean(net.Mul(centred, centred), [-1])
    y = net.Mul(centred, net.Reciprocal(net.Sqrt(net.Add(variance, net.number(1e-5)))))
    return net.Add(net.Mul(y, net.normal(16)), net.normal(16))


def layer_norm(net, x):
    return net.LayerNormalization(x, *net.normal(2, x.shape[-1]))


def attention(net, mask=None):
    x = net.input(*TOKENS)
    q, k, v = (net.Reshape(net.linear(x, 16), [0, 0, 2, 8]) for _ in range(3))
    q, v = (net.Transpose(heads, perm=[0, 2, 1, 3]) for heads in (q, v))
    scores = net.MatMul(net.Mul(q, net.number(0.3)), net.Transpose(k, perm=[0, 2, 3, 1]))
    weights = net.Softmax(scores if mask is None else net.Add(scores, net.input(values=mask)))
    return net.Transpose(net.MatMul(weights, v), perm=[0, 2, 1, 3])


def squeeze_and_excite(net):
    x = image(net)
    return pooled(net, net.conv(net.Mul(x, net.Sigmoid(net.conv(pooled(net, x), 8))), 8))


def layer_scale_behind_a_transpose(net):
    y = net.Transpose(net.linear(net.input(2, 6, 5, 8), 8), perm=[0, 3, 1, 2])
    return pooled(net, net.Mul(y, net.normal(1, 8, 1, 1)))


def batch_norm(net):
    return pooled(net, net.BatchNormalization(image(net), *np.abs(net.normal(4, 8))))


def dense_block(net):
    first = image(net)
    return pooled(net, net.Concat(first, net.conv(first, 8, 3), axis=1))


def activated(function):
    return lambda net: function(net, net.linear(net.input(*TOKENS), 8))


def on_tokens(build):
    return lambda net: build(net, net.input(*TOKENS))


ONE_CONV = {"Conv": 1}
CASES = {
    "functions/silu": (activated(lambda n, x: n.Mul(n.Sigmoid(x), x)), ONE_CONV),
    "functions/gelu": (activated(gelu_by_erf), ONE_CONV),
    "functions/gelu_tanh": (activated(gelu_by_tanh), ONE_CONV),
    "functions/quick_gelu": (
        activated(lambda n, x: n.Mul(x, n.Sigmoid(n.Mul(n.number(1.702), x)))),
        ONE_CONV,
    ),
    "functions/hard_swish": (
        activated(lambda n, x: n.Mul(x, n.Div(relu6_of_3_more(n, x), n.number(6)))),
        ONE_CONV,
    ),
    "affine/batch_norm": (batch_norm, {"Conv": 1, "Reduce": 1}),
    "affine/layer_scale": (layer_scale_behind_a_transpose, {"Conv": 1, "Reduce": 1}),
    "spelled_norms": (on_tokens(spelled_layer_norm), {"LayerNorm": 1}),
    "siblings": (attention, {"Conv": 1, "Attention": 1}),
    "attention": (attention, {"Conv": 1, "Attention": 1}),
    "pads": (
        lambda n: pooled(n, n.conv(n.Pad(image(n), [0, 0, 0, 1, 0, 0, 2, 1]), 8, 3)),
        {"Conv": 2, "Reduce": 1},
    ),
    "group_norms": (
        lambda n: pooled(n, group_norm(n, image(n), 2)),
        {"Conv": 1, "Reduce": 5, "Elementwise": 5},
    ),
    "epilogues": (on_tokens(lambda n, x: n.Add(x, n.Gelu(n.linear(x, 16)))), ONE_CONV),
    "epilogues/stem": (lambda n: pooled(n, n.Relu(image(n))), {"Conv": 1, "Reduce": 1}),
    "input_scales": (squeeze_and_excite, {"Conv": 3, "Reduce": 2}),
    "norms/sum": (
        on_tokens(lambda n, x: layer_norm(n, n.Add(x, n.input(*TOKENS)))),
        {"LayerNorm": 1},
    ),
    "norms/gate": (
        on_tokens(lambda n, x: n.Mul(layer_norm(n, x), n.Sigmoid(n.input(*TOKENS)))),
        {"LayerNorm": 1},
    ),
    "conv_norms": (on_tokens(lambda n, x: layer_norm(n, n.Add(n.linear(x, 16), x))), ONE_CONV),
    "chains": (
        on_tokens(lambda n, x: n.Sub(n.input(16, 14), n.Transpose(n.Flatten(n.Exp(x), axis=2)))),
        {"Elementwise": 1},
    ),
    "stores": (dense_block, {"Conv": 2, "Reduce": 1}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_rule_leaves_these_steps_and_can_be_turned_off(case, device, tmp_path):
    (build, steps), rule, net = CASES[case], case.partition("/")[0], Net()
    outputs = [build(net)]
    (fused,) = check(net, outputs, tmp_path / "g.onnx", device).regions
    assert fused.steps == steps and rule in fused.fusions
    (apart,) = check(net, outputs, tmp_path / "g.onnx", device, without=rule).regions
    assert apart.steps != steps and rule not in apart.fusions


NEAR_MISSES = {
    "another_slope": lambda n, x: n.Mul(x, n.Sigmoid(n.Mul(n.number(1.7), x))),
    "another_input": lambda n, x: n.Mul(n.Relu(x), n.Sigmoid(x)),
    "another_bound": lambda n, x: n.Mul(x, n.Clip(n.Add(x, n.number(3)), n.number(0), n.number(5))),
    "a_scale_for_each_token": lambda n, x: n.Mul(x, n.normal(7, 1)),
    "a_bias_that_adds_axes": lambda n, x: n.Add(x, n.normal(1, 1, 1, 8)),
    "a_bias_after_the_activation": lambda n, x: n.Add(n.Relu(x), n.normal(8)),
    "a_layer_that_is_read_twice": lambda n, x: n.Add(n.Mul(x, n.normal(8)), x),
    "a_cast_that_truncates": lambda n, x: n.Cast(
        n.Cast(n.input(*TOKENS), to=onnx_type(np.int32)), to=onnx_type(np.float32)
    ),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_what_only_resembles_a_rule_keeps_its_meaning(case, device, tmp_path):
    net = Net()
    check(net, [activated(NEAR_MISSES[case])(net)], tmp_path / "g.onnx", device, 1e-5)


def test_a_cast_down_and_up_again_rounds(device, tmp_path):
    net = Net()
    x = net.input(*TOKENS)
    y = net.Cast(net.Cast(x, to=onnx_type(np.float16)), to=onnx_type(np.float32))
    check(
        net,
        [y],
        tmp_path / "g.onnx",
        device,
        0,
        lambda *_: [net.feeds[x].astype("f2").astype("f4")],
    )


def test_a_query_whose_keys_are_all_masked_weighs_them_equally(device, tmp_path):
    net, mask = Net(), np.zeros((2, 1, 1, 7), np.float32)
    mask[0, ..., 4:] = mask[1] = np.finfo(np.float32).min
    (region,) = check(net, [attention(net, mask)], tmp_path / "g.onnx", device).regions
    assert "attention" in region.fusions


def node_by_node(path, feeds):
    return Session(path, "cpu:nodes", 1).run(feeds).values()


def test_our_ops_take_parts_of_a_layers_output_without_copies(device, tmp_path):
    net = Net()
    x, z, dt, B, C = net.Split(
        net.linear(net.input(*TOKENS), 64), [16, 16, 16, 8, 8], axis=-1, outputs=5
    )
    inputs = x, dt, -np.abs(net.normal(16, 8)), net.Unsqueeze(B, [2]), net.Unsqueeze(C, [2]), "", z
    state = Tensor("", (2, 16, 8), np.float32)
    outputs = net.ours("SelectiveScan", [x, state], *inputs)
    (region,) = check(net, outputs, tmp_path / "g.onnx", device, reference=node_by_node).regions
    assert region.steps == {"Conv": 1, "SelectiveScan": 1}


def test_our_rms_norm_joins_the_layer_before_it(device, tmp_path):
    net = Net()
    x = net.input(*TOKENS)
    outputs = net.ours("RMSNorm", [x, x], net.linear(x, 16), net.normal(16), "", x)
    (region,) = check(net, outputs, tmp_path / "g.onnx", device, reference=node_by_node).regions
    assert region.steps == ONE_CONV


def test_an_8_bit_linear_layer_gets_an_epilogue(device, tmp_path):
    net = Net()
    x = net.linear(net.input(*TOKENS), 50)
    integers, scales = net.random.integers(-127, 128, (64, 64)), np.abs(net.normal(64, 2)) / 500
    integers[:, 50:] = 0
    tiles = pack(torch.from_numpy(integers), torch.from_numpy(scales), 8).numpy()
    like = Tensor("", (2, 7, 40), np.float32)
    (y,) = net.ours("QuantizedLinear", [like], x, tiles, net.normal(40), features=40)
    (region,) = check(net, [net.Relu(y)], tmp_path / "g.onnx", device, 3e-2, node_by_node).regions
    assert region.steps == {"Conv": 2} and "int8_layers" in region.fusions
