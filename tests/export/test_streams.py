"""A stream equals the whole for every piece length that it accepts."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ssmrt.export import ExportError, export
from ssmrt.runtime import InputError, Session
from tests.export.agreement import BATCH_AND_LENGTH, Lambda, relative_error


def assert_streams(path, module, x, lengths, axis=1):
    """Outputs that are as long as the whole's after the last piece describe the last step."""
    expected = [y.detach().numpy() for y in torch.utils._pytree.tree_leaves(module(x))]
    for device in ("cpu", "portable"):
        session = Session(path, device=device, threads=1)
        stream, name = session.stream(), session.inputs[0].name
        runs = [stream.run({name: piece.numpy()}).values() for piece in x.split(lengths, axis)]
        for pieces, whole in zip(zip(*runs, strict=True), expected, strict=True):
            grown = np.flatnonzero(np.subtract(pieces[-1].shape, whole.shape))
            joined = np.concatenate(pieces, grown[0]) if grown.size else pieces[-1]
            assert relative_error(joined, whole) < 1e-4


def causal_conv(channels=4):
    return nn.Sequential(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(channels, channels, 3))


@pytest.fixture
def causal(mamba_ssm):
    """Every kind of state, with three rows scanned for each item of the batch."""

    def forward(self, x):
        x = self.front(F.pad(x.transpose(1, 2), (4, 0))).transpose(1, 2)
        rows = x.unflatten(2, (3, 16)).transpose(1, 2).flatten(0, 1)
        x = self.second(self.first(rows)).unflatten(0, (-1, 3)).sum(1)
        y = self.third(x)
        return y, y[:, -1]

    sizes = {"d_state": 16, "headdim": 8}
    return Lambda(
        forward,
        front=nn.Conv1d(5, 48, 3, dilation=2),
        first=mamba_ssm.Mamba(16),
        second=mamba_ssm.Mamba2(16, **sizes),
        third=mamba_ssm.Mamba3(16, **sizes),
    )


def test_every_kind_of_state_is_carried(path, causal):
    report = export(
        causal, torch.randn(1, 6, 5), path, dynamic_shapes=[BATCH_AND_LENGTH], stream=True
    )
    assert report.independent_rows and not report.conditions
    assert_streams(path, causal, torch.randn(2, 40, 5), [1, 2, 30, 7])


def test_any_zero_padding_at_the_start_is_carried_and_other_axes_are_not(path, mamba_ssm):
    def forward(self, x):
        shifted = F.pad(x, (0, 0, 1, 0))[:, :-1]
        trimmed = self.both_sides(x.mT).tanh()[..., : x.shape[1]]
        pooled = F.avg_pool1d(F.pad(x.mT, (3, 0)), 4, 1)
        image = self.image(F.pad(x[:, None], (1, 1, 2, 0)))
        along_features = self.mamba(x.reshape(-1, 2, 4)).reshape(x.shape)
        return shifted, trimmed, pooled, image, along_features

    parts = {"both_sides": nn.Conv1d(8, 3, 3, padding=2), "image": nn.Conv2d(1, 2, 3)}
    module = Lambda(forward, mamba=mamba_ssm.Mamba(4), **parts)
    export(module, torch.randn(2, 6, 8), path, dynamic_shapes=[BATCH_AND_LENGTH], stream=True)
    assert len(Session(path).states) == 4
    assert_streams(path, module, torch.randn(3, 20, 8), [1, 2, 12, 5])


def test_a_piece_that_would_split_a_stride_is_refused(path):
    module = nn.Sequential(
        nn.Conv1d(1, 4, 2, stride=2),
        nn.ConstantPad1d((3, 0), 0),
        nn.Conv1d(4, 4, 5, stride=3),
        nn.Upsample(scale_factor=2),
        causal_conv(),
        nn.ConvTranspose1d(4, 2, 3, stride=3),
    )
    report = export(module, torch.randn(1, 1, 24), path, dynamic_shapes=[{2: "time"}], stream=True)
    assert any(condition.startswith("time % 6 == 0") for condition in report.conditions)
    assert_streams(path, module, torch.randn(1, 1, 60), [6, 36, 6, 12], axis=2)
    with pytest.raises(InputError, match=r"time \(axis 2 of 'input'\) is 25, .* time % 6 == 0"):
        Session(path).stream().run({"input": np.zeros((1, 1, 25))})


@pytest.mark.parametrize("length", [1, 5])
def test_pieces_of_a_fixed_length_stream(path, length):
    module = causal_conv()
    report = export(module, torch.randn(2, 4, length), path, stream=True)
    assert report.inputs["input"] == report.outputs["output"] == (2, 4, length)
    assert_streams(path, module, torch.randn(2, 4, 4 * length), length, axis=2)


def _keeps_a_window(self, x):
    return self.conv(x[..., -512:] if x.shape[2] > 512 else x)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        # A label agrees by chance as often as not, so no sample could show these.
        (
            lambda self, x: self.conv(x).mean(2).argmax(1),
            r"mean at .* across time",
        ),
        (lambda self, x: self.conv(x) + 1e-9 * x.flip(2), "flip at"),
        (_keeps_a_window, r"another branch for a whole of time = \d+ .*x.shape\[2\] > 512"),
        (lambda self, x: x.tanh(), "no state to stream with"),
    ],
)
def test_a_model_that_is_not_causal_is_refused(path, forward, message):
    module = Lambda(forward, conv=causal_conv())
    with pytest.raises(ExportError, match=message):
        export(module, torch.randn(1, 4, 8), path, dynamic_shapes=[{2: "time"}], stream=True)
