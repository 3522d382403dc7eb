"""The Windows wheel and its DLL, under Wine. `make test-windows` runs these."""

import json
import re
import shutil
import subprocess

import pytest

from ssmrt.runtime import Generator, Sampling
from tests.conftest import ROOT
from tests.install.emulated import Wine
from tests.runtime.test_stored import STORED

pytestmark = pytest.mark.slow

NOT_ANSI = "modèle 模型"
LIBRARY = Wine.packages / "ssmrt" / "lib" / "ssmrt.dll"
ONNXRUNTIME = Wine.packages / "onnxruntime" / "capi" / "onnxruntime.dll"

SUITES = (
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
    # onnxruntime complains on standard error that Wine has no display.
    "exits_cleanly_in_mid_reply",
    # These look for Linux's forked matchers and for its file modes.
    "check_of_a_schema_holds_up_nobody",
    "states_follow_their_key",
)


@pytest.fixture
def wine(tmp_path):
    return Wine(tmp_path)


def build(wine, source):
    """Compiles a C program into a folder with the DLLs, as an application would ship it."""
    for library in (LIBRARY, ONNXRUNTIME, *Wine.home.glob("*140*.dll")):
        shutil.copy(library, wine.folder)
    program = wine.folder / f"{source.stem}.exe"
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pthread", "-static"]
    flags.append(f"-I{ROOT / 'custom_ops' / 'csrc' / 'include'}")
    command = ["x86_64-w64-mingw32-gcc", *flags, source, LIBRARY, ONNXRUNTIME, "-o", program]
    subprocess.run(command, check=True)
    return program


def test_the_dll_needs_only_the_systems_own_and_exports_only_its_entry_points(wine):
    headers = subprocess.check_output(["x86_64-w64-mingw32-objdump", "-p", LIBRARY], text=True)
    assert set(re.findall(r"DLL Name: (\S+)", headers)) == {"KERNEL32.dll", "msvcrt.dll"}
    exported = set(re.findall(r"^\t\[ *\d+\] (\w+)$", headers, re.MULTILINE))
    others = {name for name in exported if not name.startswith("ssmrt_")}
    assert others == {"RegisterCustomOps", "CreateEpFactories", "ReleaseEpFactory"}


def test_c_gives_the_tokens_of_python_on_linux(wine):
    model = shutil.copytree(STORED / "0.1" / "fp32", wine.folder / "model") / "model.onnx"
    prompt, sampling = (
        [i * 7 % 64 for i in range(70)],
        {"max_tokens": 20, "ignore_end_tokens": True},
    )
    with Generator(model, "portable", 1) as generator:
        expected = generator.generate(prompt, Sampling(temperature=0, **sampling)).token_ids
    program = build(wine, ROOT / "tests" / "runtime" / "embedded" / "c_api.c")
    printed = wine.run("wine", program, model, "cpu", f"{model}.data")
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
    command += [ROOT / "tests" / suite for suite in SUITES]
    print(wine.run(*command, SSMRT_TEST_EXPORTS=exported("mamba2").parents[1], PYTHONUTF8=1))
