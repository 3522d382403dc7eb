"""A model's files: verified when it opens, and of no consequence to it afterwards."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from ssmrt.runtime import Generator, ModelError, Sampling, Session
from ssmrt.runtime.format import contents
from ssmrt.runtime.format.contents import read_contents
from ssmrt.runtime.format.model_file import read_model_file
from ssmrt.runtime.ort.loaded_model import LoadedModel
from tests.runtime.test_stored import STORED
from tests.runtime.variants import save_graph

OLD, NEW = STORED / "0.1" / "fp32", STORED / "0.2" / "fp32"
MODULE = STORED / "0.2" / "module.onnx"
IDS = list(range(3, 23))
ON_A_GPU = [pytest.param(name, marks=pytest.mark.cuda) for name in ("cuda", "cuda:nodes")]
DEVICES = ["cpu", "cpu:nodes", "portable", *ON_A_GPU]


def logits(path, device="cpu"):
    with Generator(path, device, 1) as generator:
        return generator.logits(IDS)


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def edit(path, change):
    model = onnx.load(path, load_external_data=False)
    change(model)
    path.write_bytes(model.SerializeToString())


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(NEW, tmp_path / "v3")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("source", [OLD, NEW], ids=["0.1", "0.2"])
def test_overwriting_or_truncating_the_files_changes_nothing(tmp_path, source, device):
    folder, expected = shutil.copytree(source, tmp_path / "m"), logits(source, device)
    with Generator(folder, device, 1) as generator:
        assert str(folder) not in Path("/proc/self/maps").read_text()
        for size in (1, 0):
            for path in files_in(folder):
                path.write_bytes(b"\x3f" * path.stat().st_size * size)
            assert np.array_equal(generator.logits(IDS), expected)
        if generator.tokenizer:
            sampling = Sampling(max_tokens=1, json_schema={"enum": [7]})
            assert generator.generate("1", sampling).text == "7"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("one_file", [True, False])
def test_a_foreign_model_keeps_no_file_wherever_its_tensors_are(tmp_path, one_file, device):
    path = save_graph(
        tmp_path / "net.onnx",
        """net (float[512] x, bool c) => (float[2, 256] y) <int64[2] shape = {2, 256}> {
            k = Constant<value = float[1] {0}>()
            branch = If(c)<
                then_branch = a () => (float[512] t) { t = Mul(x, inner) },
                else_branch = b () => (float[512] e) { e = Neg(x) }>
            sum = Sum(branch, k, outer)
            y = Reshape(sum, shape)
        }""",
    )
    x, constant, inner, outer = np.random.default_rng(0).normal(size=(4, 512)).astype(np.float32)
    model = onnx.load(path)
    model.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(constant))
    model.graph.node[1].attribute[0].g.initializer.append(numpy_helper.from_array(inner, "inner"))
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.array([2, 256]), "shape"))
    model.graph.initializer.append(numpy_helper.from_array(outer, "outer"))
    options = {"all_tensors_to_one_file": one_file, "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, path, save_as_external_data=True, **options)
    assert sum(tensor.side_file is not None for tensor in read_model_file(path).tensors) == 4

    session = Session(path, device, 1)
    for file in files_in(tmp_path):
        file.write_bytes(b"")
    y = session.run({"x": x, "c": True})["y"]
    np.testing.assert_allclose(y.ravel(), x * inner + constant + outer, atol=1e-5)


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", "tokenizer.json"])
@pytest.mark.parametrize("in_place", [True, False])
def test_a_file_replaced_while_the_model_opens_is_noticed(folder, monkeypatch, name, in_place):
    def replace_and_continue():
        data = (folder / name).read_bytes()
        if not in_place:
            (folder / name).rename(folder / "aside")
        (folder / name).write_bytes(data[: len(data) // 2] if in_place else data)
        return 1

    monkeypatch.setattr(contents, "default_threads", replace_and_continue)
    with pytest.raises(ModelError, match=f"{name} changed while the model was being opened"):
        Generator(folder, "cpu", 1)


@pytest.mark.parametrize("source", [NEW / "model.onnx", MODULE], ids=["language", "module"])
def test_one_wrong_bit_in_any_weight_is_refused(tmp_path, source):
    path = shutil.copytree(source.parent, tmp_path / "m") / source.name
    tensors = read_model_file(path).tensors
    weights = onnx.load(source, load_external_data=False).graph.initializer
    assert {tensor.name for tensor in tensors if tensor.checksum} >= {w.name for w in weights}
    for tensor in tensors:
        damaged = path.parent / (tensor.side_file or path.name)
        flip(damaged, tensor.end - 1)
        with pytest.raises(ModelError, match=f"{damaged.name} is damaged.* {tensor.name} does not"):
            Session(path, "cpu", 1)
        flip(damaged, tensor.end - 1)


def test_another_tokenizer_is_refused(folder):
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace('"a"', '"é"'))
    with pytest.raises(ModelError, match=r"tokenizer\.json is damaged or belongs to another"):
        Generator(folder, "cpu", 1)
    path.unlink()
    with pytest.raises(ModelError, match=r"tokenizer\.json is missing"):
        Generator(folder, "cpu", 1)


def test_a_model_that_another_tool_saved_again_still_opens(folder):
    model = onnx.load(folder / "model.onnx")
    (folder / "model.onnx.data").unlink()
    onnx.save(model, folder / "model.onnx")
    assert np.array_equal(logits(folder), logits(NEW))

    weight = model.graph.initializer[0]
    weight.CopyFrom(numpy_helper.from_array(2 * numpy_helper.to_array(weight), weight.name))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="w.bin")
    assert not np.array_equal(logits(folder), logits(NEW))


def test_checksums_of_a_later_version_are_refused_and_none_are_needed(folder):
    def set_version(model):
        entry = next(entry for entry in model.metadata_props if entry.key == "ssmrt.checksums")
        entry.value = json.dumps({"version": 2})

    def remove(model):
        kept = {e.key: e.value for e in model.metadata_props if e.key != "ssmrt.checksums"}
        onnx.helper.set_model_props(model, kept)

    edit(folder / "model.onnx", set_version)
    with pytest.raises(ModelError, match="version 2 and this ssmrt reads up to 1"):
        Session(folder)
    edit(folder / "model.onnx", remove)
    flip(folder / "model.onnx.data", 0)
    assert np.isfinite(logits(folder)).all()


def test_the_digest_tells_weights_apart_and_not_copies(tmp_path):
    copy = shutil.copytree(OLD, tmp_path / "copy")
    loaded = LoadedModel(read_model_file(copy), "portable", 1)
    flip(copy / "model.onnx.data", 0)
    digests = [read_contents(read_model_file(path)).digest for path in (OLD, copy)]
    assert digests[0] == loaded.digest != digests[1]


def test_a_model_larger_than_free_memory_is_refused(monkeypatch):
    monkeypatch.setattr(contents, "available_memory", lambda: 1000)
    with pytest.raises(ModelError, match="GB of memory to open"):
        Session(NEW, "cpu")


def test_a_link_opens_the_files_beside_its_target_and_not_others_of_their_names(folder):
    for name in ("model.onnx.data", "tokenizer.json"):
        (folder.parent / name).write_text("another model's")
    (folder.parent / "stable.onnx").symlink_to("v3/model.onnx")
    (folder.parent / "current.onnx").symlink_to("stable.onnx")
    (folder.parent / "current").symlink_to("v3")
    for link in ("current.onnx", "current"):
        assert np.array_equal(logits(folder.parent / link), logits(NEW))


@pytest.mark.parametrize("source", [OLD, NEW], ids=["0.1", "0.2"])
@pytest.mark.parametrize("shared_store", [False, True])
def test_a_snapshot_in_the_hubs_cache_opens(tmp_path, source, shared_store):
    blobs, snapshot = tmp_path / "models--a--b/blobs", tmp_path / "models--a--b/snapshots/1f0c"
    for made in (blobs, snapshot, tmp_path / "blobs/9e"):
        made.mkdir(parents=True)
    for index, path in enumerate(files_in(source)):
        blob = shutil.copy(path, blobs / str(index))
        if shared_store and path.suffix == ".data":
            blob.rename(tmp_path / "blobs/9e/9e77")
            blob.symlink_to("../../blobs/9e/9e77")
        (snapshot / path.name).symlink_to(os.path.relpath(blob, snapshot))
    (tmp_path / "current.onnx").symlink_to(snapshot / "model.onnx")
    for path in (snapshot, tmp_path / "current.onnx"):
        assert np.array_equal(logits(path), logits(source))


def test_weights_may_be_linked_from_elsewhere_only_with_checksums(tmp_path):
    def linked(source):
        folder = shutil.copytree(source, tmp_path / source.parent.name)
        (folder / "model.onnx.data").unlink()
        (folder / "model.onnx.data").symlink_to(source / "model.onnx.data")
        return folder

    assert np.array_equal(logits(linked(NEW)), logits(NEW))
    with pytest.raises(ModelError, match="outside the model's folder"):
        Session(linked(OLD))
