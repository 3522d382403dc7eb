import errno
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from ssmrt.export import ExportError
from ssmrt.export.io.saving import write
from ssmrt.export.io.staging import data_path, staged_file, staged_folder
from tests.export.test_saving import lookup
from tests.runtime.test_stored import STORED
from tests.runtime.variants import save_graph, with_metadata

NEW = {"model.onnx": "graph", "model.onnx.data": "weights"}


def contents(folder):
    return {path.name: path.read_text("latin-1") for path in folder.iterdir()}


@pytest.fixture
def earlier(tmp_path):
    table = np.zeros((32, 32), np.float32)
    write(lookup(table), tmp_path / "net.onnx", external_data=True)
    (tmp_path / "notes.txt").write_text("mine")
    return contents(tmp_path)


def export_to(folder, tokenizer=None):
    with staged_folder(folder, tokenizer) as staged:
        (staged / "model.onnx").write_text("graph")
        (staged / "model.onnx.data").write_text("weights")
    return contents(folder)


def test_a_file_and_its_weights_replace_the_earlier_pair(tmp_path, earlier):
    with staged_file(tmp_path / "net.onnx") as path:
        path.write_text("graph")
        data_path(path).write_text("weights")
        assert (tmp_path / "net.onnx").read_text("latin-1") == earlier["net.onnx"]
    assert contents(tmp_path) == earlier | {"net.onnx": "graph", "net.onnx.data": "weights"}


def test_stale_weights_do_not_outlive_their_graph(tmp_path, earlier):
    with staged_file(tmp_path / "net.onnx") as path:
        path.write_text("graph")
    assert contents(tmp_path) == {"net.onnx": "graph", "notes.txt": "mine"}


def test_a_side_file_that_the_earlier_model_does_not_use_is_the_users(tmp_path):
    (tmp_path / "net.onnx.data").write_text("mine")
    with staged_file(tmp_path / "net.onnx") as path:
        path.write_text("graph")
    with pytest.raises(ExportError, match="in the way"), staged_file(tmp_path / "net.onnx") as path:
        path.write_text("another graph")
        data_path(path).write_text("weights")
    assert contents(tmp_path) == {"net.onnx": "graph", "net.onnx.data": "mine"}


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_an_earlier_export_is_replaced_whole_even_if_its_weights_are_damaged(tmp_path, release):
    folder = with_metadata(STORED / release / "fp32", tmp_path / "out", tokenizer="file")
    shutil.copy(STORED / "0.2" / "fp32" / "tokenizer.json", folder)
    (folder / "model.onnx.data").write_text("cut short")
    assert export_to(folder) == NEW


@pytest.mark.parametrize("release", [None, "0.1", "0.2"])
def test_the_users_tokenizer_is_neither_removed_nor_overwritten(tmp_path, release):
    if release:  # the first has no tokenizer, and the second another
        shutil.copytree(STORED / release / "fp32", tmp_path, dirs_exist_ok=True)
    (tmp_path / "tokenizer.json").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(ExportError, match="json is in the way"), staged_folder(tmp_path, b"new"):
        pytest.fail("entered")
    assert contents(tmp_path) == before
    assert export_to(tmp_path) == NEW | {"tokenizer.json": "mine"}


def test_a_tokenizer_that_is_already_there_is_not_in_the_way(tmp_path):
    (tmp_path / "tokenizer.json").write_text("same")
    assert export_to(tmp_path, b"same") == NEW | {"tokenizer.json": "same"}


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
def test_another_tools_model_in_the_folder_is_not_overwritten(tmp_path, name):
    save_graph(tmp_path / name, "theirs (float x) => (float y) { y = Neg(x) }")
    before = contents(tmp_path)
    with pytest.raises(ExportError, match=f"{name} is in the way"):
        export_to(tmp_path)
    assert contents(tmp_path) == before


def test_permissions_are_kept_and_a_new_file_is_as_private_as_the_model(tmp_path):
    folder = shutil.copytree(STORED / "0.1" / "fp32", tmp_path / "out")
    (folder / "model.onnx").chmod(0o600)
    (folder / "model.onnx.data").chmod(0o440)
    export_to(folder, b"new")
    modes = {path.name: path.stat().st_mode & 0o777 for path in folder.iterdir()}
    assert modes == {"model.onnx": 0o600, "model.onnx.data": 0o440, "tokenizer.json": 0o600}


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
    assert contents(*tmp_path.glob(".*/old")) == {"net.onnx": earlier["net.onnx"]}


def test_a_failure_leaves_no_new_folders(tmp_path):
    with pytest.raises(KeyboardInterrupt), staged_folder(tmp_path / "a" / "b"):
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_the_wrong_kind_of_target_is_refused_before_any_work(tmp_path, earlier):
    with pytest.raises(ExportError, match="is a folder"), staged_file(tmp_path):
        pytest.fail("entered")
    with pytest.raises(ExportError, match="is a file"), staged_folder(tmp_path / "notes.txt"):
        pytest.fail("entered")
