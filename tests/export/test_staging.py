import errno
from pathlib import Path

import pytest

from ssmrt.export import ExportError
from ssmrt.export.staging import data_path, staged_file, staged_folder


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


def test_a_failure_leaves_no_new_folders(tmp_path):
    with pytest.raises(KeyboardInterrupt), staged_folder(tmp_path / "a" / "b"):
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_the_wrong_kind_of_target_is_refused_before_any_work(tmp_path, earlier):
    with pytest.raises(ExportError, match="is a folder"), staged_file(tmp_path):
        pytest.fail("entered")
    with pytest.raises(ExportError, match="is a file"), staged_folder(tmp_path / "notes.txt"):
        pytest.fail("entered")
