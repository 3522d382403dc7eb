"""The Windows wheel and its DLL, under Wine. `make test-windows` runs these."""

import json
import re
import runpy
import shutil
import stat
import subprocess
import sys

import numpy as np
import pytest

from ssmrt.runtime import Generator, Sampling, State
from tests.conftest import ROOT
from tests.install.emulated import Wine
from tests.runtime.embedded.programs import HERE, STRICT
from tests.runtime.embedded.test_package import build_project
from tests.runtime.test_stored import STORED

pytestmark = pytest.mark.slow

NOT_ANSI = "modèle 模型"
EXAMPLES = ROOT / "examples" / "c"
PACKAGE = Wine.packages / "ssmrt"
LIBRARY = PACKAGE / "lib" / "ssmrt.dll"
ONNXRUNTIME = Wine.packages / "onnxruntime" / "capi" / "onnxruntime.dll"

SUITES = (
    "runtime/embedded/test_opening.py",
    "runtime/embedded/test_sequences.py",
    "runtime/engine/test_schemas.py",
    "runtime/remote",
    "runtime/test_denormals.py",
    "runtime/test_generator.py",
    "runtime/test_session.py",
    "runtime/test_stored.py",
    "runtime/test_stream.py",
    "server/test_generation.py",
    "server/test_openai.py",
    "server/test_states.py",
)
LEFT_OUT = (
    # Wine 8.0 does not report another process's CPU time.
    "is_refused_before_it_is_queued and 4",
    "while_a_mask_is_slow",
    # Wine ends only the thread whose stack overflows, and not its process.
    "overflows_llguidances_stack",
    # Wine 8.0 makes no symbolic links.
    "links_are_followed",
    "must_lie_in_the_models_folder",
    "permissions_and_its_link",
    # onnxruntime complains on standard error that Wine has no display.
    "exits_cleanly_in_mid_reply",
    # These look for Linux's forked matchers and for its file modes.
    "check_of_a_schema_holds_up_nobody",
    "states_follow_their_key",
)


@pytest.fixture
def wine(tmp_path):
    return Wine(tmp_path)


@pytest.fixture
def shipped(wine):
    """Compiles a C program into a folder with the DLLs, as an application would ship it."""
    for library in (LIBRARY, ONNXRUNTIME, *Wine.home.glob("*140*.dll")):
        shutil.copy(library, wine.folder)

    def build(source):
        program = wine.folder / f"{source.stem}.exe"
        flags = [*STRICT, "-static", f"-I{PACKAGE / 'include'}", "-o", program]
        subprocess.run(["x86_64-w64-mingw32-gcc", source, LIBRARY, ONNXRUNTIME, *flags], check=True)
        return program

    return build


@pytest.fixture
def example(wine):
    """Runs one of examples/c, built on the wheel's CMake package. It finds onnxruntime's wheel."""
    built, toolchain = wine.folder / "examples", ROOT / "cmake" / "windows.cmake"
    build_project(EXAMPLES, built, PACKAGE, "--toolchain", toolchain)
    path = f"Z:{LIBRARY.parent};Z:{Wine.home}"
    return lambda name, *words: wine.run("wine", built / f"{name}.exe", *words, WINEPATH=path)


def test_the_dll_needs_only_the_systems_own_and_exports_only_its_entry_points(wine):
    headers = subprocess.check_output(["x86_64-w64-mingw32-objdump", "-p", LIBRARY], text=True)
    assert set(re.findall(r"DLL Name: (\S+)", headers)) == {
        "ADVAPI32.dll",
        "KERNEL32.dll",
        "msvcrt.dll",
    }
    exported = set(re.findall(r"^\t\[ *\d+\] (\w+)$", headers, re.MULTILINE))
    others = {name for name in exported if not name.startswith("ssmrt_")}
    assert others == {"RegisterCustomOps", "CreateEpFactories", "ReleaseEpFactory"}


def test_the_example_gives_upstreams_text_over_two_runs(example, exported, upstream, tmp_path):
    prompt, reply = (bytes(tokens).decode() for tokens in upstream)
    first = example("complete", exported("mamba2"), prompt, 20, "cpu", "saved.state")
    second = example("complete", exported("mamba2"), "", 28, "cpu", "saved.state")
    assert first[:-1] + second[:-1] == reply
    assert bytes(State.load(tmp_path / "saved.state").token_ids).decode() == prompt + reply


