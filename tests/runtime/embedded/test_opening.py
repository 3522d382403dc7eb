"""Opening files through the C API, and running modules and streams."""

import json
import shutil

import numpy as np
import onnx
import pytest

from ssmrt.runtime import Generator, Session
from tests.runtime.embedded import c_api
from tests.runtime.embedded.c_api import Context, Model, Module
from tests.runtime.embedded.test_sequences import HYBRID, PROMPT, refused
from tests.runtime.test_stored import STORED
from tests.runtime.test_stream import SIGNAL, window_sums
from tests.runtime.variants import save_graph, with_metadata

CHECKED = STORED / "0.2" / "fp32"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def logits(folder):
    return c_api.logits(Context(Model(folder)).sequence([1, 2, 3]))


def test_a_model_describes_itself(tmp_path):
    changes = {"chat_template": "{{ 'é' }}\n", "end_tokens": (3, 5), "context_limit": 99}
    with_metadata(CHECKED, tmp_path / "modèle", **changes)
    model = Model(tmp_path / "modèle")
    info = model.info
    assert (info.family, info.tokenizer, info.context_limit) == (b"mamba2", b"file", 99)
    assert info.chat_template.decode() == changes["chat_template"]
    assert info.end_tokens[: info.end_token_count] == [3, 5]
    assert json.loads(model.metadata("ssmrt.language_model"))["token_count"] == info.token_count
    assert model.metadata("absent") is None


def flip_a_byte(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])


def set_metadata(path, key, value):
    model = onnx.load(path, load_external_data=False)
    entries = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, entries | {key: value})
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize("opened", [Model, Module])
@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model.onnx.data", lambda path: flip_a_byte(path, -1), "does not match its checksum"),
        ("model.onnx.data", cut, "model.onnx.data is truncated"),
        ("model.onnx.data", lambda path: path.unlink(), "model.onnx.data is missing"),
        ("model.onnx", cut, "not an ONNX file"),
        ("model.onnx", lambda path: path.write_bytes(b""), "not an ONNX file"),
        ("model.onnx", lambda path: path.rename(path.with_name("config.json")), "a checkpoint"),
        ("model.onnx", lambda path: set_metadata(path, "ssmrt.language_model", "["), "damaged"),
    ],
)
def test_a_damaged_export_is_refused_by_its_cause(opened, file, damage, cause, tmp_path):
    damage(shutil.copytree(CHECKED, tmp_path / "model") / file)
    with refused(c_api.FILE_ERROR, cause):
        opened(tmp_path / "model")


def test_a_weight_in_the_graphs_own_file_is_verified(tmp_path):
    path = tmp_path / "module.onnx"
    shutil.copy(STORED / "0.2" / "module.onnx", path)
    weight = max(onnx.load(path).graph.initializer, key=lambda each: len(each.raw_data))
    flip_a_byte(path, path.read_bytes().index(weight.raw_data))
    with refused(c_api.FILE_ERROR, f"the weight {weight.name} does not match"):
        Module(path)


@pytest.mark.parametrize(
    ("key", "value"), [("ssmrt.format_version", "2"), ("ssmrt.checksums", '{"version": 2}')]
)
def test_a_later_format_is_refused(key, value, tmp_path):
    set_metadata(shutil.copytree(CHECKED, tmp_path / "model") / "model.onnx", key, value)
    with refused(c_api.UNSUPPORTED, "upgrade ssmrt"):
        Model(tmp_path / "model")


