"""The commands that run a model: generate, run, inspect, bench, tune and doctor."""

import dataclasses
import json
import re
import subprocess
import sys
import tomllib

import numpy as np
import pytest

from ssmrt.runtime.native.library import describe_library
from ssmrt.runtime.tools import doctor, tuning
from tests.runtime.provider.modules.nets import Net
from tests.runtime.variants import save_graph, with_metadata


@pytest.fixture
def negate(tmp_path):
    graph = "negate (float[batch, 3] x) => (float[batch, 3] file) { file = Neg(x) }"
    return save_graph(tmp_path / "negate.onnx", graph)


@pytest.mark.parametrize("drafts", [[], ["--draft-tokens", 0]], ids=["drafts", "plain"])
def test_generate_prints_upstreams_greedy_text(drafts, ssmrt, exported, checkpoint):
    expected = np.load(checkpoint("mamba2") / "expected.npz")
    prompt, reply = (bytes(expected[k][0].tolist()).decode() for k in ("prompt_ids", "greedy_ids"))
    options = ["--max-tokens", 48, "--temperature", 0, "--device", "cpu", "--threads", 1]
    assert ssmrt("generate", exported("mamba2"), prompt, *options, *drafts) == (0, reply + "\n", "")


def test_generate_follows_a_schema_file_with_a_bom(ssmrt, exported, tmp_path):
    (tmp_path / "s.json").write_text('{"enum": ["yes", "no"]}\r\n', encoding="utf-8-sig")
    _, out, _ = ssmrt("generate", exported("mamba2"), "x = ", "--json-schema", tmp_path / "s.json")
    assert json.loads(out) in ("yes", "no")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x", "--device", "cuda:99"], "cannot be used"),
        (["x", "--temperature", "-1"], "temperature must be"),
        (["x", "--threads", "0"], "threads must be"),
        (["x", "--draft-tokens", "-1"], "--draft-tokens"),
        (["x", "--chat"], "no chat template"),
        ([""], "prompt is empty"),
    ],
)
def test_a_users_mistake_is_one_line_and_status_2(ssmrt, exported, arguments, message):
    status, out, err = ssmrt("generate", exported("mamba2"), *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_run_reads_npz_or_npy_and_writes_outputs_by_name(ssmrt, negate, tmp_path):
    x = np.arange(6.0).reshape(2, 3)
    np.savez(tmp_path / "in.npz", x=x, label=1)
    np.save(tmp_path / "in.npy", x)
    for source, note in (("in.npz", "note: the model has no use for 'label'\n"), ("in.npy", "")):
        result = ssmrt("run", negate, "--input", tmp_path / source, "-o", tmp_path / "out")
        assert result == (0, "file: float32 (2, 3)\n", note)
        assert np.array_equal(np.load(tmp_path / "out")["file"], -x)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.zeros(4)}, "has shape (4,)"),
        ({"y": np.zeros((1, 3))}, "no input 'y'; it has 'x'"),
        ({"x": np.array([{}])}, "plain arrays"),
    ],
)
def test_run_keeps_an_earlier_output_when_the_input_is_bad(
    ssmrt, negate, tmp_path, arrays, message
):
    np.savez(tmp_path / "in.npz", **arrays)
    (tmp_path / "out.npz").write_text("earlier")
    status, _, err = ssmrt("run", negate, "-i", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    assert (status, (tmp_path / "out.npz").read_text()) == (2, "earlier")
    assert message in err


def test_run_gives_a_language_models_logits(ssmrt, exported, checkpoint, tmp_path):
    source = checkpoint("mamba2") / "expected.npz"
    assert ssmrt("run", exported("mamba2"), "-i", source, "-o", tmp_path / "out.npz")[0] == 0
    logits = np.load(tmp_path / "out.npz")["logits"]
    np.testing.assert_allclose(logits, np.load(source)["logits"], atol=1e-3, strict=True)
    np.save(ids := tmp_path / "ids.npy", np.load(source)["input_ids"][0])
    assert ssmrt("run", exported("mamba2"), "-i", ids, "-o", tmp_path / "out.npz")[0] == 0
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["logits"], logits[0])


def test_run_writes_outputs_that_are_not_finite_only_when_told_to(ssmrt, negate, tmp_path):
    np.save(tmp_path / "in.npy", [[1, np.inf, np.nan]])
    command = ("run", negate, "-i", tmp_path / "in.npy", "-o", tmp_path / "out.npz")
    status, _, err = ssmrt(*command)
    assert (status, (tmp_path / "out.npz").exists()) == (2, False)
    assert "not finite in 2 of 3 values" in err
    assert ssmrt(*command, "--allow-non-finite")[0] == 0


