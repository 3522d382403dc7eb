"""The C++ header, built against the installed package and the wheel's onnxruntime."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from ssmrt.runtime import Generator
from tests.runtime.test_stream import SIGNAL, STORED, window_sums
from tests.runtime.variants import save_graph

pytestmark = pytest.mark.slow

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
BUILD = ROOT / "build" / "native"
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


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    if not (BUILD / "cmake_install.cmake").exists():
        pytest.skip("installs the library that `make setup` builds")
    work = tmp_path_factory.mktemp("embedded")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path}

    def cmake(*arguments):
        subprocess.run(["cmake", *map(str, arguments)], check=True, cwd=work, env=environment)

    cmake("--install", BUILD, "--prefix", work / "staged")
    (work / "staged").rename(work / "installed")
    for file in (work / "installed").rglob("*.cmake"):
        assert str(ROOT) not in file.read_text(), f"{file.name} points into the checkout"

    [library] = (Path(onnxruntime.__file__).parent / "capi").glob("libonnxruntime.so.*")
    (work / "ort" / "lib").mkdir(parents=True)
    for name in ("libonnxruntime.so", "libonnxruntime.so.1"):
        (work / "ort" / "lib" / name).symlink_to(library)
    prefixes = f"{work / 'installed'};{work / 'ort'};{BUILD / 'headers'}"
    cmake(f"-S{HERE}", "-Bapp", "-GNinja", f"-DCMAKE_PREFIX_PATH={prefixes}")
    cmake("--build", "app")
    return work / "app"


def pieces(programs, kind, model, ops, numbers):
    text = " ".join(map(str, numbers))
    command = [programs / "pieces", kind, model, ops]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=True)
    assert "refused" in done.stderr
    return [np.array(line.split(), np.float32) for line in done.stdout.splitlines()]


def test_the_example_generates_upstreams_greedy_text(programs, exported, checkpoint):
    expected = np.load(checkpoint("mamba2") / "expected.npz")
    prompt, reply = (bytes(expected[k][0].tolist()) for k in ("prompt_ids", "greedy_ids"))
    command = [programs / "example" / "generate", exported("mamba2") / "model.onnx", prompt, "48"]
    assert subprocess.check_output(command) == reply + b"\n"


@pytest.mark.parametrize("ops", ["kernels", "portable"])
def test_a_sequence_grows_its_pages_and_is_copied_and_reset(programs, ops):
    folder = HERE.parent / "stored" / "0.1" / "fp32"
    tokens = np.random.default_rng(0).integers(64, size=150).tolist()
    with Generator(folder, "cpu", 1) as generator:
        expected = generator.logits(tokens)[-1]
    found = pieces(programs, "tokens", folder / "model.onnx", ops, tokens)
    np.testing.assert_allclose(found, [expected] * 3, atol=1e-3)


def test_a_stream_carries_its_state_and_is_copied_and_reset(programs, tmp_path):
    model = save_graph(tmp_path / "sum.onnx", RUNNING_SUM)
    whole = np.arange(24).reshape(6, 4).cumsum(0).ravel()
    found = pieces(programs, "frames", model, "kernels", range(24))
    assert [line.tolist() for line in found] == [whole[12:].tolist()] * 2 + [whole.tolist()]


def test_a_stream_that_holds_steps_back_is_flushed(programs):
    command = [programs / "pieces", "flushed", STORED / "stream.onnx", "kernels"]
    lines = subprocess.check_output(command, input=" ".join(map(str, range(44))), text=True)
    found = [list(map(float, line.split())) for line in lines.splitlines()]
    assert found == [window_sums(SIGNAL[:1]).ravel().tolist()] * 2


def test_a_size_that_breaks_a_condition_is_refused_by_name(programs):
    command = [programs / "pieces", "whole", HERE.parent / "stored/0.2/conditions.onnx", "kernels"]
    inside, outside = (
        subprocess.check_output(command, input="1 " * 4 * length, text=True) for length in (8, 9)
    )
    assert list(map(float, inside.split())) == list(range(1, 33))
    assert outside.startswith("The model needs length <= 8") and "axis 1 of 'x'" in outside
