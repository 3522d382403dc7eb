"""Letting code that assumes Triton and a CUDA device reach its own PyTorch fallback."""

import builtins
import importlib.util
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import NoReturn
from unittest.mock import patch

import torch

# These ask whether Triton exists in order to use it, and remember the answer.
FRAMEWORKS = {
    "accelerate",
    "functorch",
    "kernels",
    "onnxruntime",
    "timm",
    "torch",
    "torchao",
    "transformers",
    "triton",
}


class _Kernel:
    """A kernel, or an autotuner around one. Some code derives its own autotuner."""

    def __init__(self, function: "FunctionType | _Kernel", *_: object, **options: object) -> None:
        self.__name__: str = function.__name__
        self.fn, self.configs = function, options.get("configs", ())

    def __getattr__(self, name: str) -> tuple[()]:
        """Its arguments' names, its hooks and its other settings are all empty."""
        if name.startswith("__"):
            raise AttributeError(name)
        return ()

    def __getitem__(self, grid: object) -> NoReturn:
        raise RuntimeError(
            f"{self.__name__} is a Triton kernel of the model's own, which cannot be exported; "
            "select the model's PyTorch path there, or call the function of mamba_ssm instead"
        )


class _Triton(ModuleType):
    """Stands for any name in Triton while kernels are being defined. They cannot be launched."""

    __version__ = "3.3.0"

    def __getattr__(self, name: str) -> "_Triton":
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "get_current_target":  # how code finds that there is no GPU
            raise RuntimeError("Triton has no active driver")
        return _Triton(f"{self.__name__}.{name}")

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (_Kernel,)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if args and isinstance(args[0], FunctionType | _Kernel):  # used as a decorator
            return _Kernel(args[0], configs=vars(self).get("configs", ()))
        made = _Triton(self.__name__)
        # Code reads a Config's block sizes and num_warps back, to size buffers and prune its list.
        vars(made).update(kwargs, kwargs=args[0] if args else {})
        return made


@contextmanager
def triton_importable() -> Iterator[None]:
    """Where Triton is missing or has no GPU, give a placeholder to the model code that imports it.

    It is never in `sys.modules`, where PyTorch would find it and take it for the real one.
    """
    real_import = builtins.__import__

    def importing(
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        if level == 0 and name.partition(".")[0] == "triton":
            importer = str((globals or {}).get("__name__"))
            if importer.partition(".")[0] not in FRAMEWORKS:
                return _Triton(name if fromlist else "triton")
        return real_import(name, globals, locals, fromlist or (), level)

    is_installed = sys.modules.get("triton") or importlib.util.find_spec("triton")
    if is_installed and torch.cuda.is_available():
        yield
    else:
        with patch.object(builtins, "__import__", importing):
            yield


@contextmanager
def cuda_guards_accepting_cpu() -> Iterator[None]:
    """Make `with torch.cuda.device(x.device):` do nothing for a tensor that is not on a GPU."""
    real_init = torch.cuda.device.__init__

    def init(guard: torch.cuda.device, device: object) -> None:
        elsewhere = isinstance(device, torch.device) and device.type != "cuda"
        real_init(guard, -1 if elsewhere else device)

    with patch.object(torch.cuda.device, "__init__", init):
        yield
