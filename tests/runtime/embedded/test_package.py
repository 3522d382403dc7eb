"""The CMake package and the C++ header: from the wheel, and from `cmake --install`."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ssmrt.runtime import Generator, Sampling, cmake_prefix_path
from tests.runtime.embedded.programs import HERE, ROOT, onnxruntime_library
from tests.runtime.test_stream import SIGNAL, STORED, window_sums
from tests.runtime.variants import save_graph

pytestmark = pytest.mark.slow

BUILD = ROOT / "build" / "native"
MODEL = HERE.parent / "stored" / "0.1" / "fp32"
RUNNING_SUM = """
sum (float[batch, time, 4] x, float[batch, 1, 4] "past.0.sum")
    => (float[batch, 1, 4] "present.0.sum", float[batch, time, 4] y) {
  axis = Constant<value_int = 1>()
  axes = Constant<value_ints = [1]>()
  within = CumSum(x, axis)
  y = Add(within, "past.0.sum")
  total = ReduceSum(x, axes)
  "present.0.sum" = Add(total, "past.0.sum")
}"""


def cmake(*arguments):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["cmake", *map(str, arguments)], check=True, env=os.environ | {"PATH": path})


def build_project(source, folder, prefixes, *options):
    cmake(f"-S{source}", f"-B{folder}", "-GNinja", f"-DCMAKE_PREFIX_PATH={prefixes}", *options)
    cmake("--build", folder)
    return folder


def numbers_from(*command, **options):
    lines = subprocess.check_output(command, text=True, **options).splitlines()
    return [np.array(line.split(), np.float32) for line in lines]


@pytest.mark.parametrize(("language", "name"), [("c", "complete"), ("cpp", "generate")])
def test_the_examples_build_against_the_wheel_alone(language, name, exported, checkpoint, tmp_path):
    program = build_project(ROOT / "examples" / language, tmp_path, cmake_prefix_path()) / name
    expected = np.load(checkpoint("mamba2") / "expected.npz")
    prompt, reply = (bytes(expected[k][0].tolist()) for k in ("prompt_ids", "greedy_ids"))
    assert subprocess.check_output([program, exported("mamba2"), prompt, "48"]) == reply + b"\n"


def test_the_objects_fork_save_stream_and_throw(tmp_path):
    program = build_project(HERE, tmp_path, cmake_prefix_path(), "-DPROGRAM=objects") / "program"
    found = numbers_from(program, MODEL, STORED / "stream.onnx", tmp_path / "saved.state")
    with Generator(MODEL, "portable", 1) as generator:
        logits = generator.logits([1, 2, 3])[-1]
        greedy = Sampling(temperature=0, max_tokens=6, ignore_end_tokens=True)
        reply = generator.generate([1, 2, 3], greedy).token_ids
    np.testing.assert_allclose(found[0], logits, atol=1e-3)
    sums = window_sums(SIGNAL[:1]).ravel().tolist()
    assert [line.tolist() for line in found[1:]] == [reply, [1, 2, 3, *reply[:4]], sums, sums]


@pytest.fixture(scope="module")
def on_session(tmp_path_factory):
    """Runs a program that has its own onnxruntime, built against an installed prefix."""
    if not (BUILD / "cmake_install.cmake").exists():
        pytest.skip("installs the library that `make setup` builds")
    work = tmp_path_factory.mktemp("embedded")
    cmake("--install", BUILD, "--prefix", work / "staged")
    (work / "staged").rename(work / "installed")
    for file in (work / "installed").rglob("*.cmake"):
        assert str(ROOT) not in file.read_text(), f"{file.name} points into the checkout"
    (work / "ort" / "lib").mkdir(parents=True)
    for name in ("libonnxruntime.so", "libonnxruntime.so.1"):
        (work / "ort" / "lib" / name).symlink_to(onnxruntime_library())
    prefixes = f"{work / 'installed'};{work / 'ort'};{BUILD / 'headers'}"
    program = build_project(HERE, work / "app", prefixes, "-DPROGRAM=on_session") / "program"
    return lambda *arguments, numbers: numbers_from(
        program, *arguments, input=" ".join(map(str, numbers))
    )


@pytest.mark.parametrize("ops", ["kernels", "portable"])
def test_a_sequence_on_a_session_grows_its_pages_and_is_copied_and_reset(on_session, ops):
    tokens = np.random.default_rng(0).integers(64, size=150).tolist()
    with Generator(MODEL, "cpu", 1) as generator:
        expected = generator.logits(tokens)[-1]
    found = on_session("tokens", MODEL / "model.onnx", ops, numbers=tokens)
    np.testing.assert_allclose(found, [expected] * 3, atol=1e-3)


def test_a_stream_on_a_session_carries_its_state_and_is_copied_and_reset(on_session, tmp_path):
    model = save_graph(tmp_path / "sum.onnx", RUNNING_SUM)
    whole = np.arange(24).reshape(6, 4).cumsum(0).ravel()
    found = on_session("frames", model, "kernels", numbers=range(24))
    assert [line.tolist() for line in found] == [whole[12:].tolist()] * 2 + [whole.tolist()]
