"""Choosing a device, on machines with faked GPUs that cannot run our kernels."""

import importlib
import json
import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import onnxruntime as ort
import pytest

import ssmrt.runtime
from ssmrt.export.checkpoint import check
from ssmrt.models import load
from ssmrt.runtime import DeviceError, Generator, Session
from ssmrt.runtime.native import cuda_driver, library
from ssmrt.runtime.ort import gpu_checks, provider, selection
from ssmrt.runtime.ort.devices import DeviceName
from ssmrt.runtime.tools import doctor
from tests.runtime.provider.test_steps import HYBRID
from tests.runtime.variants import save_graph

FAULTS = {
    "T4": ("Tesla T4 has compute capability 7.5; use device 'cpu'", (13, 0), "capability 7.5"),
    "no code": ("this build has no code for sm_120; set SSMRT_CUDA_CODE", (13, 0), "no code"),
    "old driver": (None, (12, 8), "CUDA up to 12.8, and no cuBLASLt that old"),
}


def fake_gpu(monkeypatch, probe_error, driver, cublaslt=(13,)):
    """Returns the versions of cuBLASLt that are then asked for."""
    native, asked = library.native_library(), []
    built = replace(library.describe_library(), cuda_built=True, gpu_count=1)
    for module in (doctor, provider):
        monkeypatch.setattr(module, "describe_library", lambda: built)
    monkeypatch.setattr(cuda_driver, "gpu_count", lambda: 1)
    monkeypatch.setattr(cuda_driver, "gpu_name", lambda _: "a card")
    monkeypatch.setattr(cuda_driver, "cuda_version", lambda: driver)
    monkeypatch.setattr(native, "ssmrt_probe_gpu", lambda _: probe_error is not None)
    monkeypatch.setattr(native, "ssmrt_last_error", lambda: probe_error.encode())
    monkeypatch.setattr(gpu_checks, "_load_cublaslt", lambda v: asked.append(v) or v in cublaslt)
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    return asked


@pytest.fixture(params=FAULTS)
def cause(request, monkeypatch):
    probe_error, driver, cause = FAULTS[request.param]
    fake_gpu(monkeypatch, probe_error, driver)
    return cause


@pytest.mark.parametrize("device", ["auto", "ssmrt"])
def test_a_name_that_allows_it_falls_back_and_gives_the_cause(cause, caplog, device):
    with Generator(HYBRID, device, 1) as generator:
        assert generator.logits([1, 2]).shape == (2, 64)
    assert "running on the CPU, because" in caplog.text and cause in caplog.text


@pytest.mark.parametrize("device", ["cuda", "cuda:0", "ssmrt:cuda"])
def test_a_gpu_that_was_asked_for_is_refused_with_the_cause(cause, device):
    with pytest.raises(DeviceError, match=cause):
        Generator(HYBRID, device, 1)


def test_doctor_gives_the_cause_and_a_fix(cause):
    (finding,) = (finding for finding in doctor.diagnose() if cause in finding.detail)
    assert finding.status == "absent" and finding.fix


def test_the_check_of_an_export_passes_over_the_gpu(exported, checkpoint, cause):
    references = check.pytorch_references(load(checkpoint("mamba2")))
    proof = check.prove(exported("mamba2") / "model.onnx", references)
    assert proof.runs and not any("cuda" in run for run in proof.runs)


@pytest.mark.parametrize(
    ("driver", "installed", "tried"),
    [((13, 0), (12, 13), [13]), ((12, 8), (12, 13), [12]), ((14, 0), (12,), [13, 12])],
)
def test_cublaslt_is_the_newest_that_the_driver_runs(monkeypatch, driver, installed, tried):
    asked = fake_gpu(monkeypatch, None, driver, installed)
    assert gpu_checks.load_cublaslt() == tried[-1] and asked == tried


def test_onnxruntimes_own_kernels_are_probed_too(monkeypatch, tmp_path, caplog):
    class WithoutCode(ort.InferenceSession):
        """Opens on the card, and fails at the first launch."""

        def __init__(self, graph, options, providers, **keywords):
            super().__init__(graph, options, ["CPUExecutionProvider"], **keywords)
            self._providers = [name for name, _ in providers]

        def run(self, *arguments):
            results = super().run(*arguments)
            if "CUDAExecutionProvider" in self._providers:
                raise RuntimeError("no kernel image is available")
            return results

    fake_gpu(monkeypatch, None, (13, 0))
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(ort, "InferenceSession", WithoutCode)
    monkeypatch.setattr(selection, "_compiles", lambda _: False)
    path = save_graph(tmp_path / "m.onnx", "m (float[1] x) => (float[1] y) { y = Neg(x) }")
    with pytest.raises(DeviceError, match=r"does not run on a card.*no kernel image"):
        Session(path, "cuda")
    assert Session(path).run({"x": [2.0]})["y"] == -2 and "no kernel image" in caplog.text


@pytest.mark.parametrize(
    ("text", "parsed", "may_use_gpu"),
    [
        ("CPU:nodes", DeviceName("cpu:nodes", "cpu", node_by_node=True), False),
        ("cuda:3:nodes", DeviceName("cuda:3:nodes", "cuda", 3, node_by_node=True), True),
        ("DirectML", DeviceName("DmlExecutionProvider", "provider"), True),
        ("ssmrt:HOST", DeviceName("SsmrtExecutionProvider:HOST", "ssmrt", place="host"), False),
        (
            "ssmrt,replay=0",
            DeviceName("SsmrtExecutionProvider,replay=0", "ssmrt", options={"replay": "0"}),
            True,
        ),
    ],
)
def test_names_are_parsed(text, parsed, may_use_gpu):
    assert DeviceName.parse(text) == parsed and parsed.may_use_gpu == may_use_gpu


APPLICATION = """
import json, sys
import onnxruntime as ort
from ssmrt.runtime import Generator

def providers_of_other_sessions():
    found = [ort.get_available_providers(), [device.ep_name for device in ort.get_ep_devices()]]
    for policy in ("DEFAULT", "PREFER_CPU", "PREFER_GPU"):
        options = ort.SessionOptions()
        options.set_provider_selection_policy(getattr(ort.OrtExecutionProviderDevicePolicy, policy))
        found.append(ort.InferenceSession(sys.argv[2], options).get_providers())
    return found

before = providers_of_other_sessions()
with Generator(sys.argv[1], sys.argv[3], 1) as generator:
    generator.logits([1, 2])
    print(json.dumps([before, providers_of_other_sessions()]))
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_applications_other_sessions_never_get_our_provider(tmp_path, device):
    other = save_graph(tmp_path / "m.onnx", "m (float[n, 3] x) => (float[n, 3] y) { y = Relu(x) }")
    printed = subprocess.check_output([sys.executable, "-c", APPLICATION, HYBRID, other, device])
    before, after = json.loads(printed)
    assert after == before


@pytest.mark.parametrize(("setting", "calls"), [(None, 1), ("1", 0)])
def test_telemetry_is_turned_off_even_if_onnxruntime_was_imported_first(
    monkeypatch, setting, calls
):
    monkeypatch.setattr(ort, "disable_telemetry_events", disable := mock.Mock())
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    if setting:
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", setting)
    importlib.reload(ssmrt.runtime)
    assert disable.call_count == calls and os.environ["ORT_DISABLE_TELEMETRY"] == "1"
