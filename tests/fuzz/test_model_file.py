"""An exported model: its bytes against the onnx package, and what it declares against a run."""

import copy
import json
import shutil
from collections import Counter

import onnx
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from ssmrt.runtime import Generator, Limits, ModelError, Sampling, SsmrtError
from ssmrt.runtime.format.metadata import read_metadata
from ssmrt.runtime.format.model_file import read_model_file
from tests.conftest import ROOT
from tests.fuzz.damage import (
    EXTREMES,
    ODD_TEXTS,
    cases,
    damaged_bytes,
    damaged_json,
    within_memory,
    works_or_raises,
)

STORED = ROOT / "tests" / "runtime" / "stored" / "0.1" / "fp32"
WHOLE = onnx.load(STORED / "model.onnx", load_external_data=False)
LANGUAGE_KEY = "ssmrt.language_model"
ENTRIES = {entry.key: entry.value for entry in WHOLE.metadata_props}
LANGUAGE = json.loads(ENTRIES[LANGUAGE_KEY]) | {"tokenizer": "bytes"}
SIZES = st.sampled_from([2, 3, 65, *(n for n in EXTREMES if n < 2**63)])


def outline():
    """The model with little but the parts that the reader looks at, so that damage meets them."""
    model = copy.deepcopy(WHOLE)
    external = [weight for weight in model.graph.initializer if weight.external_data]
    for field in (model.functions, model.graph.value_info, model.graph.initializer):
        del field[:]
    del model.graph.node[2:]
    model.graph.initializer.extend(external[:2])
    return model


OUTLINE = outline()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return shutil.copytree(STORED, tmp_path_factory.mktemp("model") / "copy") / "model.onnx"


def with_language(model, language):
    model = copy.deepcopy(model)
    onnx.helper.set_model_props(model, ENTRIES | {LANGUAGE_KEY: json.dumps(language)})
    return model


def with_side_file(key, value):
    model = copy.deepcopy(OUTLINE)
    next(e for e in model.graph.initializer[0].external_data if e.key == key).value = value
    return model


def value_named(model, name):
    values = (*model.graph.input, *model.graph.output)
    return next(value for value in values if value.name == name).type.tensor_type


def text(field):
    return field.decode(errors="replace") if isinstance(field, bytes) else field


def assert_agrees_with_onnx(file, content):
    try:
        graph = onnx.load_from_string(content).graph
    except DecodeError:
        return  # damage inside a part that the reader skips, which onnxruntime then reports
    assert file.ops == Counter((text(node.domain), text(node.op_type)) for node in graph.node)
    weights = {weight.name for weight in graph.initializer}
    values = [*(value for value in graph.input if value.name not in weights), *graph.output]
    for spec, value in zip(file.inputs + file.outputs, values, strict=True):
        assert spec.name == text(value.name)
        sizes = [
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None
            for dim in value.type.tensor_type.shape.dim
        ]
        assert [size if isinstance(size, int) else None for size in spec.shape or ()] == sizes


def generate(path, device):
    with Generator(path, device, 1, limits=Limits(max_sequences=1, state_bytes=1 << 20)) as model:
        reply = model.generate([1, 3], Sampling(max_tokens=2, ignore_end_tokens=True, logprobs=1))
        assert reply.token_ids
        model.generate([1], Sampling(max_tokens=2, json_schema={"type": "integer"}))


@cases(1.5)
@given(st.data())
def test_damaged_bytes_are_refused_or_read_as_onnx_reads_them(path, data):
    content = damaged_bytes(data.draw, OUTLINE.SerializeToString())
    path.write_bytes(content)
    with works_or_raises(ModelError):
        assert_agrees_with_onnx(read_model_file(path), content)


@cases(0.3)
@given(st.sampled_from(["location", "offset", "length"]), st.sampled_from(ODD_TEXTS + EXTREMES))
def test_a_false_side_file_is_refused_or_fits(path, key, value):
    path.write_bytes(with_side_file(key, str(value)).SerializeToString())
    on_disk = sum(file.stat().st_size for file in path.parent.iterdir())
    with works_or_raises(ModelError):
        assert 0 < read_model_file(path).size <= on_disk


