"""C programs on the C API: the examples, and misuse, which also runs under the sanitizers."""

import ctypes
import functools
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from ssmrt.runtime import Generator, Sampling, State
from ssmrt.runtime.native import binding
from tests.runtime.embedded.programs import HERE, ROOT, build
from tests.runtime.test_stored import STORED

MODEL = STORED / "0.1" / "fp32"
EXAMPLES = ROOT / "examples" / "c"
SANITIZERS = {"sanitize": "address,undefined", "sanitize-threads": "thread"}
DEVICES = ["cpu", "mock", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(
    scope="module", params=["plain", *(pytest.param(s, marks=pytest.mark.slow) for s in SANITIZERS)]
)
def program(request, tmp_path_factory):
    options = {}
    if sanitizers := SANITIZERS.get(request.param):
        if not (library := ROOT / "build" / request.param / "libssmrt.so").exists():
            pytest.skip(f"needs the library that `make {request.param}` builds")
        options = {"library": library, "flags": ["-g", f"-fsanitize={sanitizers}"]}
    folder = tmp_path_factory.mktemp("programs")
    return functools.cache(lambda source: build(source, folder, **options))


def output_of(*command):
    return subprocess.check_output(command)


@pytest.mark.parametrize("device", DEVICES)
def test_batches_give_pythons_tokens_and_survive_misuse(program, device, tmp_path):
    path = shutil.copytree(MODEL, tmp_path / "model") / "model.onnx"
    printed = output_of(program(HERE / "batches.c"), path, device, f"{path}.data")
    sizes, *replies = ([int(word) for word in line.split()] for line in printed.splitlines())

    names = ("TensorInfo", "ModelInfo", "ContextOptions", "Sampling", "Chunk")
    structs = [ctypes.sizeof(getattr(binding, f"Ssmrt{name}")) for name in names]
    assert sizes == [*structs, binding.SAMPLE.itemsize]
    prompt, common = [i * 7 % 64 for i in range(70)], {"max_tokens": 20, "ignore_end_tokens": True}
    samplings = [
        Sampling(temperature=0, **common),
        Sampling(temperature=1.5, top_k=20, seed=7, **common),
    ]
    with Generator(MODEL, "portable", 1) as generator:
        assert replies == [generator.generate(prompt, each).token_ids for each in samplings]


@pytest.mark.parametrize("device", DEVICES)
def test_sequences_and_streams_survive_misuse_and_threads(program, device):
    stream = STORED / "0.2" / "stream.onnx"
    assert output_of(program(HERE / "misuse.c"), MODEL, device, stream) == b""


@pytest.mark.parametrize("device", DEVICES)
def test_the_example_gives_upstreams_text_over_two_runs(
    program, device, exported, checkpoint, tmp_path
):
    expected = np.load(checkpoint("mamba2") / "expected.npz")
    prompt, reply = (bytes(expected[k][0].tolist()) for k in ("prompt_ids", "greedy_ids"))
    complete, state = program(EXAMPLES / "complete.c"), tmp_path / "état.state"
    first = output_of(complete, exported("mamba2"), prompt, "20", device, state)
    second = output_of(complete, exported("mamba2"), "", "28", device, state)
    assert first[:-1] + second[:-1] == reply
    assert bytes(State.load(state).token_ids) == prompt + reply


def test_the_audio_example_equals_pytorch_on_the_whole_signal(program, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["filter.py", str(tmp_path / "filter.onnx")])
    low_pass = runpy.run_path(str(EXAMPLES / "filter.py"), run_name="__main__")["build"]()
    signal = torch.randn(1, 1, 1234, generator=torch.Generator().manual_seed(0))
    signal.numpy().tofile(tmp_path / "in.f32")
    files = (tmp_path / name for name in ("filter.onnx", "in.f32", "out.f32"))
    output_of(program(EXAMPLES / "filter_audio.c"), *files)
    found = np.fromfile(tmp_path / "out.f32", np.float32)
    np.testing.assert_allclose(found, low_pass(signal).detach().ravel(), atol=1e-6)
