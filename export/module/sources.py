"""Modules that the command line can name: `timm:NAME` and `file.py:function`."""

import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ssmrt.export.dtypes import DType, torch_type
from ssmrt.export.errors import ExportError, InternalError, first_line
from ssmrt.export.io.staging import require_own_or_absent, staged_file
from ssmrt.export.mamba_stand_ins import stand_ins
from ssmrt.export.module.call import Call
from ssmrt.export.module.pipeline import export
from ssmrt.export.module.preparation import as_call
from ssmrt.export.quantization import Quantization
from ssmrt.export.report import Report
from ssmrt.export.tasks.attaching import attach_task, summary
from ssmrt.export.tasks.timm_models import import_timm, timm_labels, timm_preprocessing
from ssmrt.export.tracing.source_lines import at, raising_line
from ssmrt.runtime.format.metadata import MODEL_FILE

_TIMM = "timm:"
_FUNCTION = re.compile(r"(?P<file>.+\.py)(?::(?P<name>\w*))?")
_TASK_OPTIONS = (
    "preprocessing",
    "tokenizer",
    "tokenizer_revision",
    "labels",
    "activation",
    "output",
)


def is_module_source(source: str) -> bool:
    return source.startswith(_TIMM) or bool(
        _FUNCTION.fullmatch(source) and not Path(source).is_dir()
    )


def export_source(
    source: str,
    path: str | os.PathLike[str],
    *,
    dtype: DType = "fp32",
    quantize: Quantization | None = None,
    tolerance: float | None = None,
    tokenizer: str | None = None,
    tokenizer_revision: str | None = None,
) -> Report:
    """Export to `path` if it ends in .onnx, and otherwise to model.onnx in the folder `path`."""
    element_type = torch_type(dtype)
    target = Path(path)
    if target.suffix != ".onnx":
        target /= MODEL_FILE
        require_own_or_absent(target)

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(element_type) if tensor.is_floating_point() else tensor

    with _built(source) as (module, args, options):
        call = as_call(module, args, options.pop("kwargs", None)).map(convert)
        module._apply(convert)  # `module.to` would also make complex weights real
        flags: dict[str, object] = {"quantize": quantize, "tolerance": tolerance}
        flags |= {"tokenizer": tokenizer, "tokenizer_revision": tokenizer_revision}
        options |= {name: value for name, value in flags.items() if value is not None}
        is_sized = {"dynamic_shapes", "dynamic_axes"} & options.keys()
        write = _export if is_sized else _export_as_free_as_possible
        if not (task := {name: options.pop(name) for name in _TASK_OPTIONS if name in options}):
            return write(module, call, target, options)
        with staged_file(target) as draft:
            report = write(module, call, draft, options)
            note = summary(attach_task(draft, **task))
        return replace(report, path=target, notes=(note, *report.notes))


def _export(module: nn.Module, call: Call, target: Path, options: Mapping[str, Any]) -> Report:
    args = call.args if call.kwargs else (*call.args, {})
    try:
        return export(module, args, target, kwargs=call.kwargs, **options)
    except TypeError as error:
        raise ExportError(f"{error}; return only options that export takes") from None


def _export_as_free_as_possible(
    module: nn.Module, call: Call, target: Path, options: Mapping[str, Any]
) -> Report:
    """Free every size that the model lets go of; if that fails, the batch alone, and then none.

    A fault of our own is an error, and never a reason to fix a size.
    """
    notes: tuple[str, ...] = ()
    for leading in (None, 1):
        shapes = torch.export.ShapesCollection()
        for tensor in call.tensors:
            free = dict.fromkeys(range(tensor.dim())[:leading], torch.export.Dim.AUTO)
            # PyTorch is quick to fix a size of one that it is not told to keep.
            is_lone_item = (
                tensor.dim() > 1 and len(tensor) == 1 and call.tensors[0].shape[:1] == (1,)
            )
            shapes[tensor] = {**free, 0: "batch"} if is_lone_item else free
        try:
            report = _export(module, call, target, {**options, "dynamic_shapes": shapes})
            break
        except InternalError:
            raise
        except ExportError as error:
            notes = (f"some sizes are fixed at the example's, because with them free: {error}",)
    else:
        report = _export(module, call, target, options)
    return replace(report, notes=report.notes + notes)


@contextmanager
def _built(source: str) -> Iterator[tuple[nn.Module, Any, dict[str, Any]]]:
    """The module, its example and further options of `export`. A model may import as it runs."""
    if source.startswith(_TIMM):
        module, image, described = _from_timm(source.removeprefix(_TIMM))
        yield module, (image,), described
        return
    match = _FUNCTION.fullmatch(source)
    if not match or not match["name"]:
        raise ExportError(f"{source} names no function; write file.py:function or timm:NAME")
    file = Path(match["file"]).expanduser()
    if not file.is_file():
        raise ExportError(f"there is no file {file}; check the path")
    with stand_ins(), _imported(file) as names:
        function = names.get(match["name"])
        if not callable(function):
            raise ExportError(f"{file} has no function {match['name']!r}; name one that it has")
        with _users_code(source):
            result = function()
        match result:
            case (nn.Module() as module, args):
                yield module, args, {}
            case (nn.Module() as module, args, Mapping() as options):
                yield module, args, dict(options)
            case _:
                raise ExportError(
                    f"{source} returned a {type(result).__name__}; make it return "
                    "(module, example_args), or those and a dict of export's options"
                )


@contextmanager
def _imported(file: Path) -> Iterator[Mapping[str, object]]:
    """The file's names. It can import its neighbours and what the current folder holds."""
    name = file.stem if file.stem not in sys.modules else f"{file.stem}_to_export"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    script = sys.modules[name] = importlib.util.module_from_spec(spec)
    folders = [str(file.resolve().parent), str(Path.cwd())]
    sys.path[:0] = folders
    try:
        with _users_code(str(file)):
            spec.loader.exec_module(script)
        yield vars(script)
    finally:
        sys.modules.pop(name, None)
        for folder in folders:
            with suppress(ValueError):
                sys.path.remove(folder)


@contextmanager
def _users_code(what: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # it may raise anything, or parse our command line
        raise ExportError(
            f"{what} raised {type(error).__name__}{at(raising_line(error))}: {first_line(error)}; "
            "make it run on a CPU"
        ) from error


def _from_timm(name: str) -> tuple[nn.Module, Tensor, dict[str, Any]]:
    timm = import_timm()
    try:
        module = timm.create_model(name, pretrained=True)
    except Exception as error:  # an unknown name, or whatever the hub's client raises
        raise ExportError(
            f"timm cannot load {name!r} with its trained weights: {first_line(error)}; check the "
            "name and the network, or build the model in a file.py:function"
        ) from error
    options: dict[str, Any] = {"input_names": ["x"], "dynamic_shapes": [{0: "batch"}]}
    if preprocessing := timm_preprocessing(module.pretrained_cfg):
        options |= {"preprocessing": preprocessing, "labels": timm_labels(module)}
    shape = (2, *module.pretrained_cfg["input_size"])
    return module, torch.randn(shape, generator=torch.Generator().manual_seed(0)), options
