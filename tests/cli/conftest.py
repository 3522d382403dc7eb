import signal
import sys

import pytest

from ssmrt.cli.main import main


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
