import gc
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

ROOT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("SSMRT_TEST_DATA", ROOT.parent / "shared"))

# Tests neither read nor add to the user's tuning cache.
os.environ["SSMRT_TUNING"] = "off"
# Device "ssmrt:mock" takes the GPU's paths on the CPU.
os.environ["SSMRT_MOCK_GPU"] = "1"
# onnxruntime reports usage over the network unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Tracing makes so many objects that the default threshold spends a tenth of the time collecting.
gc.set_threshold(50_000)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile(
    "long", settings.get_profile("seeded"), derandomize=False, max_examples=3000, print_blob=True
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        from ssmrt.runtime.native.library import describe_library

        if not describe_library().gpu_count:
            pytest.skip("needs an NVIDIA GPU and a build with the CUDA kernels")


@pytest.fixture(scope="session", autouse=True)
def no_tiktoken_downloads():
    with mock.patch("tiktoken.load.read_file", side_effect=OSError("tests download no vocabulary")):
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of data that is not part of the repository."""
    if not SHARED.is_dir():
        pytest.skip("needs outside data; see SSMRT_TEST_DATA in docs/testing.md")
    return SHARED


@pytest.fixture(scope="session")
def checkpoint():
    """The folder of a small trained checkpoint, with upstream's results in expected.npz."""

    def find(name):
        if name == "mamba2":
            return ROOT / "tests" / "checkpoints" / name
        if not (SHARED / "checkpoints" / name).is_dir():
            pytest.skip(f"needs checkpoints/{name}; see SSMRT_TEST_DATA in docs/testing.md")
        return SHARED / "checkpoints" / name

    return find


@pytest.fixture(scope="session")
def export_root(tmp_path_factory):
    """The folder of the exports that all workers share. Tests must not change them.

    SSMRT_TEST_EXPORTS names a folder that keeps the exports between runs.
    """
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    root = Path(os.environ.get("SSMRT_TEST_EXPORTS", base / "exports"))
    root.mkdir(parents=True, exist_ok=True)
    return root


@pytest.fixture(scope="session")
def genai_export(checkpoint, export_root, tmp_path_factory):
    """A folder for onnxruntime-genai, by the kind of state that its model has, or SmolLM2's."""

    def source(kind):
        from tests.export.genai.tiny import save_chat_model

        if kind == "hybrid":
            options = {"eos_token_id": [1, 300], "top_k": 40}
            return save_chat_model(tmp_path_factory.mktemp(kind), "bamba", **options)
        if kind == "attention":
            return save_chat_model(tmp_path_factory.mktemp(kind), "llama")
        return "HuggingFaceTB/SmolLM2-135M-Instruct" if kind == "SmolLM2" else checkpoint("mamba2")

    def export(kind):
        folder = export_root / "genai" / kind
        with FileLock(export_root / f"{kind}-genai.lock"):
            if not (folder / "model.onnx").exists():
                from ssmrt.export import export_checkpoint

                export_checkpoint(source(kind), folder, format="genai")
        return folder

    return export


@pytest.fixture(scope="session")
def exported(checkpoint, export_root):
    """The export of a `checkpoint`, made once."""

    def export(name, dtype="fp32"):
        source, folder = checkpoint(name), export_root / dtype / name
        with FileLock(export_root / f"{name}-{dtype}.lock"):
            if not (folder / "model.onnx").exists():
                from ssmrt.export import export_checkpoint

                export_checkpoint(source, folder, dtype)
        return folder

    return export


@pytest.fixture
def ssmrt(monkeypatch, capfd):
    """Runs the command; returns its status, stdout and stderr."""
    from ssmrt.cli.main import main

    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["ssmrt", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return (ended.value.code, *capfd.readouterr())

    return run
