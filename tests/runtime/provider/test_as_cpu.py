"""Device "cpu" on a language model, both compiled by the provider and node by node."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from ssmrt.runtime import DeviceError, Generator, ModelError, Sampling
from ssmrt.runtime.format.model_file import read_model_file
from ssmrt.runtime.ort.loaded_model import LoadedModel
from ssmrt.runtime.tools import profiling, tuning
from tests.runtime.provider.graphs import assert_close
from tests.runtime.provider.test_steps import HYBRID

IDS = list(range(40))


@pytest.fixture(params=["compiled", "nodes"])
def mode(request, monkeypatch):
    monkeypatch.setenv("SSMRT_CPU", request.param)
    return request.param


def logits(folder, device):
    with Generator(folder, device, 1) as generator:
        assert generator.device == device
        return generator.logits(IDS)


def test_either_mode_gives_the_logits_and_shows_the_kernels(mode):
    model = LoadedModel(read_model_file(HYBRID), "cpu", 1)
    assert (model.compiled is not None) == (mode == "compiled")
    for _ in range(3):  # by when a step would have been recorded
        assert "SSDScan" in {choice.op for choice in tuning.step_choices(model, 1, 1)}
    assert_close([logits(HYBRID, "cpu")], [logits(HYBRID, "portable")], 1e-4)


def test_the_default_compiles_and_the_device_name_overrides_it(monkeypatch):
    monkeypatch.delenv("SSMRT_CPU", raising=False)
    file = read_model_file(HYBRID)
    assert LoadedModel(file, "cpu", 1).compiled and not LoadedModel(file, "cpu:nodes", 1).compiled


def test_a_profile_has_every_op_in_either_mode(mode, tmp_path):
    trace, file = tmp_path / "trace.json", read_model_file(HYBRID)
    _, decode = profiling.profile_generation(file, "cpu", 1, trace, prompt=9, generate=5, batch=2)
    calls = {op.op: op.calls for op in decode.ops}
    assert calls["SSDScan"] == calls["CachedAttention"] == decode.runs == 5
    assert ("Linear" in calls) == (mode == "compiled") and min(op.ms for op in decode.ops) >= 0
    names = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
    assert names.count("SSDScan") == names.count("model_run")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_graph_that_is_not_taken_runs_node_by_node(device, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("SSMRT_CPU", "compiled")
    path = shutil.copytree(HYBRID, tmp_path / "model") / "model.onnx"
    model = onnx.load(path, load_external_data=False)
    last = next(node for node in model.graph.node if "logits" in node.output)
    last.output[0] = "plain"
    model.graph.node.append(onnx.helper.make_node("Neg", ["plain"], ["logits"]))
    path.write_bytes(model.SerializeToString())
    placement = LoadedModel(read_model_file(path), device, 1).placement
    assert placement.target is None and "not compiled, as the Neg node" in placement.reason
    assert "runs node by node, which is slower, as the Neg node" in caplog.text
    assert_close([logits(path.parent, device)], [-logits(HYBRID, "portable")], 1e-4)


def test_missing_weights_are_the_models_fault_in_either_mode(mode, tmp_path):
    folder = shutil.copytree(HYBRID, tmp_path / "model")
    file = read_model_file(folder)
    os.truncate(folder / "model.onnx.data", 100)
    with pytest.raises(ModelError, match="changed while the model was being opened"):
        LoadedModel(file, "cpu", 1)


def test_an_unknown_mode_is_refused(monkeypatch):
    monkeypatch.setenv("SSMRT_CPU", "fast")
    with pytest.raises(DeviceError, match="SSMRT_CPU must be compiled or nodes"):
        Generator(HYBRID, "cpu")


FORKS = """
import os, sys
from ssmrt.runtime import Generator, Sampling

def reply():
    with Generator(sys.argv[1], "cpu", 2) as generator:
        return generator.generate([1, 2, 3], Sampling(max_tokens=9, temperature=0)).token_ids

first = reply()
assert "libcuda.so" not in open("/proc/self/maps").read()
if os.fork() == 0:
    os._exit(reply() != first)
assert os.wait()[1] == 0
print(list(first))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_host_starts_no_cuda_and_survives_a_fork():
    environment = os.environ | {"SSMRT_CPU": "compiled"}
    printed = subprocess.check_output([sys.executable, "-c", FORKS, HYBRID], env=environment)
    with Generator(HYBRID, "portable", 1) as generator:
        expected = generator.generate([1, 2, 3], Sampling(max_tokens=9, temperature=0))
    np.testing.assert_array_equal(json.loads(printed), expected.token_ids)
