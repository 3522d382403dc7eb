"""Finding the line of the user's model behind something that happened deep inside PyTorch."""

import linecache
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import CodeType

import onnx_ir as ir
import torch

_LIBRARIES = ("torch", "einops", "sympy", "onnxscript", "onnx_ir", "numpy")
_OURS = ("ssmrt.export", "ssmrt.custom_ops")
_PASSING_ON = ("__torch_function__", "__call__", "record")
_FRAME = re.compile(r'File "(.+)", line (\d+)')


@dataclass(frozen=True)
class SourceLine:
    file: str
    number: int

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.number).strip()
        return f"{self.file}:{self.number}" + (f" (`{code}`)" if code else "")


def at(line: SourceLine | None) -> str:
    """The words that place a message, if its line is known."""
    return f" at {line}" if line else ""


def raising_line(error: BaseException) -> SourceLine | None:
    """The innermost line of the model in the traceback of `error`."""
    frames = traceback.walk_tb(error.__traceback__)
    return _innermost((frame.f_code.co_filename, number) for frame, number in frames)


def is_raised_by_us(error: BaseException) -> bool:
    """Whether `error` arose in code that we put in the model's place, or in a translation of ours.

    Code that merely passes the model's own calls on does not count, nor does the tracer's.
    """
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    for code in reversed(codes):
        path = Path(os.path.realpath(code.co_filename))
        if _is_model_code(code.co_filename):
            return False
        is_ours = any(path.is_relative_to(folder) for folder in _folders(_OURS))
        if is_ours and code.co_name not in _PASSING_ON and path.name != "trace.py":
            return True
    return False


def running_line(entry: CodeType) -> SourceLine | None:
    """The line of the model that is being traced now, somewhere below a call of `entry`."""
    frames = []
    for frame, number in traceback.walk_stack(None):
        if frame.f_code is entry:
            break
        frames.append((frame.f_code.co_filename, number))
    # While a captured graph is traced again, only the graph remembers where it came from.
    replayed = torch.fx.traceback.get_current_meta().get("stack_trace")
    return _innermost(reversed(frames)) or _recorded(replayed)


def node_line(node: torch.fx.Node | ir.Node) -> SourceLine | None:
    """The line of the model that made `node`."""
    return _recorded(node.meta.get("stack_trace"))


def keep_line(node: ir.Node) -> None:
    """Move the stack that torch.onnx would write to the file to where `node_line` reads it."""
    node.meta.setdefault("stack_trace", node.metadata_props.get("pkg.torch.onnx.stack_trace"))


def _recorded(stack: str | None) -> SourceLine | None:
    return _innermost((file, int(number)) for file, number in _FRAME.findall(stack or ""))


def _innermost(frames: Iterable[tuple[str, int]]) -> SourceLine | None:
    lines = [SourceLine(file, number) for file, number in frames if _is_model_code(file)]
    return lines[-1] if lines else None


@cache
def _is_model_code(file: str) -> bool:
    path = Path(os.path.realpath(file))
    in_standard_library = path.is_relative_to(os.path.realpath(sysconfig.get_path("stdlib")))
    if file.startswith("<") or (in_standard_library and "site-packages" not in path.parts):
        return False
    return not any(path.is_relative_to(folder) for folder in _folders(_LIBRARIES + _OURS))


@cache
def _folders(packages: tuple[str, ...]) -> list[Path]:
    specs = map(find_spec, packages)
    return [Path(spec.origin).resolve().parent for spec in specs if spec and spec.origin]
