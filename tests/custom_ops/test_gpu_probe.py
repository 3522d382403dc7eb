"""A GPU or driver that cannot run our kernels is named as the cause, by the probe and by an op."""

import os
import subprocess
import sys

import pytest

from ssmrt.runtime.native.library import describe_library, library_path

PROBE = """
import ctypes, sys
library = ctypes.CDLL(sys.argv[1])
library.ssmrt_last_error.restype = ctypes.c_char_p
print(library.ssmrt_last_error().decode() if library.ssmrt_probe_gpu(int(sys.argv[2])) else "ok")
"""
EAGER_OP = """
import torch
from ssmrt.custom_ops import rms_norm
try:
    rms_norm(torch.ones(2, 8, device="cuda"))
except RuntimeError as error:
    print(error)
"""
DRIVER_FOR_CUDA_11_4 = "int cuDriverGetVersion(int* version) { *version = 11040; return 0; }"


def output_of(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.check_output(command, env=os.environ | environment, text=True).strip()


def probe(ordinal=0, **environment):
    return output_of(PROBE, library_path(), str(ordinal), **environment)


def test_an_old_driver_is_named_with_both_versions(tmp_path):
    if not describe_library().cuda_built:
        pytest.skip("needs a build with the CUDA kernels")
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER_FOR_CUDA_11_4, text=True, check=True)
    cause = probe(LD_LIBRARY_PATH=str(tmp_path))
    assert cause.startswith("the NVIDIA driver supports CUDA 11.4, but ssmrt was built with CUDA 1")
    assert "update the driver" in cause


@pytest.mark.cuda
def test_a_working_gpu_passes_and_a_missing_one_is_named():
    assert probe() == "ok"
    assert probe(99).startswith("there is no GPU 99")
    assert probe(CUDA_VISIBLE_DEVICES="").startswith("there is no GPU 0, since CUDA sees 0")


@pytest.mark.cuda
def test_a_card_before_ampere_is_named_by_the_probe_and_by_an_op():
    cause = probe(SSMRT_CUDA_ARCH="75")
    assert "has compute capability 7.5, but ssmrt's kernels need 8.0" in cause
    assert cause in output_of(EAGER_OP, SSMRT_CUDA_ARCH="75")
