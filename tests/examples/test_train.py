"""examples/train.py: its parts, and the whole as a user runs it."""

import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

SCRIPT = Path(__file__).parents[2] / "examples" / "train.py"
TINY = ["--width", "32", "--layers", "2", "--attention", "1", "--mlp", "128", "--layer", "Mamba3"]
TINY += ["--length", "16", "--batch", "2", "--steps", "200"]
train = SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def options(monkeypatch, folder, *more):
    monkeypatch.setattr(sys, "argv", ["train.py", str(folder), "-o", str(folder), *TINY, *more])
    return train.parse_options()


def test_each_file_is_trained_on_held_out_or_excluded(tmp_path, monkeypatch):
    for index in range(200):
        path = tmp_path / ("deep/skipped" if index >= 190 else "deep") / f"{index}.txt"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(bytes([index]))
    chosen = options(monkeypatch, tmp_path, "--exclude", "skip*", "0.txt")
    training, held_out = train.read_text(chosen)
    assert sorted(training + held_out) == list(range(1, 190))
    assert 3 < len(held_out) < 20


@pytest.mark.parametrize("size", [2, 16, 17, 18, 101])
def test_every_byte_but_the_first_is_scored_once_and_in_bits(size):
    torch.manual_seed(0)
    bigram, text = torch.nn.Embedding(256, 256), torch.randint(256, (size,))
    expected = -bigram.weight.softmax(-1)[text[:-1], text[1:]].log2()
    torch.testing.assert_close(train.score(bigram, bytearray(text.tolist()), 16, "cpu"), expected)


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_steps_as_torchs_does_in_bf16(shape):
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours, theirs = (torch.nn.Parameter(start.clone()) for _ in range(2))
    optimizers = train.Muon([ours]), torch.optim.Muon([theirs], weight_decay=0.05)
    for gradient in torch.randn(4, *shape):
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.5
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()


@pytest.mark.parametrize(
    "layer", [*(pytest.param(f"Mamba{n}", marks=pytest.mark.slow) for n in (1, 2)), "Mamba3"]
)
def test_a_hybrid_of_each_layer_learns(layer, tmp_path, monkeypatch):
    torch.manual_seed(0)
    flags = ["--layer", layer, "--batch", "8", "--learning-rate", "0.05"]
    chosen = options(monkeypatch, tmp_path, *flags, "--steps", "30")
    model, text = train.create(train.model_config(chosen)), bytearray(b"abacad" * 10)
    train.train(model, text, chosen)
    # One byte of context would leave log2(3) / 2 = 0.79 bits.
    assert train.score(model.eval(), text, 16, "cpu").mean() < 0.5
    with pytest.raises(SystemExit, match="--steps can change only in the first half"):
        train.train(model, text, options(monkeypatch, tmp_path, *flags, "--steps", "40"))


@pytest.mark.slow
def test_an_interrupted_run_resumes_to_the_same_weights_and_exports(tmp_path):
    for index in range(60):
        (tmp_path / f"{index}.txt").write_text(f"This is file number {index} of sixty.\n")

    def start(output, *more):
        command = [sys.executable, SCRIPT, tmp_path, "-o", tmp_path / output, *TINY, *more]
        return subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    first = start("resumed", "--steps", "1000")  # which may change early in a run
    while first.poll() is None and not (tmp_path / "resumed" / "training.pt").exists():
        time.sleep(0.01)
    first.send_signal(signal.SIGINT)
    assert "Stopped after step" in first.communicate()[0]
    assert "another seed" in start("resumed", "--seed", "1").communicate()[0]

    printed = start("resumed").communicate()[0]
    assert all(words in printed for words in ("Resuming", "Held-out", "Exported")), printed
    assert "Exported" in start("whole").communicate()[0]
    resumed, whole = (
        torch.load(tmp_path / run / "checkpoint" / "pytorch_model.bin", weights_only=True)
        for run in ("resumed", "whole")
    )
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
