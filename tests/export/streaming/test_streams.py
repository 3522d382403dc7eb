"""A stream equals the whole for pieces of any length."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from ssmrt.export import ExportError, export
from ssmrt.runtime import InputError, Session
from tests.export.agreement import BATCH_AND_LENGTH, Lambda, relative_error


def assert_streams(path, module, x, lengths, axis=1, others=()):
    """`others` are inputs without time. Returns how many steps of each output the flush gave."""
    with torch.no_grad():
        expected = [y.numpy() for y in torch.utils._pytree.tree_leaves(module(x, *others))]
    for device in ("cpu", "portable"):
        session = Session(path, device=device, threads=1)
        stream, names = session.stream(), [spec.name for spec in session.inputs]
        runs = [
            stream.run({name: y.numpy() for name, y in zip(names, (piece, *others), strict=False)})
            for piece in x.split(lengths, axis)
        ]
        runs.append(stream.flush())
        axes = session.module_metadata.output_axes
        for (name, time), whole in zip(axes.items(), expected, strict=True):
            pieces = [run[name] for run in runs]
            joined = pieces[-1] if time is None else np.concatenate(pieces, time)
            assert relative_error(joined, whole) < 1e-4, name
    return [runs[-1][name].shape[time] for name, time in axes.items() if time is not None]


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
    assert report.independent_rows and not report.conditions and report.latency == 0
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
    assert {state.name.split(".")[1] for state in Session(path).states} == {"conv"}
    assert_streams(path, module, torch.randn(3, 20, 8), [1, 2, 12, 5])


@pytest.mark.parametrize(("length", "latency"), [("time", 5), (6 * Dim("time"), 0)])
def test_pieces_may_split_a_stride_unless_they_are_declared_not_to(path, length, latency):
    module = nn.Sequential(
        nn.Conv1d(1, 4, 2, stride=2),
        nn.ConstantPad1d((3, 0), 0),
        nn.Conv1d(4, 4, 5, stride=3),
        nn.Upsample(scale_factor=2),
        causal_conv(),
        nn.ConvTranspose1d(4, 2, 3, stride=3),
    )
    report = export(module, torch.randn(1, 1, 24), path, dynamic_shapes=[{2: length}], stream=True)
    assert report.latency == latency and f"latency {latency} steps" in str(report)
    assert_streams(path, module, torch.randn(1, 1, 60), [6, 36, 6, 12], axis=2)
    if latency:
        assert_streams(path, module, torch.randn(1, 1, 59), [1, 25, 0, 2, 31], axis=2)
    else:
        assert [state.name for state in Session(path).states] == ["0.conv", "1.conv"]
        with pytest.raises(InputError, match=r"is 25, .* % 6 == 0"):
            Session(path).stream().run({"input": np.zeros((1, 1, 25))})


@pytest.mark.parametrize("length", [1, 5])
def test_pieces_of_a_fixed_length_stream(path, length):
    module = causal_conv()
    report = export(module, torch.randn(2, 4, length), path, stream=True)
    assert report.inputs["input"] == report.outputs["output"] == (2, 4, length)
    assert_streams(path, module, torch.randn(2, 4, 4 * length), length, axis=2)


@pytest.mark.slow
def test_fixed_pieces_take_the_axis_without_look_ahead_for_time(path):
    module = nn.Sequential(nn.ZeroPad2d((2, 0, 1, 1)), nn.Conv2d(2, 2, 3))
    report = export(module, torch.randn(1, 2, 5, 3), path, stream=True)
    assert "it streams along axis 3 of 'input'" in report.notes


@pytest.mark.slow
def test_fixed_pieces_may_split_a_stride_and_look_ahead(path):
    module = nn.Conv1d(2, 2, 5, stride=2, padding=2)
    report = export(module, torch.randn(1, 2, 5), path, stream=True)
    assert report.inputs["input"] == (1, 2, 5) and report.outputs["output"] == (1, 2, "ready")
    assert_streams(path, module, torch.randn(1, 2, 25), 5, axis=2)


def test_recurrent_layers_carry_their_state_without_a_buffer(path):
    def forward(self, x):
        y, _ = self.gru(x, self.start.expand(-1, x.shape[0], -1).contiguous())
        z, (_, cell) = self.lstm(y.transpose(0, 1))
        across = self.across(y.reshape(-1, 2, 2))[0].reshape(x.shape[0], -1, 4)
        return z.transpose(0, 1) + across, cell.transpose(0, 1)

    module = Lambda(
        forward,
        gru=nn.GRU(3, 4, 2, batch_first=True),
        start=nn.Parameter(torch.randn(2, 1, 4)),
        lstm=nn.LSTM(4, 4, 2),
        across=nn.GRU(2, 1, batch_first=True, bidirectional=True),
    )
    report = export(
        module, torch.randn(2, 5, 3), path, dynamic_shapes=[BATCH_AND_LENGTH], stream=True
    )
    assert report.independent_rows and report.latency == 0 and not report.conditions
    assert assert_streams(path, module, torch.randn(3, 20, 3), [1, 2, 12, 5]) == [0]


@pytest.mark.slow
def test_time_may_be_the_first_axis_if_it_is_named(path):
    module = nn.GRU(3, 4)
    export(
        module, torch.randn(5, 2, 3), path, dynamic_shapes=[{0: "time", 1: "batch"}], stream=True
    )
    assert_streams(path, module, torch.randn(9, 3, 3), [1, 6, 2], axis=0)


def test_a_cumulative_norm_stays_exact_in_a_stream_of_many_hours(path):
    def forward(_, x):
        counts = torch.arange(4, 4 * (x.shape[2] + 1), 4, dtype=x.dtype)
        mean = x.sum(1, keepdim=True).cumsum(2) / counts
        power = x.square().sum(1, keepdim=True).cumsum(2) / counts
        return (x - mean) / (power - mean.square() + 1e-8).sqrt(), mean

    module = Lambda(forward)
    report = export(
        module, torch.randn(2, 4, 6), path, dynamic_shapes=[{0: "batch", 2: "time"}], stream=True
    )
    assert not report.independent_rows  # their positions may differ
    assert_streams(path, module, torch.randn(3, 4, 30), [1, 20, 9], axis=2)

    stream, steps = Session(path).stream(), 2**32 - 1
    stream.run({"inputs_0": np.ones((1, 4, 1))})
    stream.state = {name: past * steps for name, past in stream.state.items()}
    mean = stream.run({"inputs_0": np.full((1, 4, 2), 2.0**31)})["output_1"]
    np.testing.assert_allclose(mean.ravel(), [1.5, 2], rtol=1e-6)


def test_look_ahead_delays_every_kind_of_output_and_a_flush_completes_it(path, mamba_ssm):
    def forward(self, ids, speaker):
        x = self.embedding(ids) + self.places(torch.arange(ids.shape[1])) + speaker[:, None]
        y, state = self.gru(x + self.centred(x.mT).mT)
        y = self.mamba(y / y.norm(dim=-1, keepdim=True))
        return y, ids, y[:, -1], state[0]

    module = Lambda(
        forward,
        embedding=nn.Embedding(9, 4),
        places=nn.Embedding(20, 4),
        centred=nn.Conv1d(4, 4, 5, padding=2),
        gru=nn.GRU(4, 16, batch_first=True),
        mamba=mamba_ssm.Mamba(16),
    )
    ids, speaker = torch.randint(9, (2, 20)), torch.randn(2, 4)
    shapes = [BATCH_AND_LENGTH, {0: "batch"}]
    report = export(module, (ids[:, :6], speaker), path, dynamic_shapes=shapes, stream=True)
    assert report.latency == 2
    assert assert_streams(path, module, ids, [1, 1, 1, 12, 5], others=[speaker]) == [2, 0]
    assert assert_streams(path, module, ids[:, :1], 1, others=[speaker]) == [1, 1]


@pytest.mark.slow
def test_edges_and_shifts_stream_however_they_are_written(path):
    def forward(self, x):
        written = torch.zeros_like(x)
        written[..., 1:] = x[..., :-1]
        framed = F.pad(x, (0, -x.shape[2] % 4))
        return (
            written,
            x.diff(),
            x.sigmoid().cumprod(2),
            torch.cat([x[..., :1].repeat(1, 1, 2), x], 2),
            torch.cat(
                [self.tokens.expand(x.shape[0], -1, -1), x, self.tokens.expand(x.shape[0], -1, -1)],
                2,
            ),
            framed.mT.reshape(x.shape[0], -1, 8),
            F.unfold(x.mT[:, None], (3, 2), padding=1).unflatten(2, (-1, 3)),
            x.unfold(2, 3, 2),
            F.pixel_shuffle(torch.cat([x, -x], 1)[..., None], 2),
        )

    module = Lambda(forward, tokens=nn.Parameter(torch.randn(2, 3)))
    export(
        module, torch.randn(2, 2, 13), path, dynamic_shapes=[{0: "batch", 2: "time"}], stream=True
    )
    assert_streams(path, module, torch.randn(3, 2, 30), [1, 1, 3, 20, 5], axis=2)


@pytest.mark.slow
def test_a_codec_that_pads_its_last_frame_streams(path):
    def forward(self, x):
        frames = math.ceil((x.shape[2] - 6 + 3) / 3 + 1)
        y = self.encoder(F.pad(x, (3, (frames - 1) * 3 + 3 - x.shape[2]), "reflect"))
        return self.decoder(F.elu(y))[..., :-3][..., : x.shape[2]]

    module = Lambda(forward, encoder=nn.Conv1d(1, 4, 6, 3), decoder=nn.ConvTranspose1d(4, 1, 6, 3))
    export(module, torch.randn(1, 1, 25), path, dynamic_shapes=[{2: "time"}], stream=True)
    for length in (30, 31, 32):
        assert_streams(path, module, torch.randn(1, 1, length), 2, axis=2)


def test_an_stft_and_its_inverse_stream_with_one_window_of_latency(path):
    def forward(self, x):
        window = torch.hann_window(16)
        spectrum = torch.stft(x, 16, 4, window=window, return_complex=True)
        masked = spectrum * self.gru(spectrum.abs().mT)[0].mT.sigmoid()
        frames = torch.fft.irfft(masked, dim=1) * window[:, None]
        by_hand = F.fold(frames, (1, 4 * frames.shape[2] + 12), (1, 16), stride=(1, 4))
        return torch.istft(masked, 16, 4, window=window, length=x.shape[1]), by_hand

    module = Lambda(forward, gru=nn.GRU(9, 9, batch_first=True))
    report = export(
        module, torch.randn(2, 32), path, dynamic_shapes=[BATCH_AND_LENGTH], stream=True
    )
    assert report.latency == 15
    assert_streams(path, module, torch.randn(3, 61), [1, 7, 1, 40, 12])
    assert_streams(path, module, torch.randn(1, 9), 4)


def test_what_tracing_assumed_is_asked_of_the_whole_and_not_of_each_piece(path):
    module = Lambda(lambda _, x: x.reshape(1, x.shape[1] // 4, 4).cumsum(1))
    report = export(module, torch.randn(1, 12), path, dynamic_shapes=[{1: "time"}], stream=True)
    assert all(condition.endswith("of the whole signal") for condition in report.conditions)
    stream = Session(path).stream()
    assert stream.run({"inputs_0": np.ones((1, 5))})["output"].shape == (1, 1, 4)
    with pytest.raises(InputError, match=r"needs .*time .* of the whole signal"):
        stream.flush()
    assert stream.flush({"inputs_0": np.ones((1, 3))})["output"].tolist() == [[[2] * 4]]


@pytest.mark.parametrize(
    ("options", "dtype"), [({"quantize": "int8"}, torch.float32), ({"inline": True}, torch.float16)]
)
@pytest.mark.slow
def test_a_buffered_stream_may_be_quantised_or_inlined(path, options, dtype):
    def forward(self, x):
        return self.linear(self.conv(x.mT).mT)

    conv = nn.Conv1d(32, 32, 3, stride=2, padding=1, groups=32)
    module, x = (
        Lambda(forward, conv=conv, linear=nn.Linear(32, 32)).to(dtype),
        torch.randn(1, 9, 32, dtype=dtype),
    )
    report = export(module, x, path, dynamic_shapes=[{1: "time"}], stream=True, **options)
    assert ("QuantizedLinear" in report.ops) == ("quantize" in options)
    stream = Session(path).stream()
    pieces = [stream.run({"inputs_0": piece.numpy()})["output"] for piece in x.split(3, 1)]
    joined = np.concatenate([*pieces, stream.flush()["output"]], 1)
    assert relative_error(joined, module(x).detach().numpy()) < 2e-2


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.gru(x)[0],
        lambda _, x: x.cumsum(1),
        pytest.param(lambda _, x: x.sigmoid().cumprod(1), marks=pytest.mark.slow),
    ],
)
def test_an_empty_piece_leaves_a_recurrent_layer_as_it_was(path, forward):
    module, x = Lambda(forward, gru=nn.GRU(3, 4, batch_first=True)), torch.randn(2, 6, 3)
    export(module, x, path, dynamic_shapes=[BATCH_AND_LENGTH], stream=True)
    assert_streams(path, module, x, [0, 2, 0, 0, 4, 0])
    for empty in (x[:, :0], x[:0]):
        with pytest.raises(InputError, match="needs a piece that is not empty"):
            Session(path).run({"inputs_0": empty.numpy()})


def test_the_first_steps_of_a_delayed_tensor_may_pad_it(path):
    def forward(self, x):
        y = self.centred(x)
        return torch.cat([y[..., :2], y], 2)

    module = Lambda(forward, centred=nn.Conv1d(2, 2, 3, padding=1))
    shapes = [{0: "batch", 2: "time"}]
    export(module, torch.randn(2, 2, 13), path, dynamic_shapes=shapes, stream=True)
    for length in (2, 30):
        assert_streams(path, module, torch.randn(3, 2, length), 1, axis=2)
        assert_streams(path, module, torch.randn(1, 2, length), 7, axis=2)


def test_a_moving_average_may_repeat_the_last_step(path):
    def forward(_, x):
        first, last = x[..., :1].repeat(1, 1, 3), x[..., -1:].repeat(1, 1, 3)
        return x - F.avg_pool1d(torch.cat([first, x, last], 2), 7, 1)

    module = Lambda(forward)
    shapes = [{0: "batch", 2: "time"}]
    export(module, torch.randn(2, 2, 13), path, dynamic_shapes=shapes, stream=True)
    for length in (1, 2, 30):
        assert_streams(path, module, torch.randn(3, 2, length), 1, axis=2)
        assert_streams(path, module, torch.randn(1, 2, length), 7, axis=2)


def test_a_residual_may_be_cut_to_length_from_its_end(path):
    def forward(self, x):
        y = self.unpadded(x)
        return y + x[..., -y.shape[2] :]

    module = Lambda(forward, unpadded=nn.Conv1d(2, 2, 2, dilation=4))
    shapes = [{0: "batch", 2: "time"}]
    export(module, torch.randn(2, 2, 13), path, dynamic_shapes=shapes, stream=True)
    for length in (5, 30):
        assert_streams(path, module, torch.randn(3, 2, length), 1, axis=2)
        assert_streams(path, module, torch.randn(1, 2, length), 7, axis=2)


def test_average_pooling_may_count_fewer_steps_at_the_edges(path):
    def forward(_, x):
        return (
            F.avg_pool1d(x, 7, 1, 3, count_include_pad=False),
            F.avg_pool1d(x, 4, 3, 1, ceil_mode=True),
            F.avg_pool2d(x[:, None], 3, 2, 1, ceil_mode=True, count_include_pad=False),
        )

    module = Lambda(forward)
    shapes = [{0: "batch", 2: "time"}]
    export(module, torch.randn(2, 2, 13), path, dynamic_shapes=shapes, stream=True)
    for length in (3, 30, 31, 32):
        assert_streams(path, module, torch.randn(3, 2, length), 1, axis=2)
        assert_streams(path, module, torch.randn(1, 2, length), 7, axis=2)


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
        (lambda self, x: self.conv(torch.cat([x[..., -1:], x], 2)), "cat at"),
        (lambda self, x: self.conv(x) + 1e-9 * x.flip(2), "flip at"),
        (
            lambda self, x: self.both_ways(x.mT)[0],
            r"gru at .*\.py:\d+ .* 'both_ways' \(GRU\)",
        ),
        (_keeps_a_window, r"another branch for a whole of time = \d+ .*x.shape\[2\] > 512"),
        (lambda self, x: x.tanh(), "no state to stream with"),
    ],
)
def test_a_model_that_is_not_causal_is_refused(path, forward, message):
    module = Lambda(
        forward, conv=causal_conv(), both_ways=nn.GRU(4, 2, batch_first=True, bidirectional=True)
    )
    with pytest.raises(ExportError, match=message):
        export(module, torch.randn(1, 4, 8), path, dynamic_shapes=[{2: "time"}], stream=True)
