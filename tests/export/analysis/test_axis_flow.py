"""Each expression is traced once, and what the analysis claims is also tried in PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ssmrt.custom_ops import attention, selective_scan
from ssmrt.export import export
from ssmrt.export.analysis.axis_flow import ITEMS, Along, AxisFlow, Extent, Mixed
from ssmrt.export.analysis.calls import Formulas, user_inputs, user_outputs, value_of
from ssmrt.export.analysis.time_flow import TimeFlow
from ssmrt.export.module.call import Call
from ssmrt.export.sizes.dimensions import free_axes
from ssmrt.export.tracing.trace import capture
from tests.export.agreement import BATCH_AND_LENGTH, Lambda

W = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))


def scan(x, **options):
    return selective_scan(x, x, -W.abs(), x[:, :, None], x[:, :, None], **options)


def picked(x):
    return x[torch.arange(x.shape[0]), x[..., 0].argmax(1)]


def written(x):
    y = x.clone()
    y[y < 0] = 0
    return y


# x is (batch, length, 4).
ROWS_APART = {
    "linear": lambda x: F.gelu(F.linear(x, W)),
    "softmax over time": lambda x: x.softmax(1).amax(-1),
    "gram matrix": lambda x: x @ x.mT,
    "einsum": lambda x: torch.einsum("...ld,de->...e", x, W),
    "batch folded outside": lambda x: (x.flatten(0, 1) @ W).view(x.shape),
    "batch folded inside": lambda x: (
        (x.transpose(0, 1).reshape(-1, 4) @ W).view(x.shape[1], -1, 4).transpose(0, 1)
    ),
    "class token": lambda x: torch.cat([W[:1].expand(x.shape[0], 1, 4), x], 1),
    "directions stacked on the batch": lambda x: sum(
        torch.cat([x, x.flip(1)]).cumsum(1).split(x.shape[0])
    ),
    "one position of each row": picked,
    "a mask looked up by row": lambda x: x[..., 0][torch.arange(x.shape[0])[:, None], [0, 2]],
    "gather": lambda x: x.gather(1, x.argsort(1)),
    "masked write": written,
    "convolution": lambda x: F.avg_pool1d(F.conv1d(x.mT, W[..., None], padding=1), 2),
    "norms": lambda x: F.group_norm(F.instance_norm(F.layer_norm(x, [4]).mT), 2),
    "batch norm in eval mode": lambda x: F.batch_norm(x.mT, W[0], W[1].abs()),
    "attention": lambda x: attention(*[x[:, :, None]] * 3),
    "scan": lambda x: scan(x, reverse=True)[1],
    "spectrum": lambda x: torch.fft.rfft(x).abs(),
}
ROWS_MIXED = {
    "floor below the largest of all": lambda x: torch.maximum(x, x.max() - 1),
    "centred over the batch": lambda x: x - x.mean(0),
    "batch norm in training mode": lambda x: F.batch_norm(x.mT, None, None, training=True),
    "softmax over the batch": lambda x: x.softmax(0),
    "similarities": lambda x: (x[:, 0] @ x[:, 0].T).sum(1),
    "contracted batch": lambda x: torch.einsum("bld,cld->c", x, x),
    "reshape for a transpose": lambda x: x.reshape(x.shape[1], -1, 4).transpose(0, 1),
    "folded one way and unfolded another": lambda x: x.transpose(0, 1).reshape(x.shape),
    "interleaved": lambda x: torch.cat([x, -x]).view(x.shape[0], 2, -1),
    "rolled": lambda x: x.roll(1, 0),
    "flipped": lambda x: x.flip(0),
    "the first row": lambda x: x + x[0],
    "the last row": lambda x: x + x[-1],
    "the row before": lambda x: F.pad(x, (0, 0, 0, 0, 1, 0))[:-1],
    "the batch's size": lambda x: x / x.shape[0],
    "a row's position": lambda x: x + torch.arange(x.shape[0])[:, None, None],
    "rows chosen by value": lambda x: x[(x[:, 0, 0] > 0).long()],
    "rows gathered by value": lambda x: x.gather(0, (x > 0).long()),
    "columns chosen by every row": lambda x: x[:, (x[:, 0, 0] > 0).long()].sum(1),
    "batch as time": lambda x: scan(x.transpose(0, 1))[0].transpose(0, 1),
    "batch as keys": lambda x: F.scaled_dot_product_attention(*[x.transpose(0, 1)[None]] * 3)[
        0
    ].transpose(0, 1),
    "a number read out": lambda x: x * x[0, 0, 0].item(),
}
CAUSAL = {
    "scan": lambda x: scan(x)[0],
    "last step": lambda x: scan(x)[0][:, -1] @ W,
    "final state": lambda x: scan(x)[1].sum(-1),
    "token shift": lambda x: x - F.pad(x, (0, 0, 1, -1)),
    "across features": lambda x: x.softmax(-1) @ W,
    "attention to a fixed memory": lambda x: F.scaled_dot_product_attention(
        x[:, None], W[None, None], W[None, None]
    ),
    "running sum": lambda x: x.cumsum(1),
    "positions": lambda x: x + torch.arange(x.shape[1])[:, None],
    "repeated edge": lambda x: F.pad(x.mT, (1, 0), mode="replicate")[..., :-1],
    "padded with ones": lambda x: F.pad(x, (0, 0, 1, 0), value=1)[:, :-1],
    "first step": lambda x: x - x[:, :1],
}
# Each has the steps by which its result is late.
DELAYED = {
    "centred convolution": (lambda x: F.conv1d(x.mT, W[..., None].expand(4, 4, 5), padding=2), 2),
    "look ahead": (lambda x: F.pad(x, (0, 0, 0, 1))[:, 1:], 1),
    "the later of two": (lambda x: x + F.pad(x, (0, 0, -3, 3)), 3),
    "cut at the end": (lambda x: F.pad(x[:, :-1], (0, 0, 0, 1)), 1),
}
NOT_CAUSAL = {
    "backward scan": lambda x: scan(x, reverse=True)[0],
    "last step for all": lambda x: x - x[:, -1:],
    "rows joined along time": lambda x: x.flatten(0, 1),
    "causal attention": lambda x: attention(*[x[:, :, None]] * 3, causal=True),
    "instance norm": lambda x: F.instance_norm(x.mT),
    "circular padding": lambda x: F.pad(x.mT, (1, 0), mode="circular"),
    "the length": lambda x: x.cumsum(1) / x.shape[1],
    "the length's parity": lambda x: x * (x.shape[1] % 2),
    "positions from the end": lambda x: x + torch.arange(x.shape[1], 0, -1)[:, None],
    "stretched end to end": lambda x: F.interpolate(x[:, None], None, (2, 1), "bilinear", True),
}


def analysed(functions, axis):
    """For each function, the analysis and the node of its result."""
    module = Lambda(lambda _, x: [function(x) for function in functions.values()])
    call = Call((torch.randn(3, 6, 4),))
    program = capture(module, call, free_axes(module, call, (), [BATCH_AND_LENGTH])).program
    symbol = value_of(user_inputs(program)[0]).shape[axis].node.expr
    if axis:
        analysis = TimeFlow(program.graph, {symbol: 1}, example=6)
    else:
        analysis = AxisFlow(program.graph, Formulas({symbol: ITEMS}))
    return {
        name: (analysis, node) for name, node in zip(functions, user_outputs(program), strict=True)
    }


def test_rows_are_called_independent_exactly_where_they_are():
    x = torch.randn(4, 6, 4)
    for name, function in ROWS_APART.items():
        torch.testing.assert_close(function(x)[2:], function(x[2:]), msg=name)
    for name, function in ROWS_MIXED.items():
        assert not torch.allclose(function(x), torch.cat([function(x[:2]), function(x[2:])])), name

    found = analysed(ROWS_APART | ROWS_MIXED, axis=0)
    apart = {
        name
        for name, (analysis, node) in found.items()
        if analysis.is_in_order(node) and analysis.extent(value_of(node)) == Extent(0, 1, 0)
    }
    assert apart == set(ROWS_APART)


def test_only_what_a_stream_can_carry_is_called_causal_and_with_its_delay():
    delayed = {name: function for name, (function, _) in DELAYED.items()}
    delays = {}
    for name, (analysis, node) in analysed(CAUSAL | delayed | NOT_CAUSAL, axis=1).items():
        flow = analysis.flows[node]
        if not isinstance(flow, Along | Mixed):
            delays[name] = 0
        elif analysis.is_in_order(node):
            delays[name] = -analysis.ready(node)
    assert delays == dict.fromkeys(CAUSAL, 0) | {name: n for name, (_, n) in DELAYED.items()}


@pytest.mark.parametrize(
    ("module", "shapes", "independent"),
    [
        (nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), BATCH_AND_LENGTH, True),
        (nn.TransformerEncoderLayer(4, 2, 8), BATCH_AND_LENGTH, False),
        (nn.Linear(4, 4), {1: "length"}, False),
    ],
)
def test_the_report_says_whether_rows_are_independent(path, module, shapes, independent):
    report = export(module, torch.randn(3, 6, 4), path, dynamic_shapes=[shapes], verify=False)
    assert report.independent_rows == independent