def test_a_private_state_stays_private_when_c_or_python_replaces_it(wine, example, exported):
    """Wine turns a mode into an access list and back. The group gets the owner's bits."""
    path, model = wine.folder / "saved.state", exported("mamba2")
    example("complete", model, "a", 1, "cpu", path.name)
    assert path.stat().st_mode & stat.S_IROTH
    path.chmod(0o600)
    example("complete", model, "b", 1, "cpu", path.name)
    assert len(State.load(path).token_ids) == 4 and not path.stat().st_mode & stat.S_IRWXO
    before = path.stat().st_ino
    again = "from ssmrt.runtime import State; State.load('saved.state').save('saved.state')"
    wine.run("python", "-c", again)
    assert path.stat().st_ino != before and not path.stat().st_mode & stat.S_IRWXO


def test_the_audio_example_equals_pytorch_on_the_whole_signal(example, tmp_path, monkeypatch):
    import torch

    monkeypatch.setattr(sys, "argv", ["filter.py", str(tmp_path / "filter.onnx")])
    low_pass = runpy.run_path(str(EXAMPLES / "filter.py"), run_name="__main__")["build"]()
    signal = torch.randn(1, 1, 1234, generator=torch.Generator().manual_seed(0))
    signal.numpy().tofile(tmp_path / "in.f32")
    example("filter_audio", "filter.onnx", "in.f32", "out.f32")
    found = np.fromfile(tmp_path / "out.f32", np.float32)
    np.testing.assert_allclose(found, low_pass(signal).detach().ravel(), atol=1e-6)


def test_c_gives_the_tokens_of_python_on_linux_and_survives_misuse(wine, shipped):
    model = shutil.copytree(STORED / "0.1" / "fp32", wine.folder / "model") / "model.onnx"
    greedy = Sampling(temperature=0, max_tokens=20, ignore_end_tokens=True)
    with Generator(model, "portable", 1) as generator:
        expected = generator.generate([i * 7 % 64 for i in range(70)], greedy).token_ids
    wine.run("wine", shipped(HERE / "misuse.c"), model, "cpu", STORED / "0.2" / "stream.onnx")
    printed = wine.run("wine", shipped(HERE / "batches.c"), model, "cpu", f"{model}.data")
    assert list(map(int, printed.splitlines()[-2].split())) == expected


def test_the_main_job(wine, main_job):
    main_job(wine)


def test_a_checkpoint_is_exported_tuned_and_profiled_in_folders_with_any_name(
    wine, checkpoint, upstream
):
    shutil.copytree(checkpoint("mamba2"), wine.folder / NOT_ANSI)
    cache, (prompt, reply) = wine.folder / f"cache {NOT_ANSI}", upstream
    greedy = ("--temperature", 0, "--max-tokens", len(reply))
    printed = wine.run(
        "ssmrt", "generate", NOT_ANSI, bytes(prompt).decode(), *greedy, SSMRT_CACHE=cache
    )
    assert printed.endswith(f"{bytes(reply).decode()}\n") and f"cache {NOT_ANSI}" in printed

    [model] = cache.glob("exports/*/*/model.onnx")
    small = ("--threads", 2, "--batch", 1)
    wine.run("ssmrt", "tune", model, *small, SSMRT_CACHE=cache, SSMRT_TUNING="on")
    [timings] = cache.glob("tuning-*.tsv")
    assert "SSDScan" in timings.read_text()

    trace = wine.folder / f"{NOT_ANSI}.json"
    wine.run("ssmrt", "bench", model, *small, "--prompt", 8, "--trace", trace)
    assert json.loads(trace.read_bytes())["traceEvents"]


def test_the_tests_of_the_runtime_and_the_server(wine, exported):
    selection = " and ".join(f"not ({name})" for name in LEFT_OUT)
    command = ["python", "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", selection]
    command += ["--basetemp", NOT_ANSI]
    command += [ROOT / "tests" / suite for suite in SUITES]
    print(wine.run(*command, SSMRT_TEST_EXPORTS=exported("mamba2").parents[1], PYTHONUTF8=1))
