"""Each way to install ssmrt, and the oldest and newest onnxruntime. `make distcheck` runs these."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.install.environment import Environment

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ("cli", "custom_ops", "export", "models", "runtime", "server")
TORCH = "torch==2.13.0"


def built(pattern):
    found = list((ROOT / "dist").glob(pattern))
    if len(found) != 1:
        pytest.skip("needs the files that `make dist` builds")
    return found[0]


@pytest.fixture(scope="module")
def wheel():
    return built("*.whl")


@pytest.fixture(scope="module")
def library(wheel, tmp_path_factory):
    with zipfile.ZipFile(wheel) as archive:
        return archive.extract("ssmrt/lib/libssmrt.so", tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def exporter(wheel, tmp_path_factory):
    """Tests share its dependencies, and each installs an ssmrt of its own."""
    environment = Environment(tmp_path_factory.mktemp("exporter"))
    environment.run("pip", "install", "--no-compile", TORCH, f"{wheel}[export]")
    return environment


def onnxruntime_in(folder, environment, version):
    """Variables that put this onnxruntime before the installed one."""
    name = "onnxruntime-gpu" if os.uname().machine == "x86_64" else "onnxruntime"
    environment.run(
        "pip", "install", "--no-deps", "--no-compile", "--target", folder, name + version
    )
    return {"PYTHONPATH": str(folder)}


def test_the_wheel_holds_the_packages_the_library_and_its_headers_and_nothing_else(wheel):
    tracked = subprocess.check_output(["git", "ls-files", *PACKAGES], cwd=ROOT, text=True).split()
    wanted = {f"ssmrt/{name}" for name in tracked if not name.startswith("custom_ops/csrc/")}
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if not re.search(r"\.dist-info/|/$", name)}
    package = ("config", "config-version", "targets", "targets-release")
    wanted |= {f"ssmrt/lib/cmake/ssmrt/ssmrt-{name}.cmake" for name in package}
    wanted |= {"ssmrt/include/ssmrt/ssmrt.h", "ssmrt/include/ssmrt/ssmrt.hpp"}
    assert held == wanted | {"ssmrt/lib/libssmrt.so"}


def test_the_wheels_library_needs_only_glibc_2_28(wheel, library):
    assert f"py3-none-manylinux_2_28_{os.uname().machine}" in wheel.name
    headers = subprocess.check_output(["objdump", "-p", library], text=True)
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers))) <= 28
    assert not re.findall(r"RPATH|RUNPATH|libstdc\+\+|libcud|libcublas|libonnxruntime", headers)


def test_the_wheels_library_exports_only_its_entry_points(library):
    symbols = subprocess.check_output(["nm", "-Dj", "--defined-only", library], text=True).split()
    sources = "".join(path.read_text() for path in ROOT.glob("custom_ops/csrc/**/*.[ch]*"))
    assert set(symbols) == set(re.findall(r"(?<!define )SSMRT_EXPORT\s[^(;#]*?(\w+)\(", sources))
    others = {symbol for symbol in symbols if not symbol.startswith("ssmrt_")}
    assert others <= {"RegisterCustomOps", "CreateEpFactories", "ReleaseEpFactory"}


def test_a_plain_install_runs_and_serves_without_torch(wheel, exported, upstream, tmp_path):
    environment, (prompt, reply) = Environment(tmp_path), upstream
    environment.install(wheel)
    packages = {
        each["name"] for each in json.loads(environment.run("pip", "list", "--format=json"))
    }
    assert "ssmrt" in packages and not packages & {"torch", "onnx"}
    assert "[export]" in environment.run("ssmrt", "export", "a", "-o", "b", status=2)

    model, text = exported("mamba2"), bytes(prompt).decode()
    greedy = ("--temperature", 0, "--max-tokens", len(reply), "--device", "cpu")
    assert (
        environment.run("ssmrt", "generate", model, text, *greedy) == f"{bytes(reply).decode()}\n"
    )
    assert environment.complete(model, prompt, len(reply)) == reply

    paths = "import ssmrt.runtime as r; print(r.include_path(), r.library_path(), sep='\\n')"
    include, library = environment.run("python", "-c", paths).splitlines()
    source, program = ROOT / "examples" / "c" / "complete.c", tmp_path / "complete"
    links = [library, f"-Wl,-rpath,{Path(library).parent}"]
    subprocess.run(["cc", f"-I{include}", source, *links, "-o", program], check=True)
    assert subprocess.check_output([program, model, text, str(len(reply))]) == bytes(reply) + b"\n"


def test_the_wheel_runs_the_main_job_without_nvcc(exporter, wheel, main_job):
    path = exporter.path_without("nvcc")
    exporter.install(f"{wheel}[export]", PATH=path)
    main_job(exporter, PATH=path)


@pytest.mark.parametrize("source", ["sdist", "git"])
@pytest.mark.parametrize("nvcc", [False, True], ids=["without_nvcc", "with_nvcc"])
def test_a_source_install_runs_the_main_job(exporter, main_job, source, nvcc):
    if nvcc and not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    url = built("*.tar.gz").as_uri() if source == "sdist" else f"git+{ROOT.as_uri()}"
    hidden = {} if nvcc else {"PATH": exporter.path_without("nvcc")}
    exporter.install(url, **hidden)
    kernels = exporter.doctor()["kernels"]["detail"]
    assert str(exporter.folder) in kernels
    assert ("the CPU and CUDA" if nvcc else "the CPU only") in kernels
    main_job(exporter)


@pytest.mark.parametrize("version", ["==1.24.1", ""], ids=["oldest", "newest"])
def test_onnxruntime_passes_the_main_job_and_the_runtimes_tests(
    exporter, wheel, library, main_job, version, tmp_path
):
    exporter.install(wheel)
    variables = onnxruntime_in(tmp_path / "ort", exporter, version)
    [release] = (tmp_path / "ort").glob("*.dist-info")
    assert exporter.doctor(**variables)["onnxruntime"]["detail"] == release.stem.split("-")[1]
    main_job(exporter, **variables)
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'tests'}", "tests/runtime"],
        cwd=ROOT,
        env=os.environ | variables | {"SSMRT_LIBRARY": library},
        check=True,
    )


def test_an_older_onnxruntime_is_refused_with_both_versions(
    exporter, wheel, library, exported, tmp_path
):
    exporter.install(wheel)
    variables = onnxruntime_in(tmp_path / "ort", exporter, "==1.23.2")
    register = (
        f"import onnxruntime as o; o.SessionOptions().register_custom_ops_library({library!r})"
    )
    for status, *command in (
        (2, "ssmrt", "generate", exported("mamba2"), "a"),
        (2, "ssmrt", "serve", exported("mamba2"), "--port", "0"),
        (2, "ssmrt", "export", ROOT / "tests" / "checkpoints" / "mamba2", "-o", tmp_path / "out"),
        (1, "ssmrt", "doctor"),
        (1, "python", "-c", register),
    ):
        lines = exporter.run(*command, status=status, **variables).splitlines()
        assert any("1.23.2" in line and "1.24 or later" in line for line in lines), lines
