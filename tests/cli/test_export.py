"""`ssmrt export` as a user runs it, in a process of its own."""

import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.export.checkpoint.test_pipeline import contents

SSMRT = [sys.executable, "-c", "from ssmrt.cli.main import main; main()"]


def export(*arguments, **options):
    command = [*SSMRT, "export", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def test_it_prints_the_error_size_and_node_count(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("mamba2"), tmp_path / "my módel [v2]")
    done = export(source, "-o", tmp_path / "öut 1")
    assert (done.returncode, done.stderr) == (0, "")
    assert all(part in done.stdout for part in ("1.6 MB", "nodes", "3 SSDScan", "error"))
    assert set(contents(tmp_path / "öut 1")) == {"model.onnx", "model.onnx.data"}


@pytest.mark.slow
def test_a_damaged_checkpoint_gives_one_line_and_no_output(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("mamba2"), tmp_path / "in")
    weights = source / "pytorch_model.bin"
    weights.write_bytes(weights.read_bytes()[:700_000])
    done = export(source, "-o", tmp_path / "out")
    assert done.returncode == 2
    assert done.stderr.startswith("error: ") and done.stderr.count("\n") == 1
    assert "pytorch_model.bin" in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_disk_that_fills_gives_one_line_and_keeps_the_earlier_export(
    checkpoint, exported, tmp_path
):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))

    folder = shutil.copytree(exported("mamba2"), tmp_path / "out")
    done = export(checkpoint("mamba2"), "-o", folder, preexec_fn=limit_files)
    assert done.returncode == 2
    assert "free some space" in done.stderr and done.stderr.count("\n") == 1
    assert contents(folder) == contents(exported("mamba2"))


@pytest.mark.parametrize(
    "stop", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_an_interruption_keeps_the_earlier_export(checkpoint, exported, tmp_path, stop):
    folder = shutil.copytree(exported("mamba2"), tmp_path / "out")
    with subprocess.Popen(
        [*SSMRT, "export", checkpoint("mamba2"), "-o", folder],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not any(folder.glob(".ssmrt-export-*")) and process.poll() is None:
            time.sleep(0.01)
        time.sleep(0.5)
        process.send_signal(stop)
        message = process.stderr.read()
    assert process.returncode == 128 + stop
    assert message == "error: interrupted\n"
    assert contents(folder) == contents(exported("mamba2"))
