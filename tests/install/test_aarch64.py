"""The aarch64 wheel, under qemu. `make distcheck-arm` runs these."""

import json
import re
import subprocess

import pytest

from tests.conftest import ROOT
from tests.install.emulated import Qemu
from tests.runtime.test_stored import STORED

pytestmark = pytest.mark.slow


@pytest.fixture
def qemu(tmp_path):
    return Qemu(tmp_path)


def test_the_library_needs_only_glibc_2_28(qemu):
    library = qemu.packages / "ssmrt" / "lib" / "libssmrt.so"
    headers = subprocess.check_output(["readelf", "-hdV", library], text=True)
    assert "AArch64" in headers
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers))) <= 28
    assert not re.findall(r"RPATH|RUNPATH|libstdc\+\+|libonnxruntime", headers)


def test_the_doctor_finds_the_neon_kernels(qemu):
    findings = qemu.doctor()
    assert "Linux aarch64" in findings["ssmrt"]["detail"]
    assert "SIMD level neon" in findings["cpu"]["detail"]


def test_a_schema_is_followed(qemu):
    schema = {"type": "object", "properties": {"a": {"const": 7}}, "required": ["a"]}
    (qemu.folder / "schema.json").write_text(json.dumps(schema | {"additionalProperties": False}))
    text = qemu.run(
        "ssmrt", "generate", STORED / "0.2" / "fp32", "a", "--json-schema", "schema.json"
    )
    assert json.loads(text.splitlines()[-1]) == {"a": 7}


def test_exports_from_x86_64_give_their_stored_results(qemu):
    suite = ROOT / "tests" / "runtime" / "test_stored.py"
    qemu.run("python", "-m", "pytest", "-p", "no:cacheprovider", "-k", "still_run", suite)


def test_the_c_api_saves_states_and_the_tuner_its_timings(qemu):
    suite = ROOT / "tests" / "runtime" / "embedded" / "test_sequences.py"
    qemu.run("python", "-m", "pytest", "-p", "no:cacheprovider", "-k", "saving", suite)
    qemu.run("ssmrt", "tune", STORED / "0.1" / "int4", "--threads", 1, "--batch", 1)
    [timings] = (qemu.folder / "cache").glob("tuning-*.tsv")
    assert "byte_dot_product" in timings.read_text()


def test_the_main_job(qemu, main_job):
    main_job(qemu)
