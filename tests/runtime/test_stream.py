"""Streams that hold steps back, and the checks that a session remembers between runs."""

from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

from ssmrt.runtime import InputError, Session
from ssmrt.runtime.tools.array_files import run_arrays
from tests.runtime.variants import save_graph

STORED = Path(__file__).parent / "stored" / "0.2"
SIGNAL = np.arange(2 * 11 * 4, dtype=np.float32).reshape(2, 11, 4)
RUNNING_SUM = """sum (float[batch, time] x, float[batch, 1] "past.0.sum")
    => (float[batch, time] y, float[batch, 1] "present.0.sum") {
    axis = Constant<value_int = 1>()
    axes = Constant<value_ints = [1]>()
    within = CumSum(x, axis)
    y = Add(within, "past.0.sum")
    total = ReduceSum(x, axes)
    "present.0.sum" = Add(total, "past.0.sum")
}"""
TIME_FIRST = """sum (float[time, batch] x, float[batch, 1] "past.0.sum")
    => (float[time, batch] y, float[batch, 1] total, float[batch, 1] "present.0.sum") {
    axis = Constant<value_int = 0>()
    axes = Constant<value_ints = [0]>()
    within = CumSum(x, axis)
    earlier = Transpose("past.0.sum")
    y = Add(within, earlier)
    sums = ReduceSum(x, axes)
    added = Transpose(sums)
    total = Add(added, "past.0.sum")
    "present.0.sum" = Identity(total)
}"""


def window_sums(x):
    """What stream.onnx computes: the sum of the five steps around every second one."""
    return np.stack([x[:, max(t - 2, 0) : t + 3].sum(1) for t in range(0, x.shape[1], 2)], 1)


@pytest.fixture(scope="module")
def session():
    return Session(STORED / "stream.onnx", "cpu", 1)


@pytest.mark.parametrize("last", [None, 2])
def test_a_flush_gives_the_rest_and_starts_the_stream_again(session, last):
    stream = session.stream()
    assert session.module_metadata.latency == 3 and stream.flush() == {}
    for _ in range(2):
        pieces = np.split(SIGNAL[:, : last and -last], [1, 2, 7], axis=1)
        outputs = [stream.run({"x": piece})["output"] for piece in pieces]
        outputs.append(stream.flush(last and {"x": SIGNAL[:, -last:]})["output"])
        assert outputs[0].shape == (2, 0, 4) and not stream.state
        np.testing.assert_array_equal(np.concatenate(outputs, 1), window_sums(SIGNAL))


def test_a_run_that_neither_takes_nor_gives_state_is_a_whole_signal(session):
    whole = window_sums(SIGNAL)
    np.testing.assert_array_equal(session.run({"x": SIGNAL}, ["output"])["output"], whole)
    np.testing.assert_array_equal(session.stream().flush({"x": SIGNAL})["output"], whole)
    np.testing.assert_equal(session.run({"x": SIGNAL}), {"output": whole})
    first = session.run({"x": SIGNAL}, [spec.name for spec in session.outputs])
    np.testing.assert_array_equal(first["output"], whole[:, :4])


def test_the_command_line_runs_a_whole_signal():
    outputs, _ = run_arrays(str(STORED / "stream.onnx"), {"x": SIGNAL}, "cpu", 1)
    np.testing.assert_array_equal(outputs["output"], window_sums(SIGNAL))


def test_a_fork_is_flushed_with_a_piece_of_its_own(session):
    stream, fork = session.stream(), session.stream()
    stream.run({"x": SIGNAL})
    fork.state = dict(stream.state)
    with pytest.raises(InputError, match="give flush one"):
        fork.flush()
    np.testing.assert_array_equal(
        fork.flush({"x": SIGNAL[:, :0]})["output"], stream.flush()["output"]
    )


def test_rows_share_a_run_only_if_they_are_as_far_into_a_frame(session):
    def after(length):
        stream = session.stream()
        done = stream.run({"x": SIGNAL[:1, :length]})["output"].shape[1]
        return stream.state, SIGNAL[:1, length : length + 2], done

    def together(*lengths):
        states, pieces, done = zip(*map(after, lengths), strict=True)
        feeds = {name: np.concatenate([state[name] for state in states]) for name in states[0]}
        return session.run({**feeds, "x": np.concatenate(pieces)})["output"][:, 0], list(done)

    outputs, done = together(6, 8)
    np.testing.assert_array_equal(outputs, window_sums(SIGNAL)[0, done])
    with pytest.raises(InputError, match="rows of a batch to be at one position"):
        together(6, 7)


