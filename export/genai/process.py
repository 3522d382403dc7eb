"""Running onnxruntime-genai in a process of its own.

Its tokenizer crashes on some patterns, and it never unloads the library of a folder that it opens.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from ssmrt.export.errors import ExportError, first_line
from ssmrt.export.genai.config import CONFIG_FILE

_WORKER = Path(__file__).with_name("worker.py")
_CONFIG_WITHOUT_MODEL = json.dumps({"model": {"type": "decoder", "context_length": 1}})


class GenaiError(ExportError):
    """genai failed or crashed. The message is its own."""


@dataclass(frozen=True)
class Difference:
    """What genai makes of an input, and what it should. A dict holds genai's error."""

    given: str
    actual: object
    expected: object

    def describe(self, subject: str) -> str:
        if isinstance(self.actual, dict):
            error = first_line(GenaiError(self.actual["error"]))
            return f"onnxruntime-genai's {subject} fails on {self.given} ({error})"
        actual, expected = _where_they_part(self.actual, self.expected)
        return (
            f"for {self.given}, onnxruntime-genai's {subject} gives {actual} where the "
            f"checkpoint's gives {expected}"
        )


def _where_they_part(*results: Any) -> list[str]:
    """Excerpts of texts or of lists of ids, from shortly before the first difference."""
    agreed = takewhile(lambda pair: pair[0] == pair[1], zip(*results, strict=False))
    length = 40 if isinstance(results[0], str) else 8
    first = max(0, len(list(agreed)) - length // 4)
    return [
        f"{'...' * (first > 0)}{result[first : first + length]!a}"
        + "..." * (first + length < len(result))
        for result in results
    ]


def require_genai() -> None:
    if importlib.util.find_spec("onnxruntime_genai") is None:
        raise ExportError(
            "the format genai is checked with onnxruntime-genai; install ssmrt's [genai] extra"
        )


def ask(question: str, folder: Path, **arguments: object) -> list[Any]:
    """Calls the function `question` of worker.py."""
    done = subprocess.run(
        [sys.executable, "-P", _WORKER, question],
        input=json.dumps({"folder": str(folder), **arguments}),
        env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise GenaiError(last_line or f"it crashed with status {done.returncode}")
    answers: list[Any] = json.loads(done.stdout)
    return answers


def ask_tokenizer(question: str, files: Mapping[str, bytes], **arguments: object) -> list[Any]:
    """`files` are the tokenizer's, by name."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG_FILE).write_text(_CONFIG_WITHOUT_MODEL)
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        return ask(question, Path(folder), **arguments)
