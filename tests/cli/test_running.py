"""The commands that run a model: generate, run, inspect, bench and tune."""

import json
import signal
import sys

import numpy as np
import pytest

from ssmrt.cli.main import main
from ssmrt.runtime import tuning
from tests.runtime.variants import save_graph, with_metadata


@pytest.fixture
def ssmrt(monkeypatch, capfd):
    """Runs the command; returns its status, stdout and stderr."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["ssmrt", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return (ended.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def negate(tmp_path):
    graph = "negate (float[batch, 3] x) => (float[batch, 3] file) { file = Neg(x) }"
    return save_graph(tmp_path / "negate.onnx", graph)


def test_generate_prints_upstreams_greedy_text(ssmrt, exported, checkpoint):
    expected = np.load(checkpoint("mamba2") / "expected.npz")
    prompt, reply = (bytes(expected[k][0].tolist()).decode() for k in ("prompt_ids", "greedy_ids"))
    options = ["--max-tokens", 48, "--temperature", 0, "--device", "cpu", "--threads", 1]
    assert ssmrt("generate", exported("mamba2"), prompt, *options) == (0, reply + "\n", "")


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
