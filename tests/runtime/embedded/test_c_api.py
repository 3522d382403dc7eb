"""A C program on the C API, against Python's `Generator`."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import onnxruntime
import pytest

from ssmrt.runtime import Generator, Sampling, library_path
from ssmrt.runtime.native import binding
from tests.runtime.test_stored import STORED

HERE = Path(__file__).resolve().parent
MODEL = STORED / "0.1" / "fp32"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c_api")
    [runtime] = (Path(onnxruntime.__file__).parent / "capi").glob("libonnxruntime.so.*")
    (folder / "libonnxruntime.so.1").symlink_to(runtime)
    (folder / "libssmrt.so").symlink_to(library_path())
    include = HERE.parents[2] / "custom_ops" / "csrc" / "include"
    flags = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-pthread"]
    libraries = [runtime, library_path(), f"-Wl,-rpath,{folder}"]
    command = ["cc", *flags, f"-I{include}", HERE / "c_api.c", *libraries, "-o", folder / "c_api"]
    subprocess.run(command, check=True)
    return folder / "c_api"


@pytest.mark.parametrize("device", ["cpu", "mock", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_c_gives_pythons_tokens_and_survives_misuse(program, device, tmp_path):
    path = shutil.copytree(MODEL, tmp_path / "model") / "model.onnx"
    printed = subprocess.check_output([program, path, device, f"{path}.data"], text=True)
    sizes, *replies = ([int(word) for word in line.split()] for line in printed.splitlines())

    names = ("TensorInfo", "ModelInfo", "ContextOptions", "Sampling", "Sequence")
    structs = [ctypes.sizeof(getattr(binding, f"Ssmrt{name}")) for name in names]
    assert sizes == [*structs, binding.SAMPLE.itemsize]
    prompt, common = [i * 7 % 64 for i in range(70)], {"max_tokens": 20, "ignore_end_tokens": True}
    samplings = [
        Sampling(temperature=0, **common),
        Sampling(temperature=1.5, top_k=20, seed=7, **common),
    ]
    with Generator(MODEL, "portable", 1) as generator:
        assert replies == [generator.generate(prompt, each).token_ids for each in samplings]
