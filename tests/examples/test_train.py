"""examples/train.py, run as a user runs it."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[2] / "examples" / "train.py"
TINY = ["--width", "32", "--layers", "1", "--length", "16", "--batch", "2", "--steps", "200"]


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

    first = start("resumed")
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