@pytest.mark.parametrize(
    ("device", "runs_on"),
    [
        ("cpu", "ssmrt CPU kernel"),
        ("portable", "function body"),
        pytest.param("cuda", "ssmrt CUDA kernel", marks=pytest.mark.cuda),
    ],
)
def test_inspect_says_what_runs_each_op(ssmrt, exported, device, runs_on):
    _, text, _ = ssmrt("inspect", exported("mamba2"), "--device", device)
    report = json.loads(ssmrt("inspect", exported("mamba2"), "--device", device, "--json")[1])
    [scan] = [op for op in report["ops"] if op["op"] == "ai.ssmrt.SSDScan"]
    assert scan["count"] == 3
    assert scan["runs_on"].startswith(runs_on)
    assert all(word in text for word in ("input_ids", "past.", "SSDScan", runs_on))
    assert len(report["states"]) == 6


def test_tune_says_when_there_is_nothing_to_tune(ssmrt, negate, monkeypatch):
    monkeypatch.setattr(tuning, "tuning_switch", lambda: None)
    status, out, _ = ssmrt("tune", negate, "--batch", 2, "--batch", 3, "--device", "cpu")
    assert (status, out.startswith("nothing to tune")) == (0, True)
    status, _, err = ssmrt("tune", negate, "--device", "portable")
    assert (status, "runs none of our kernels" in err) == (2, True)


def test_bench_reports_rates_for_a_language_model(ssmrt, exported):
    options = ["--prompt", 20, "--generate", 4, "--batch", 3, "--threads", 1, "--json"]
    report = json.loads(ssmrt("bench", exported("mamba2"), *options)[1])
    assert min(report["prefill_tokens_per_s"], report["decode_tokens_per_s"]) > 0
    assert report["batch"] == 3


def test_bench_refuses_to_time_more_than_the_context_holds(ssmrt, exported, tmp_path):
    folder = with_metadata(exported("mamba2"), tmp_path / "short", context_limit=24)
    status, _, err = ssmrt("bench", folder, "--prompt", 20, "--generate", 8)
    assert status == 2
    assert "lower --prompt or --generate" in err


def test_bench_times_runs_of_any_other_model(ssmrt, negate):
    report = json.loads(ssmrt("bench", negate, "--batch", 5, "--repeats", 1, "--json")[1])
    assert report["inputs"] == {"x": [5, 3]}
    assert 0 < report["best_ms"] <= report["median_ms"]


@pytest.mark.parametrize("device", ["cpu", "portable"])
def test_a_profile_accounts_for_every_step_once(ssmrt, exported, tmp_path, device):
    options = ["--prompt", 20, "--generate", 4, "--batch", 2, "--repeats", 1, "--threads", 1]
    options += ["--device", device, "--trace", tmp_path / "t.json", "--json"]
    prefill, decode = json.loads(ssmrt("bench", exported("mamba2"), *options)[1])["profile"]
    ops = {op["op"]: op for op in decode["ops"]}
    assert decode["runs"] == 4
    assert device == "portable" or ops["SSDScan"]["calls"] == 3 * 4
    assert min(op["ms"] for op in prefill["ops"] + decode["ops"]) >= 0
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert all(event["ph"] == "X" and {"ts", "pid", "tid"} <= event.keys() for event in events)
    total = sum(event["dur"] for event in events if event["name"] == "model_run")
    assert total / 1e3 == pytest.approx(prefill["ms"] + decode["ms"])


def test_any_other_model_is_profiled_by_the_run(ssmrt, negate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, _ = ssmrt("bench", negate, "--repeats", 1, "--profile")
    assert (status, "in 1 run\n" in out, "Elementwise" in out) == (0, True, True)
    assert "Neg" in ssmrt("bench", negate, "--repeats", 1, "--profile", "--device", "cpu:nodes")[1]
    assert {path.name for path in tmp_path.iterdir()} == {"negate.onnx", "ssmrt-trace.json"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bnch"], "No such command 'bnch'"),
        (["bench"], "Missing argument 'MODEL'; see 'ssmrt bench --help'"),
        (["bench", "x", "--batch", "0"], "--batch"),
        (["doctor", "--fast"], "--fast"),
    ],
)
def test_a_usage_error_is_one_line_and_status_2(ssmrt, arguments, message):
    status, out, err = ssmrt(*arguments)
    assert (status, out, err.count("\n"), message in err) == (2, "", 1, True)


