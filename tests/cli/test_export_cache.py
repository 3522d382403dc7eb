"""Running a checkpoint or a hub id directly."""

import io
import json
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from ssmrt.cli import export_cache, export_process
from ssmrt.cli.export_cache import ExportCache
from ssmrt.cli.progress import progress_bar
from ssmrt.runtime import DeviceError, ModelError
from tests.server.harness import launched, serve_command


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SSMRT_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache" / "exports"


@pytest.fixture
def exports(monkeypatch):
    """The type of each export that is asked for. None is really made."""
    made = []

    def export(source, folder, dtype, quantize, say):
        folder.mkdir(parents=True)
        time.sleep(0.01)  # lets another thread try its luck
        if Path(source, "broken").exists():
            raise ModelError("it is broken")
        made.append(dtype)
        return f"{folder}: done"

    monkeypatch.setattr(export_cache, "_export", export)
    return made


def locate(source, device="cpu", dtype=None, quantize=None):
    return ExportCache(device, dtype, quantize, say=lambda _: None).locate(str(source))


def folder_with(path, *names):
    path.mkdir()
    for name in names:
        (path / name).write_text("{}")
    return path


def test_generate_exports_a_checkpoint_once_and_runs_none_of_its_code(
    ssmrt, checkpoint, tmp_path, monkeypatch
):
    expected = np.load(checkpoint("mamba2") / "expected.npz")
    prompt, reply = (bytes(expected[k][0].tolist()).decode() for k in ("prompt_ids", "greedy_ids"))
    source = shutil.copytree(checkpoint("mamba2"), tmp_path / "my módel")
    (source / "typer.py").write_text("raise SystemExit(7)")
    monkeypatch.chdir(source)
    command = ("generate", ".", prompt, "--max-tokens", 48, "--temperature", 0, "--device", "cpu")
    status, out, err = ssmrt(*command)
    assert (status, out) == (0, reply + "\n")
    assert Path(re.search("Exported to (.*?): ", err)[1], "model.onnx").is_file()
    assert ssmrt(*command) == (0, reply + "\n", "")


def test_a_change_to_the_checkpoint_or_to_an_adapters_base_replaces_the_export(exports, tmp_path):
    base = folder_with(tmp_path / "base", "config.json", "model.safetensors")
    adapter = folder_with(tmp_path / "lora", "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "base"}))
    sources = (base, base / "model.safetensors", adapter)
    before = list(map(locate, sources))
    (base / "serve.log").write_text("not a part of the model")
    assert list(map(locate, sources)) == before and locate("./base") == before[0]
    assert len(exports) == 3

    (base / "config.json").write_text("[]")
    assert set(map(locate, sources)).isdisjoint(before)
    assert not any(Path(folder).exists() for folder in before)


def test_a_failed_export_keeps_the_earlier_one_and_is_tried_again(exports, tmp_path):
    source = folder_with(tmp_path / "m", "config.json")
    earlier = Path(locate(source))
    (source / "broken").touch()
    for _ in range(2):
        with pytest.raises(ModelError, match="broken"):
            locate(source)
    assert earlier.is_dir()


def test_two_commands_at_once_make_one_export(exports, tmp_path):
    source = folder_with(tmp_path / "m", "config.json")
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(locate, [source] * 3))) == len(exports) == 1


def test_a_hub_id_follows_its_commit_and_works_offline(exports, monkeypatch):
    found = []
    for commit in ("one", "one", "two", None):
        monkeypatch.setattr(export_cache, "_hub_commit", lambda _, commit=commit: commit)
        found.append(locate("owner/name"))
    assert found[0] == found[1] != found[2] == found[3] == locate("hf://owner/name")
    assert len(exports) == 2


def test_with_no_export_extra_a_missing_path_is_named_as_such(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ModelError, match=r"out/demo does not exist; .*\[export\] extra"):
        locate("out/demo")


def test_what_is_no_checkpoint_is_left_to_the_runtime(exports, tmp_path):
    folder_with(tmp_path / "out", "model.onnx", "config.json")
    for source in ("out", "out/mistyped", "absent/net.onnx", "absent", "http://host:1/m", "."):
        assert locate(source) == source
    assert not exports


def test_the_type_suits_the_device(exports, checkpoint, tmp_path, monkeypatch):
    source = folder_with(tmp_path / "m", "config.json")
    with pytest.raises(DeviceError, match="cuda:99"):
        locate(source, "cuda:99")
    monkeypatch.setattr(export_cache.gpu_checks, "require_gpu", lambda *_, **__: None)
    monkeypatch.setattr(export_cache.gpu_checks, "load_cublaslt", lambda: 13)
    found = [locate(source, device) for device in ("cpu", "portable", "auto", "cuda")]
    found += [locate(source, "cuda", "fp16"), locate(source, quantize="int8")]
    assert exports == [None, export_cache.FOR_A_GPU, "fp16", None] and len(set(found)) == 4
    assert export_process.gpu_dtype(str(checkpoint("mamba2"))) == "bf16"
    assert export_process.gpu_dtype("timm:resnet18") == "fp32"


def test_the_progress_bar_never_moves_back(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    with progress_bar() as progress:
        progress("Checking", 0.75)
        progress("Quantising", 0.25)
    assert re.findall(r"Quantising.*?(\d+)%", screen.getvalue())[-1] == "75"


@pytest.mark.slow
def test_a_damaged_checkpoint_gives_one_error_and_leaves_no_export(ssmrt, checkpoint, cache):
    source = shutil.copytree(checkpoint("mamba2"), Path("in"))
    (source / "pytorch_model.bin").write_bytes(b"damaged")
    status, out, err = ssmrt("generate", source, "x")
    [error] = err.splitlines()
    assert (status, out, list(cache.glob("[!.]*"))) == (2, "", [])
    assert error.startswith("error: ") and "pytorch_model.bin" in error


@pytest.mark.slow
def test_sigterm_during_an_export_ends_it_and_leaves_nothing(checkpoint, cache):
    command = serve_command(checkpoint("mamba2"), "--port", 0)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert "Exporting" in server.stderr.readline()
        [child] = psutil.Process(server.pid).children()
        server.terminate()
        assert (server.stderr.read(), server.wait()) == ("error: interrupted\n", 143)
    assert not child.is_running() and not list(cache.glob("[!.]*"))


@pytest.mark.slow
def test_a_hub_id_is_served_under_its_last_part_and_as_itself():
    with launched("HuggingFaceTB/SmolLM2-135M-Instruct") as served:
        for name in ("SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"):
            message = {"role": "user", "content": "What is the capital of France?"}
            body = {"model": name, "messages": [message], "temperature": 0, "max_tokens": 16}
            reply = served.client.post("/v1/chat/completions", json=body).json()
            assert "Paris" in reply["choices"][0]["message"]["content"]
        assert "is unchanged" in served.reload("SmolLM2-135M-Instruct")
