"""What `--format genai` writes, replaces and refuses."""

import importlib.util
import json
import shutil

import pytest
from tokenizers import normalizers

from ssmrt.export import ExportError, export_checkpoint
from ssmrt.export.genai import folder as genai_folder
from ssmrt.export.io.staging import staged_folder
from ssmrt.models import CheckpointError
from tests.export.genai.tiny import CONTEXT, save_chat_model, train

ADDED = {"genai.onnx", "genai_config.json", "genai_tokenizer", "libssmrt.so"}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def earlier(genai_export, tmp_path):
    return shutil.copytree(genai_export("hybrid"), tmp_path / "out")


def test_the_config_has_the_checkpoints_settings(genai_export):
    config = json.loads((genai_export("hybrid") / "genai_config.json").read_text())
    assert config["model"]["eos_token_id"] == [1, 300]
    assert config["model"]["context_length"] == config["search"]["max_length"] == CONTEXT
    wanted = {"do_sample": False, "top_k": 40, "repetition_penalty": 1.0}
    assert wanted.items() <= config["search"].items()


def test_a_tokenizer_that_differs_is_refused_with_the_string(ssmrt, earlier, tmp_path):
    tokenizer, before = train(), contents(earlier)
    tokenizer.normalizer = normalizers.NFC()
    source = save_chat_model(tmp_path / "in", "mamba", tokenizer)
    status, _, error = ssmrt("export", source, "-o", earlier, "--format", "genai")
    assert status == 2 and error.count("\n") == 1 and contents(earlier) == before
    assert r"'cafe\u0301" in error and "--allow-text-differences" in error

    status, report, _ = ssmrt(
        "export", source, "-o", earlier, "--format", "genai", "--allow-text-differences"
    )
    assert status == 0 and r"note: for 'cafe\u0301" in report
    assert {path.name for path in earlier.iterdir()} >= ADDED and contents(earlier) != before


@pytest.mark.parametrize(
    "settings",
    [
        {"min_p": 0.1, "do_sample": True},
        {"bad_words_ids": [[5, 6]]},
        {"sequence_bias": [[[5], 1.5]]},
        {"stop_strings": ["."]},
        {"max_new_tokens": 9},
    ],
)
def test_a_setting_that_genai_lacks_is_refused_by_name(settings, tmp_path):
    source = save_chat_model(tmp_path / "in", "mamba", **settings)
    with pytest.raises(CheckpointError, match=f"^{next(iter(settings))} is .* no such setting"):
        export_checkpoint(source, tmp_path / "out", format="genai")


@pytest.mark.slow
def test_a_failed_check_leaves_the_earlier_output(earlier, tmp_path, monkeypatch):
    def without_the_bans(path, specs, vocabulary):
        return genai_graph(path, specs, type(vocabulary)(400, vocabulary.width, ()))

    genai_graph, before = genai_folder.genai_graph, contents(earlier)
    monkeypatch.setattr(genai_folder, "genai_graph", without_the_bans)
    with pytest.raises(ExportError, match="in onnxruntime-genai, the model's logits differ"):
        export_checkpoint(save_chat_model(tmp_path / "in", "mamba"), earlier, format="genai")
    assert contents(earlier) == before


def test_a_plain_export_removes_the_files_for_genai_but_not_the_users(earlier):
    (earlier / "notes.txt").write_text("mine")
    with staged_folder(earlier) as folder:
        (folder / "model.onnx").write_text("new")
    assert {path.name for path in earlier.iterdir()} == {"model.onnx", "notes.txt"}


@pytest.mark.parametrize("path", ["genai_config.json", "genai_tokenizer/notes.txt"])
def test_a_file_that_the_user_changed_is_never_replaced(earlier, path):
    (earlier / path).write_text("mine")
    with pytest.raises(ExportError, match="in the way"), staged_folder(earlier, None, ADDED):
        pass
    assert (earlier / path).read_text() == "mine"


def test_the_format_needs_genai_and_a_language_model(ssmrt, tmp_path, monkeypatch):
    source, options = save_chat_model(tmp_path / "in", "llama"), ("-o", tmp_path / "out")
    for arguments, cause in [
        ((source, "--format", "genai", "--pooling", "mean"), "is for models that generate"),
        (("model.py:build", "--format", "genai"), "--format genai is for checkpoints"),
        ((source, "--allow-text-differences"), "is for --format genai"),
    ]:
        status, _, error = ssmrt("export", *arguments, *options)
        assert status == 2 and cause in error
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(ExportError, match=r"install ssmrt's \[genai\] extra"):
        export_checkpoint(source, tmp_path / "out", format="genai")