def test_help_imports_nothing_heavy():
    program = "from ssmrt.cli.main import main; main()"
    command = [sys.executable, "-X", "importtime", "-c", program, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "doctor" in done.stdout
    assert imported & {"typer", "numpy", "onnxruntime", "torch", "fastapi"} == {"typer"}


def test_doctor_names_the_simd_level_and_the_providers(ssmrt):
    status, out, _ = ssmrt("doctor")
    assert status == 0
    assert f"SIMD level {describe_library().simd}" in out
    assert "CPUExecutionProvider" in out


def test_doctor_fails_on_a_broken_install_and_gives_each_fix(ssmrt, monkeypatch, tmp_path):
    monkeypatch.setenv("SSMRT_LIBRARY", str(tmp_path / "gone.so"))
    monkeypatch.setattr(doctor.ort, "__version__", "1.19.2")
    monkeypatch.setitem(doctor._EXTRAS, "ray", ("serving on Ray", ("not-installed",)))
    status, out, _ = ssmrt("doctor", "--json")
    fixes = [json.loads(out)[subject]["fix"] for subject in ("kernels", "onnxruntime", "ray extra")]
    assert (status, fixes) == (1, ["unset it", "upgrade it with pip", "pip install 'ssmrt[ray]'"])


def test_doctor_says_what_keeps_a_gpu_from_being_used(ssmrt, monkeypatch):
    cpu_only = dataclasses.replace(describe_library(), cuda_built=False)
    monkeypatch.setattr(doctor, "describe_library", lambda: cpu_only)
    monkeypatch.setattr(doctor.cuda_driver, "gpu_count", lambda: 1)
    monkeypatch.setattr(doctor.cuda_driver, "gpu_name", lambda _: "H100")
    monkeypatch.setattr(doctor.cuda_driver, "cuda_version", lambda: (13, 0))
    monkeypatch.setattr(doctor.ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    status, out, _ = ssmrt("doctor")
    assert status == 0
    assert all(part in out for part in ("cuda:0 H100", "nvcc", "pip install onnxruntime-gpu"))


def test_doctor_looks_for_the_packages_that_the_extras_install(pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    for name, (_, packages) in doctor._EXTRAS.items():
        required = project["optional-dependencies"][name]
        assert set(packages) == {re.match(r"[\w.-]+", each)[0] for each in required}


def test_inspect_says_what_our_provider_makes_of_a_graph_or_why_it_cannot(ssmrt, exported, negate):
    status, out, _ = ssmrt("inspect", exported("mamba2"), "--device", "ssmrt:host", "--json")
    facts = json.loads(out)
    assert status == 0 and facts["compiled"]["few_tokens"]["fusions"] == {"norms": 6}
    runs_on = {op["op"]: op["runs_on"] for op in facts["ops"]}
    assert (
        runs_on["Gemm"] == "SsmrtExecutionProvider" and "CPU kernel" in runs_on["ai.ssmrt.SSDScan"]
    )
    assert "SSDScan" in {choice["op"] for choice in facts["kernels"]}
    status, out, _ = ssmrt("inspect", negate, "--device", "ssmrt:host,front_end=language")
    assert status == 0 and "cannot take the graph, as the Neg node 'file'" in " ".join(out.split())


def test_inspect_shows_a_modules_regions_and_why_a_node_was_left(ssmrt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = Net()
    y = net.conv(net.LRN(net.Relu(net.conv(net.input(1, 3, 4, 4), 8)), size=3), 8)
    path, inputs = net.save(tmp_path / "g.onnx", y), tmp_path / "inputs.npz"
    np.savez(inputs, **net.feeds)
    status, out, _ = ssmrt("inspect", path, "--device", "cpu", "--input", inputs)
    text = " ".join(out.split())
    assert status == 0 and "LRN 1 CPUExecutionProvider left, as the compiler does not have" in text
    assert "Conv 2 SsmrtExecutionProvider in a compiled region" in text
    assert "region 2" in text and "epilogues 1" in text
    profile = ssmrt(
        "bench", path, "--input", inputs, "--device", "cpu", "--repeats", 1, "--profile"
    )
    assert "(compiled region)" in profile[1] and "LRN" in profile[1]
