import json
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest

from ssmrt.runtime import DeviceError, Generator, InputError, ModelError, Session, SsmrtError
from ssmrt.runtime.native import cuda_driver
from ssmrt.runtime.ort import selection
from tests.runtime.variants import save_graph

SCALE = """scale (float[batch, 3] x, int32[1] k) => (float[batch, 3] y, float total) {
    factor = Cast<to = 1>(k)
    y = Mul(x, factor)
    total = ReduceSum<keepdims = 0>(y)
}"""
RUNNING_SUM = """running_sum (float[batch, length] x, float[rows, 1] "past.0.sum")
    => (float[batch, length] y, float[rows, 1] "present.0.sum")
    <int64 one = {1}, int64[1] time = {1}> {
    local = CumSum(x, one)
    y = Add(local, "past.0.sum")
    added = ReduceSum(x, time)
    "present.0.sum" = Add("past.0.sum", added)
}"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)
DEVICES = ["cpu", "portable", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(scope="module")
def scale(tmp_path_factory):
    return save_graph(tmp_path_factory.mktemp("a b é") / "model.onnx", SCALE)


@pytest.mark.parametrize(
    "device",
    [*DEVICES, "auto", "CPUExecutionProvider", pytest.param("cuda:0", marks=pytest.mark.cuda)],
)
def test_it_runs_a_file_or_a_folder_that_is_not_ours(scale, device):
    for model in (scale, str(scale.parent)):
        session = Session(model, device, threads=1)
        outputs = session.run({"x": X, "k": np.int32([2])})
        assert np.array_equal(outputs["y"], 2 * X)
        assert outputs["total"] == 30
        assert session.device == device or (device == "auto" and session.device in ("cpu", "cuda"))


def test_it_describes_its_inputs_and_outputs(scale):
    session = Session(scale, "cpu")
    assert [(s.name, str(s)) for s in session.inputs + session.outputs] == [
        ("x", "float32 (batch, 3)"),
        ("k", "int32 (1)"),
        ("y", "float32 (batch, 3)"),
        ("total", "float32 ()"),
    ]


def test_inputs_may_differ_in_precision_and_layout(scale):
    session = Session(scale, "cpu")
    for x in (X.astype(np.float64), np.asfortranarray(X), X.astype(">f4"), X.astype(int).tolist()):
        assert session.run({"x": x, "k": [3]}, ["total"]) == {"total": 45}


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": X}, r"missing input 'k'; 'k' is int32 \(1\)"),
        ({"x": X, "k": [1], "z": X}, "no input 'z'; it has 'x', 'k'"),
        ({"x": X.T, "k": [1]}, r"has shape \(3, 2\); the model takes float32 \(batch, 3\)"),
        ({"x": X[0], "k": [1]}, r"has shape \(3,\)"),
        ({"x": X.astype(np.uint8), "k": [1]}, "is uint8 and the model takes float32"),
        ({"x": X, "k": [1.5]}, "is float64 and the model takes int32"),
        ({"x": X, "k": [2**40]}, "do not fit in int32"),
        ({"x": np.full((1, 3), 1e300), "k": [1]}, "too large for float32"),
        ({"x": [[1, 2, 3], [4]], "k": [1]}, "not an array"),
        (X, "must be a dict"),
    ],
)
def test_bad_inputs_are_named(scale, inputs, message):
    with pytest.raises(InputError, match=message):
        Session(scale, "cpu").run(inputs)


def test_scalars_strings_sequences_and_optional_inputs_pass_through(tmp_path):
    graph = """odd (float s, string[n] words, seq(float[m]) parts, optional(float[1]) maybe)
        => (float t, string[n] same, float[k] joined, bool given) {
        t = Neg(s)
        same = Identity(words)
        joined = ConcatFromSequence<axis = 0>(parts)
        given = OptionalHasElement(maybe)
    }"""
    session = Session(save_graph(tmp_path / "odd.onnx", graph), "cpu")
    outputs = session.run({"s": 2.0, "words": ["é", "b"], "parts": list(X)})
    assert {name: array.tolist() for name, array in outputs.items()} == {
        "t": -2,
        "same": ["é", "b"],
        "joined": [0, 1, 2, 3, 4, 5],
        "given": False,
    }
    with pytest.raises(InputError, match="parts"):
        session.run({"s": 2.0, "words": ["a"]})


def test_threads_can_share_a_session(scale):
    session = Session(scale, "cpu")
    with ThreadPoolExecutor(4) as pool:
        totals = pool.map(lambda k: session.run({"x": X, "k": [k]})["total"], range(100))
    assert list(totals) == [15 * k for k in range(100)]


def test_a_closed_session_says_so(scale):
    with Session(scale, "cpu") as session:
        pass
    with pytest.raises(SsmrtError, match="closed"):
        session.run({"x": X, "k": [1]})


@pytest.mark.parametrize("device", DEVICES)
def test_a_stream_in_pieces_equals_the_whole_and_survives_a_bad_piece(tmp_path, device, capfd):
    session = Session(save_graph(tmp_path / "sum.onnx", RUNNING_SUM), device)
    signal = np.arange(20, dtype=np.float32).reshape(2, 10)
    stream = session.stream()
    first = stream.run({"x": signal[:, :3]})
    with pytest.raises(InputError) as refusal:
        stream.run({"x": np.ones((3, 4), np.float32)})
    rest = stream.run({"x": signal[:, 3:]})

    assert "\n" not in str(refusal.value)
    assert ".cc:" not in str(refusal.value)
    assert not capfd.readouterr().err
    assert first.keys() == {"y"}
    assert np.array_equal(np.hstack([first["y"], rest["y"]]), signal.cumsum(1))
    stream.reset()
    assert np.array_equal(stream.run({"x": signal})["y"], session.run({"x": signal})["y"])


def test_a_model_without_state_cannot_stream_or_generate(scale):
    with pytest.raises(InputError, match="carries no state"):
        Session(scale, "cpu").stream()
    with pytest.raises(ModelError, match="not an exported language model"):
        Generator(scale)


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_crosses_in_both_directions(tmp_path, device):
    graph = """flip (bfloat16[n, 3] x) => (bfloat16[3, n] y, float[n, 3] wide) {
        y = Transpose(x)
        wide = Cast<to = 1>(x)
    }"""
    outputs = Session(save_graph(tmp_path / "flip.onnx", graph), device).run({"x": X})
    assert outputs["y"].dtype == ml_dtypes.bfloat16
    assert np.array_equal(outputs["y"].astype(np.float32), X.T)
    assert np.array_equal(outputs["wide"], X)


def test_bf16_arithmetic_that_the_cpu_provider_lacks_is_refused_with_the_fix(tmp_path):
    graph = "square (bfloat16[3, 3] x) => (bfloat16[3, 3] y) { y = MatMul(x, x) }"
    with pytest.raises(ModelError, match="--dtype fp32"):
        Session(save_graph(tmp_path / "square.onnx", graph), "cpu:nodes")


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("cuda:99", "device 'cuda:99' cannot be used"),
        ("gpu", "no device 'gpu'; use auto, cpu"),
        ("CoreML", "lacks the provider 'CoreML'"),
    ],
)
def test_a_device_that_cannot_be_had_is_an_error(scale, device, message):
    if f"{device}ExecutionProvider" in ort.get_available_providers():
        pytest.skip("this machine has it")
    with pytest.raises(DeviceError, match=message):
        Session(scale, device)


def test_a_provider_that_onnxruntime_drops_is_an_error_unless_auto(scale, monkeypatch, caplog):
    create, asked = ort.InferenceSession, []

    def without_cuda(path, options, providers, **keywords):
        asked.extend(providers)
        return create(path, options, ["CPUExecutionProvider"], **keywords)

    monkeypatch.setattr(cuda_driver, "gpu_count", lambda: 2)
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(ort, "InferenceSession", without_cuda)
    monkeypatch.setattr(selection, "_compiles", lambda _: False)
    with pytest.raises(DeviceError, match="CUDAExecutionProvider cannot open"):
        Session(scale, "cuda:1")
    assert asked == [("CUDAExecutionProvider", {"device_id": "1", "use_tf32": "0"})]
    assert Session(scale, "auto").device == "cpu"
    assert "running on the CPU, because" in caplog.text


def test_too_old_an_onnxruntime_is_named_with_the_version_needed(scale, monkeypatch):
    monkeypatch.setattr(ort, "__version__", "1.19.2")
    with pytest.raises(DeviceError, match=r"1\.19\.2 is installed and ssmrt needs 1\.24"):
        Session(scale)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metadata": {"ssmrt.format_version": "2"}}, "format version '2'.*upgrade ssmrt"),
        ({"opsets": '"": 21, "ai.ssmrt": 2'}, "version 2 of the ai.ssmrt ops"),
        ({"metadata": {"ssmrt.language_model": json.dumps({"family": 1})}}, "metadata is damaged"),
    ],
)
def test_a_file_from_a_newer_release_or_with_damaged_metadata_is_refused(
    tmp_path, options, message
):
    with pytest.raises(ModelError, match=message):
        Session(save_graph(tmp_path / "new.onnx", SCALE, **options))


def test_what_is_not_a_whole_model_is_refused(tmp_path, scale):
    path, whole = tmp_path / "bad.onnx", scale.read_bytes()
    for content in (b"", b"version https://git-lfs", b"\0" * 99, whole[: len(whole) // 2]):
        path.write_bytes(content)
        with pytest.raises(ModelError, match="not an ONNX file, or is truncated"):
            Session(path)
    with pytest.raises(ModelError, match="does not exist"):
        Session(tmp_path / "absent")
    (tmp_path / "config.json").touch()
    with pytest.raises(ModelError, match="is a checkpoint; run 'ssmrt export"):
        Session(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_path_that_is_not_utf8_opens(tmp_path, scale):
    latin1 = tmp_path / "caf\udce9.onnx"
    latin1.write_bytes(scale.read_bytes())
    assert Session(latin1, "cpu", 1).run({"x": X, "k": [1]})["total"] == 15


def test_a_truncated_or_missing_weights_file_is_named(tmp_path):
    path = save_graph(tmp_path / "m.onnx", "add (float[3] x) => (float[3] y) { y = Add(x, w) }")
    model = onnx.load(path)
    model.graph.initializer.append(onnx.numpy_helper.from_array(X[1], "w"))
    onnx.save(model, path, save_as_external_data=True, location="m.data", size_threshold=0)
    assert np.array_equal(Session(path, "cpu").run({"x": X[0]})["y"], X.sum(0))
    (tmp_path / "m.data").write_bytes(b"1234")
    with pytest.raises(ModelError, match=r"m\.data is truncated"):
        Session(path)
    (tmp_path / "m.data").unlink()
    with pytest.raises(ModelError, match=r"m\.data is missing"):
        Session(path)


@pytest.mark.parametrize("device", DEVICES)
def test_an_old_export_with_weights_among_its_inputs_runs_quietly(shared, device, capfd):
    folder = shared / "real" / "ultraface"
    recorded = np.load(folder / "io.npz")
    session = Session(folder / "version-slim-320.onnx", device, 1)
    assert [spec.name for spec in session.inputs] == ["input"]
    for name, output in session.run({"input": recorded["input"]}).items():
        np.testing.assert_allclose(output, recorded[name], atol=1e-4)
    assert not capfd.readouterr().err