def change_signature(draw, model):
    value = draw(st.sampled_from([*model.graph.input, *model.graph.output]))
    tensor, kind = value.type.tensor_type, draw(st.integers(0, 6))
    if kind == 0:
        tensor.elem_type = draw(st.integers(0, 25))
    elif kind == 1:
        del tensor.shape.dim[draw(st.integers(0, 3)) :]
    elif kind == 2:
        tensor.shape.dim.add().dim_value = draw(SIZES)
    elif kind == 3:
        tensor.ClearField("shape")
    else:
        draw(st.sampled_from(list(tensor.shape.dim))).dim_value = draw(SIZES)


def change_attribute(draw, model):
    attributes = [each for node in model.graph.node if node.domain for each in node.attribute]
    attribute = draw(st.sampled_from(attributes))
    value = draw(SIZES | st.sampled_from([-1.0, float("nan"), "\n", [1, 2]]))
    attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, value))


@cases(0.4)
@given(st.data(), st.sampled_from([None, change_signature, change_attribute]))
def test_a_model_that_declares_something_false_is_refused_or_runs(path, data, change):
    model = with_language(WHOLE, LANGUAGE if change else damaged_json(data.draw, LANGUAGE))
    if change:
        change(data.draw, model)
    path.write_bytes(model.SerializeToString())
    with works_or_raises(SsmrtError):
        try:
            generate(path, data.draw(st.sampled_from(["cpu", "ssmrt:host"])))
        except SsmrtError as error:
            assert "the engine failed" not in str(error)  # its last resort, for its own faults
            raise


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"token_count": 0}, "token_count"),
        ({"token_count": 65}, "65 tokens"),
        ({"end_tokens": [-1]}, "end_tokens"),
        ({"end_tokens": [2**31]}, "end_tokens"),
        ({"context_limit": 0}, "context_limit"),
        ({"defaults": {"temperature": float("nan")}}, "temperature"),
        ({"defaults": {"repetition_penalty": 0}}, "repetition_penalty"),
        ({"special_tokens": {"\n" * 5000: 1}}, r"^.{,300}$"),
    ],
)
def test_metadata_out_of_range_is_refused(path, changes, message):
    path.write_bytes(with_language(WHOLE, LANGUAGE | changes).SerializeToString())
    with pytest.raises(ModelError, match=message):
        Generator(path, "cpu", 1)


@pytest.mark.parametrize("version", ["9" * 5000, "0", "\N{ARABIC-INDIC DIGIT ONE}"], ids=range(3))
def test_a_version_that_was_never_written_is_refused(version):
    with pytest.raises(ModelError, match=r"^the model has format version .{,200}$"):
        read_metadata({"ssmrt.format_version": version})


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("past.1.key", [1, 1]),
        ("past.1.key", [1, 1, 0, 16]),
        ("past.1.value", [1, 1, 32, 16]),
        ("logits", [1, 2**40]),
        ("offsets", []),
    ],
)
def test_a_signature_that_no_language_model_has_is_refused(path, name, sizes):
    model = copy.deepcopy(WHOLE)
    del value_named(model, name).shape.dim[:]
    for size in sizes:
        value_named(model, name).shape.dim.add().dim_value = size
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="signature"):
        Generator(path, "cpu", 1)


@pytest.mark.parametrize("location", ["../copy/model.onnx.data", str(STORED / "model.onnx.data")])
def test_a_side_file_outside_the_folder_is_refused(path, location):
    model = with_side_file("location", location)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside its folder"):
        read_model_file(path)


@pytest.mark.parametrize(("name", "value"), [("window", 2.0), ("scale", 1), ("window", "2")])
def test_an_attribute_of_the_wrong_type_is_not_taken_for_absent(path, name, value):
    model = copy.deepcopy(WHOLE)
    node = next(node for node in model.graph.node if node.op_type == "CachedAttention")
    attribute = next(each for each in node.attribute if each.name == name)
    attribute.CopyFrom(onnx.helper.make_attribute(name, value))
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="has the wrong type"):
        Generator(path, "cpu", 1)


def test_a_graph_given_twice_is_merged_as_onnxruntime_merges_it(path):
    extra = onnx.ModelProto()
    extra.graph.input.add().name = "hidden"
    content = OUTLINE.SerializeToString() + extra.SerializeToString()
    path.write_bytes(content)
    assert_agrees_with_onnx(read_model_file(path), content)


def test_many_tiny_fields_take_memory_in_proportion(path):
    model = copy.deepcopy(OUTLINE)
    for _ in range(5000):
        model.graph.node.add()
        model.graph.initializer.add()
    path.write_bytes(model.SerializeToString())
    with within_memory(20 * path.stat().st_size + 100_000):
        assert read_model_file(path).ops["", ""] == 5000
