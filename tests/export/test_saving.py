import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

from ssmrt.export import ExportError
from ssmrt.export.io.saving import save


def lookup(table, declared=None):
    ids = ir.val("ids", ir.DataType.INT64, ["n"])
    weight = ir.val("table", const_value=ir.tensor(table, name="table"))
    node = ir.node("Gather", [weight, ids])
    rows = node.outputs[0]
    rows.dtype, rows.shape = weight.const_value.dtype, ir.Shape(["n", declared or table.shape[1]])
    graph = ir.Graph(
        [ids], [rows], nodes=[node], initializers=[weight], opset_imports={"": 20}, name="g"
    )
    return ir.Model(graph, ir_version=10)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("external_data", [True, None])
def test_weights_come_back_from_a_moved_folder(tmp_path, dtype, external_data):
    table = np.random.default_rng(0).normal(size=(300, 200)).astype(dtype).T
    model, seen = lookup(table), []
    (tmp_path / "a").mkdir()
    path = tmp_path / "a" / "é net.onnx"
    size = save(model, path, external_data=external_data, progress=lambda *n: seen.append(n))
    folder = path.parent.rename(tmp_path / "b")

    assert (folder / "é net.onnx.data").exists() == bool(external_data)
    assert size == sum(file.stat().st_size for file in folder.iterdir())
    assert seen[-1] == (table.nbytes, table.nbytes)
    for saved in (ir.load(folder / path.name), model):
        assert np.array_equal(saved.graph.initializers["table"].const_value.numpy(), table)


def test_an_invalid_graph_is_refused(tmp_path):
    with pytest.raises(ExportError, match="not valid ONNX"):
        save(lookup(np.zeros((3, 4), np.float32), declared=5), tmp_path / "net.onnx")
