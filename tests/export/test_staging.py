import errno
import os
import signal
from pathlib import Path

import pytest

from ssmrt.export import ExportError
from ssmrt.export.io.staging import data_path, staged_file, staged_folder


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.fixture
def earlier(tmp_path):
    files = {"net.onnx": "old graph", "net.onnx.data": "old weights", "notes.txt": "mine"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    return files


def test_a_file_and_its_weights_replace_the_earlier_pair(tmp_path, earlier):
    with staged_file(tmp_path / "net.onnx") as path:
        path.write_text("graph")
        data_path(path).write_text("weights")
        assert (tmp_path / "net.onnx").read_text() == "old graph"
    assert contents(tmp_path) == earlier | {"net.onnx": "graph", "net.onnx.data": "weights"}


def test_stale_weights_do_not_outlive_their_graph(tmp_path, earlier):
    with staged_file(tmp_path / "net.onnx") as path:
        path.write_text("graph")
    assert contents(tmp_path) == {"net.onnx": "graph", "notes.txt": "mine"}


def test_a_folder_keeps_the_users_files(tmp_path, earlier):
    with staged_folder(tmp_path, replaces=["net.onnx.data"]) as folder:
        (folder / "net.onnx").write_text("graph")
    assert contents(tmp_path) == {"net.onnx": "graph", "notes.txt": "mine"}


@pytest.mark.parametrize(
    ("raised", "seen"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt),
        (ExportError("mismatch"), ExportError),
        (OSError(errno.ENOSPC, "No space left on device"), ExportError),
    ],
)
def test_a_failure_leaves_the_earlier_output(tmp_path, earlier, raised, seen):
    with pytest.raises(seen), staged_file(tmp_path / "net.onnx") as path:
        path.write_text("half")
        raise raised
    assert contents(tmp_path) == earlier


@pytest.mark.parametrize("fatal", range(4))
def test_an_interrupt_between_renames_is_undone(tmp_path, earlier, monkeypatch, fatal):
    rename, calls = Path.rename, iter(range(100))

    def interrupted(source, destination):
        rename(source, destination)
        if next(calls) == fatal:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt), staged_file(tmp_path / "net.onnx") as path:
        path.write_text("graph")
        data_path(path).write_text("weights")
    assert contents(tmp_path) == earlier


def killed_while_writing(target, number, between_renames=False):
    """Stages `target` in a child that gets the signal, and returns the child's exit code."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with staged_file(target) as path:
            path.write_text("half")
            if between_renames:
                rename = Path.rename
                Path.rename = lambda *ends: (rename(*ends), signal.raise_signal(number))
            else:
                signal.raise_signal(number)
    finally:
        os._exit(0)


def test_sigterm_cleans_up_and_then_ends_the_process(tmp_path, earlier):
    for target in (tmp_path / "net.onnx", tmp_path / "a" / "net.onnx"):
        assert killed_while_writing(target, signal.SIGTERM) == -signal.SIGTERM
        assert contents(tmp_path) == earlier


@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN, print])
def test_the_programs_own_handling_of_sigterm_is_kept(tmp_path, handler):
    before = signal.signal(signal.SIGTERM, handler)
    try:
        with staged_folder(tmp_path):
            assert handler is signal.SIG_DFL or signal.getsignal(signal.SIGTERM) is handler
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, before)


def test_the_next_export_clears_up_after_a_killed_one_but_not_a_running_one(tmp_path, earlier):
    with staged_file(tmp_path / "running.onnx") as running:
        running.write_text("first")
        killed_while_writing(tmp_path / "net.onnx", signal.SIGKILL)
        assert len(list(tmp_path.glob(".ssmrt-export-*"))) == 2
        with staged_file(tmp_path / "next.onnx") as path:
            path.write_text("second")
    assert contents(tmp_path) == earlier | {"running.onnx": "first", "next.onnx": "second"}


def test_earlier_output_that_a_killed_export_had_moved_aside_is_kept(tmp_path, earlier):
    killed_while_writing(tmp_path / "net.onnx", signal.SIGKILL, between_renames=True)
    with staged_folder(tmp_path):
        pass
    assert [path.read_text() for path in tmp_path.glob(".*/old/*")] == ["old graph"]


def test_a_failure_leaves_no_new_folders(tmp_path):
    with pytest.raises(KeyboardInterrupt), staged_folder(tmp_path / "a" / "b"):
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_the_wrong_kind_of_target_is_refused_before_any_work(tmp_path, earlier):
    with pytest.raises(ExportError, match="is a folder"), staged_file(tmp_path):
        pytest.fail("entered")
    with pytest.raises(ExportError, match="is a file"), staged_folder(tmp_path / "notes.txt"):
        pytest.fail("entered")
