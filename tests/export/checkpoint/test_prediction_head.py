"""Exporting a checkpoint that has a prediction head."""

import onnxruntime
import pytest
import torch
from safetensors.torch import load_file, save_file

from ssmrt.export import ExportError, export_checkpoint
from ssmrt.export.checkpoint import prediction_head
from tests.models import tiny_heads
from tests.runtime.provider.test_prediction_head import assert_drafts_follow_the_formula

MODEL_FILES = {"model.onnx", "model.onnx.data"}


def files(folder):
    return {path.name for path in folder.iterdir()}


def test_an_unrounded_head_drafts_by_its_formula_and_leaves_the_graph_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(prediction_head, "find_matrices", lambda _: [])
    weights, out = tiny_heads.save("qwen3_5", tmp_path / "in"), tmp_path / "out"
    export_checkpoint(tmp_path / "in", out)
    assert_drafts_follow_the_formula(out, weights, "cpu", 1e-4)
    stock = onnxruntime.InferenceSession(out / "model.onnx")
    assert not any("token_states" in end.name for end in stock.get_inputs() + stock.get_outputs())


@pytest.mark.parametrize(
    ("name", "dtype", "quantize", "device"),
    [
        pytest.param("qwen3_5_moe-text", "bf16", None, "cpu", marks=pytest.mark.slow),
        pytest.param("qwen3_5", "fp32", "int8", "cpu", marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe-text", "bf16", None, "cuda", marks=pytest.mark.cuda),
    ],
)
def test_the_exported_head_drafts_by_its_formula(name, dtype, quantize, device, tmp_path):
    weights, out = tiny_heads.save(name, tmp_path / "in"), tmp_path / "out"
    report = export_checkpoint(tmp_path / "in", out, dtype, quantize)
    assert files(out) == MODEL_FILES | {"prediction_head.onnx", "prediction_head.onnx.data"}
    assert any("speculative decoding" in note for note in report.notes)
    assert_drafts_follow_the_formula(out, weights, device, 0.15)


@pytest.mark.slow
def test_a_head_replaces_only_an_earlier_one_and_a_damaged_one_is_left_out(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    tiny_heads.save("qwen3_5", source)
    out.mkdir()
    (out / "prediction_head.onnx").write_text("the user's own")
    with pytest.raises(ExportError, match=r"prediction_head\.onnx is in the way"):
        export_checkpoint(source, out)
    (out / "prediction_head.onnx").unlink()
    export_checkpoint(source, out)

    file = source / "model.safetensors"
    save_file(load_file(file) | {"mtp.fc.weight": torch.full((32, 64), torch.nan)}, file)
    report = export_checkpoint(source, out)
    assert files(out) == MODEL_FILES
    assert any("head is left out" in note and "fc.weight" in note for note in report.notes)