@pytest.mark.parametrize("source", [HYBRID, CHECKED])
def test_links_are_followed_as_python_follows_them(source, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    for number, file in enumerate(source.iterdir()):
        (snapshot / file.name).symlink_to(shutil.copy(file, blobs / str(number)))
    (tmp_path / "current.onnx").symlink_to(source / "model.onnx")
    for path in (snapshot, tmp_path / "current.onnx"):
        np.testing.assert_array_equal(logits(path), logits(source))


def test_unverified_weights_must_lie_in_the_models_folder(tmp_path):
    shutil.copy(HYBRID / "model.onnx", tmp_path)
    (tmp_path / "model.onnx.data").symlink_to(HYBRID / "model.onnx.data")
    with refused(c_api.FILE_ERROR, "outside the model's folder"):
        Model(tmp_path)


def test_a_language_model_streams_as_a_module_without_its_files(tmp_path):
    module = Module(shutil.copytree(HYBRID, tmp_path / "model"))
    (tmp_path / "model" / "model.onnx.data").write_bytes(b"")
    stream, ids = module.stream(), np.array(PROMPT)
    stream.feed(input_ids=ids[:30])
    with Generator(HYBRID, "portable", 1) as generator:
        expected = generator.logits(PROMPT)[-1]
    for found in (stream.feed(input_ids=ids[30:]), module.run(input_ids=ids)):
        np.testing.assert_allclose(found["logits"], expected, atol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_a_stream_from_0_1_runs_in_pieces_and_whole(device):
    stored, module = (
        np.load(STORED / "0.1" / "stream.npz"),
        Module(STORED / "0.1" / "stream.onnx", device),
    )
    stream = module.stream(len(stored["x"]))
    runs = [stream.feed(x=piece.copy()) for piece in np.split(stored["x"], [0, 3, 3, 9], axis=1)]
    flushed, empty = stream.flush(), stored["x"][:, :0]
    np.testing.assert_allclose(flushed["last"], stored["last"], atol=1e-5)
    assert flushed["output"].shape == runs[0]["output"].shape == stored["output"][:, :0].shape
    stream.feed(x=stored["x"])
    assert stream.flush(x=empty)["output"].size == 0  # which resets it too
    joined = np.concatenate([run["output"] for run in runs], 1)
    for found in (
        joined,
        module.run(x=stored["x"])["output"],
        stream.feed(x=stored["x"])["output"],
    ):
        np.testing.assert_allclose(found, stored["output"], atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_a_stream_that_holds_steps_back_is_forked_and_flushed(device):
    stream = Module(STORED / "0.2" / "stream.onnx", device).stream(len(SIGNAL))
    pieces = [piece.copy() for piece in np.split(SIGNAL, [1, 1, 6], axis=1)]
    begun = [stream.feed(x=piece) for piece in pieces[:-1]]
    fork = stream.fork()
    for rest in ([stream.flush(x=pieces[-1])], [fork.feed(x=pieces[-1]), fork.flush()]):
        joined = np.concatenate([next(iter(run.values())) for run in begun + rest], 1)
        np.testing.assert_array_equal(joined, window_sums(SIGNAL))


def test_a_size_that_breaks_a_condition_is_refused_by_name():
    path, x = STORED / "0.2" / "conditions.onnx", np.ones((1, 9, 4), np.float32)
    module = Module(path)
    np.testing.assert_equal(module.run(x=x[:, :8]), Session(path, "portable").run({"x": x[:, :8]}))
    with refused(c_api.OUT_OF_RANGE, "^The model needs length <= 8.*axis 1 of 'x'"):
        module.run(x=x)
    with refused(c_api.INVALID_ARGUMENT, "carries no state"):
        module.stream()


def test_inputs_go_by_name_and_are_not_broadcast(tmp_path):
    graph = "difference (float[n] a, float[n] b) => (float[n] y) { y = Sub(a, b) }"
    module = Module(save_graph(tmp_path / "m.onnx", graph, {"ssmrt.format_version": "1"}))
    a, b = np.float32([5, 7]), np.float32([1, 2])
    assert module.run(b=b, a=a)["y"].tolist() == [4, 5]
    with refused(c_api.INVALID_ARGUMENT, "'n' is 2 in 'a' and 1 in 'b'"):
        module.run(a=a, b=b[:1])
    with refused(c_api.INVALID_ARGUMENT, "'b' must be float32"):
        module.run(a=a, b=np.int32([1, 2]))
    with refused(c_api.INVALID_ARGUMENT, r"takes 2 input\(s\), not 1: 'a', 'b'"):
        module.run(a=a)
