"""`ssmrt chat`, through a pipe and at a terminal."""

import io
import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from ssmrt.runtime import Generator
from tests.runtime.chat.puppet import Puppet, thinking
from tests.server.harness import PATIENCE, serving
from tests.server.toy_models import write_scripted


@pytest.fixture
def model(tmp_path):
    return write_scripted(tmp_path / "m", context_limit=1_000_000)


@pytest.fixture
def pipe(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_each_turn_has_the_history_until_it_is_cleared(ssmrt, model, pipe, monkeypatch):
    chats, submit = [], Generator.submit

    def record(generator, chat, sampling):
        chats.append([message["content"] for message in chat.messages])
        return submit(generator, chat, sampling)

    monkeypatch.setattr(Generator, "submit", record)
    pipe("\ufeffs\r\n\nh\n/clear\ne\n/exit\ns\n".encode())
    assert ssmrt("chat", model, "--system", "Be brief") == (0, "ok END!x\n<b>\n😀\n", "")
    assert chats == [["Be brief", "s"], ["Be brief", "s", "ok END!x", "h"], ["Be brief", "e"]]


def test_reasoning_is_kept_out_of_the_answer(ssmrt, pipe, tmp_path):
    puppet = Puppet(tmp_path / "m", {"Why": thinking("Let me see.", "Because.")})
    pipe(b"Why")
    with puppet.in_place_of_the_model():
        status, out, err = ssmrt("chat", puppet.folder)
    assert (status, out, err.strip()) == (0, "Because.\n", "Let me see.")


def test_a_served_model_chats_too_and_a_cut_reply_is_noted(ssmrt, model, pipe):
    pipe(b"s\na")
    with serving({"m": model}) as server:
        status, out, err = ssmrt("chat", f"{server.url}/m", "--max-tokens", 6)
    assert (status, out, "--max-tokens" in err) == (0, "ok END!x\naaaaaa\n", True)


def test_a_model_with_no_template_is_refused_before_any_typing(ssmrt, tmp_path):
    status, _, err = ssmrt("chat", write_scripted(tmp_path / "m", chat_template=None))
    assert (status, "ssmrt generate" in err) == (2, True)


def test_at_a_terminal_ctrl_c_and_errors_end_only_the_reply(model):
    keyboard, terminal = pty.openpty()
    program = "from ssmrt.cli.main import main; main()"
    command = [sys.executable, "-c", program, "chat", model, "--max-tokens", "900000"]
    chat = subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal)

    def read_until(*texts):
        screen = b""
        for text in map(str.encode, texts):
            while text not in screen:
                assert select.select([keyboard], [], [], PATIENCE)[0], screen
                screen += os.read(keyboard, 4096)
            screen = screen.partition(text)[2]

    try:
        read_until("> ")
        os.write(keyboard, b"a\n")
        read_until("aaaa")
        chat.send_signal(signal.SIGINT)
        read_until("> ")
        os.write(keyboard, b"#\n")
        read_until("error: ", "> ")
        os.write(keyboard, b"n\n")  # its reply is a control character
        read_until("\N{REPLACEMENT CHARACTER}", "> ")
        os.write(keyboard, b"\x04")
        assert chat.wait(PATIENCE) == 0
    finally:
        chat.kill()
        os.close(keyboard)
        os.close(terminal)
