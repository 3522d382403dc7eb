"""Device "portable" repacks quantised weights itself, and gets what stock onnxruntime folds."""

import tempfile
from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn

from ssmrt.export import export
from ssmrt.export.io.saving import save
from ssmrt.runtime import DeviceError, ModelError, Session
from tests.custom_ops import problems
from tests.custom_ops.one_node import fixed_axes, portable_model

CALLS = {
    "linear": lambda: problems.quantized_linear((2, 3), exact=False),
    "linear_int4": lambda: problems.quantized_linear((3,), 96, 64, 4, without=("bias",)),
    "linear_fp16": lambda: problems.quantized_linear((3,)).to(torch.float16),
    "linear_in_parts": lambda: problems.quantized_linear((2,), 4096, 2100, 4),
    "experts": lambda: problems.quantized_moe((9,), biased=True),
    "experts_int4": lambda: problems.quantized_moe((1,), bits=4),
}


@pytest.fixture
def opened(monkeypatch):
    """The graph of each model that is given to onnxruntime as bytes."""
    graphs, create = [], ort.InferenceSession

    def spy(model, *arguments, **options):
        if isinstance(model, bytes):
            graphs.append(onnx.load_from_string(model).graph)
        return create(model, *arguments, **options)

    monkeypatch.setattr(ort, "InferenceSession", spy)
    return graphs


def saved(call, folder, external_data=True):
    """The file and its feeds."""
    save(portable_model(call), folder / "model.onnx", external_data=external_data)
    fed = (name for name in call.inputs if fixed_axes(call, name) is not None)
    return folder / "model.onnx", {name: call.inputs[name].numpy() for name in fed}


def on_stock(path, feeds, options=None):
    return ort.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, feeds)[0]


def on_portable(path, feeds):
    with Session(path, "portable", 1) as session:
        return next(iter(session.run(feeds).values()))


@pytest.mark.parametrize("external_data", [True, False])
@pytest.mark.parametrize("name", CALLS)
def test_the_result_has_the_same_bits_and_no_tiles_are_loaded(
    name, external_data, opened, tmp_path
):
    path, feeds = saved(CALLS[name](), tmp_path, external_data)
    np.testing.assert_array_equal(on_portable(path, feeds), on_stock(path, feeds))
    (graph,) = opened
    assert all(".repacked_v1." in t.name or t.name.endswith("bias") for t in graph.initializer)


@pytest.mark.parametrize("name", ["linear", "linear_int4"])
def test_stock_onnxruntime_folds_the_repacking(name, tmp_path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "folded.onnx")
    on_stock(*saved(CALLS[name](), tmp_path), options)
    graph = onnx.load(tmp_path / "folded.onnx").graph
    (product,) = (node for node in graph.node if node.op_type == "MatMulNBits")
    assert set(product.input[1:3]) <= {tensor.name for tensor in graph.initializer}


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.twice = nn.Embedding(96, 64), nn.Linear(64, 64)

    def forward(self, ids):
        return self.twice(self.twice(self.embedding(ids))) @ self.embedding.weight.T


@pytest.mark.parametrize("version", [ort.__version__, "1.26.0"])
def test_tiles_that_an_embedding_reads_stay_and_a_shared_matrix_is_repacked_once(
    version, opened, monkeypatch, tmp_path
):
    torch.manual_seed(0)
    path, feeds = tmp_path / "tied.onnx", {"ids": np.array([3, 95, 40])}
    export(Tied().eval(), torch.tensor(feeds["ids"]), path, quantize="int8", verify=False)
    monkeypatch.setattr(ort, "__version__", version)
    np.testing.assert_array_equal(on_portable(path, feeds), on_stock(path, feeds))
    shapes = Counter(tuple(t.dims) for t in opened[-1].initializer if t.data_type == t.UINT8)
    assert shapes == {(3, 2, 1088): 1, (96, 2, 32): 1, (64, 2, 32): 1}


def test_an_inlined_export_has_only_standard_ops(tmp_path):
    torch.manual_seed(0)
    path = tmp_path / "tied.onnx"
    export(Tied().eval(), torch.tensor([3, 95, 40]), path, quantize="int8", inline=True)
    model = onnx.load(path)
    assert {each.domain for each in (*model.graph.node, *model.opset_import)} == {""}


def test_no_temporary_file_is_left_and_a_missing_folder_is_named(monkeypatch, tmp_path):
    path, feeds = saved(CALLS["linear"](), tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(temporary := tmp_path / "temporary"))
    with pytest.raises(DeviceError, match=r"temporary folder .* set TMPDIR"):
        Session(path, "portable", 1)
    temporary.mkdir()
    with Session(path, "portable", 1) as session:
        assert not list(temporary.iterdir())
        np.testing.assert_array_equal(session.run(feeds)["new_y"], on_stock(path, feeds))


@pytest.mark.parametrize("dims", [[2, 3, 1089], [2, 0, 1088], [3, 2, 1088], [6528], [2, 102, 32]])
def test_tiles_of_the_wrong_shape_are_refused(dims, tmp_path):
    path, feeds = saved(CALLS["linear"](), tmp_path)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].dims[:] = dims
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError):
        on_portable(path, feeds)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("bits", [8, 4])
def test_an_input_that_is_not_finite_spoils_its_row_alone(bits, poison, tmp_path):
    path, feeds = saved(problems.quantized_linear((3,), bits=bits), tmp_path)
    feeds["x"][1] = poison
    assert np.isfinite(on_portable(path, feeds)).any(axis=1).tolist() == [True, False, True]