def test_stock_onnxruntime_streams_and_flushes():
    stock = ort.InferenceSession(STORED / "stream.onnx", providers=["CPUExecutionProvider"])
    types = {"tensor(float)": np.float32, "tensor(int64)": np.int64}
    state = {s.name: np.zeros([2, *s.shape[1:]], types[s.type]) for s in stock.get_inputs()[1:]}
    outputs = []
    for piece, is_last in zip(np.split(SIGNAL, [3, 4], axis=1), (0, 0, 1), strict=True):
        state["past.stream.end"][:] = is_last
        y, *presents = stock.run(None, {"x": piece, **state})
        state = dict(zip(state, presents, strict=True))
        outputs.append(y)
    np.testing.assert_array_equal(np.concatenate(outputs, 1), window_sums(SIGNAL))


def test_flushing_a_stream_that_holds_nothing_back_gives_no_steps(tmp_path):
    stream = Session(save_graph(tmp_path / "sum.onnx", RUNNING_SUM), "cpu", 1).stream()
    stream.run({"x": np.ones((2, 3))})
    assert stream.flush()["y"].shape == (2, 0)
    assert stream.flush({"x": np.ones((1, 2))})["y"].tolist() == [[1, 2]]


def test_a_flush_finds_time_in_a_file_that_does_not_record_it(tmp_path):
    stream = Session(save_graph(tmp_path / "sum.onnx", TIME_FIRST), "cpu", 1).stream()
    stream.run({"x": np.ones((3, 2))})
    rest = stream.flush()
    assert rest["y"].shape == (0, 2) and rest["total"].tolist() == [[3], [3]]


def test_an_empty_piece_gives_no_steps_and_repeats_what_describes_the_stream(tmp_path):
    stream = Session(save_graph(tmp_path / "sum.onnx", TIME_FIRST), "cpu", 1).stream()
    empty = {"x": np.ones((0, 2))}
    assert {name: y.shape for name, y in stream.run(empty).items()} == {"y": (0, 2)}
    stream.run({"x": np.ones((3, 2))})
    for outputs in (stream.run(empty), stream.flush(empty)):
        assert outputs["y"].shape == (0, 2) and outputs["total"].tolist() == [[3], [3]]
    with pytest.raises(InputError, match="no input 'z'"):
        stream.run({**empty, "z": np.ones(1)})


@pytest.mark.parametrize(("rows", "then"), [(1, 3), (3, 1)])
def test_a_piece_must_have_the_rows_of_the_state(tmp_path, rows, then):
    stream = Session(save_graph(tmp_path / "sum.onnx", RUNNING_SUM), "cpu", 1).stream()
    stream.run({"x": np.ones((rows, 2))})
    for call in (stream.run, stream.flush):
        with pytest.raises(InputError, match=f"started with {rows} row"):
            call({"x": np.ones((then, 2))})
    assert stream.flush({"x": np.ones((rows, 1))})["y"].tolist() == [[3]] * rows


def test_a_stream_that_is_given_a_state_forgets_its_own_last_piece(tmp_path):
    session = Session(save_graph(tmp_path / "sum.onnx", TIME_FIRST), "cpu", 1)
    stream, other = session.stream(), session.stream()
    stream.run({"x": np.ones((3, 1))})
    other.run({"x": np.ones((5, 1))})
    stream.state = dict(other.state)
    assert stream.flush() == {}


def test_a_state_that_the_caller_changes_is_checked_again(tmp_path):
    stream = Session(save_graph(tmp_path / "sum.onnx", RUNNING_SUM), "cpu", 1).stream()
    piece = {"x": np.ones((1, 4), np.float32)[:, ::2]}
    assert [stream.run(piece)["y"][0, -1] for _ in range(4)] == [2, 4, 6, 8]
    stream.state["past.0.sum"] = np.ones((1, 1), np.int32)
    with pytest.raises(InputError, match="convert it"):
        stream.run(piece)
    stream.state = {"past.0.sum": [[0.5]]}
    assert [stream.run(piece)["y"][0, -1] for _ in range(3)] == [2.5, 4.5, 6.5]


def test_an_input_that_passed_before_does_not_excuse_the_next():
    session, x = Session(STORED / "conditions.onnx", "cpu", 1), np.ones((1, 8, 4), np.float32)
    expected = session.run({"x": x})["output"]
    strided = np.ones((1, 8, 8), np.float32)[..., ::2]
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for same in (x, strided, unaligned, x.astype(">f4"), x.astype(float)):
        np.testing.assert_array_equal(session.run({"x": same})["output"], expected)
    for _ in range(2):
        for wrong, message in [
            ({"x": x.astype(np.int32)}, "convert it"),
            ({"x": np.ones((1, 9, 4), np.float32)}, "length <= 8"),
            ({"x": np.ones((1, 8, 5), np.float32)}, "has shape"),
            ({"x": x, "y": x}, "no input 'y'"),
            ({}, "missing input 'x'"),
        ]:
            with pytest.raises(InputError, match=message):
                session.run(wrong)
