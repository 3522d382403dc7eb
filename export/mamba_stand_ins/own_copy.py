"""Importing the mamba_ssm that Python would find, with stand-ins for its kernels alone.

Research repositories vendor or install a fork, whose classes may keep upstream's names and
parameters and still compute something else.
"""

import importlib
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ExtensionFileLoader, ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType

from ssmrt.export.errors import first_line
from ssmrt.export.mamba_stand_ins.kernels import replacement
from ssmrt.export.mamba_stand_ins.missing import Missing, is_asked_by_the_model, missing_attribute
from ssmrt.export.mamba_stand_ins.packages import PACKAGES, ROOTS

_PARENTS = frozenset(name.rpartition(".")[0] for name in PACKAGES)
# These hold none of a model's maths, and old copies import names that transformers has dropped.
_PLUMBING = ("mamba_ssm.utils.", "mamba_ssm.distributed.")
_CLASS = re.compile(rb"^\s*class \w+\(", re.MULTILINE)


class Finder(MetaPathFinder):
    """Finds each module in the user's own copy, and among the stand-ins if it is not there."""

    def __init__(self, own_copy: bool, imported: Mapping[str, ModuleType]) -> None:
        """A package that was `imported` before is read again from there, whatever the path is."""
        self._own_copy = own_copy
        self._folders = {
            name: [str(Path(folder).parent) for folder in vars(module).get("__path__", ())]
            for name, module in imported.items()
            if name in ROOTS
        }

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in ROOTS:
            return None
        path = self._folders.get(name) or path
        spec = _found_by_others(name, path) if self._own_copy else None
        if spec is None or isinstance(spec.loader, ExtensionFileLoader) or _is_no_copy(spec):
            return _stand_in_spec(name) if _can_be_filled_in(name) else _missing_spec(name)
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _OwnLoader(spec.loader.name, spec.loader.path)
        return spec


def _found_by_others(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    others = (finder for finder in sys.meta_path if not isinstance(finder, Finder))
    return next(filter(None, (finder.find_spec(name, path) for finder in others)), None)


def _is_no_copy(spec: ModuleSpec) -> bool:
    """Python takes any folder for a package, such as one with a kernel's C++ sources."""
    if spec.origin is not None or "." in spec.name:
        return False
    folders = spec.submodule_search_locations or ()
    return not any(any(Path(folder).rglob("*.py")) for folder in folders) or "_cuda" in spec.name


def _can_be_filled_in(name: str) -> bool:
    """Our language model builds our own layers, so it has no place in a copy that has its own."""
    has_own_layers = "mamba_ssm" in sys.modules and not _is_stand_in("mamba_ssm")
    return name in PACKAGES and not (has_own_layers and name.startswith("mamba_ssm.models"))


def _is_stand_in(name: str) -> bool:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return spec is not None and isinstance(spec.loader, _StandInLoader)


def _missing_spec(name: str) -> ModuleSpec | None:
    """Each part of mamba_ssm has a stand-in, so any other name beside them is no part of it."""
    parent = name.rpartition(".")[0]
    if parent == "mamba_ssm" or not _is_stand_in(parent) or not is_asked_by_the_model():
        return None
    return ModuleSpec(name, _MissingLoader(), origin="ssmrt stand-in", is_package=True)


def _stand_in_spec(name: str) -> ModuleSpec:
    return ModuleSpec(name, _StandInLoader(), origin="ssmrt stand-in", is_package=name in _PARENTS)


class _StandInLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(PACKAGES[module.__name__])
        for name in PACKAGES:  # upstream's packages import their submodules
            if name.rpartition(".")[0] == module.__name__:
                importlib.import_module(name)
        vars(module)["__getattr__"] = partial(missing_attribute, module.__name__)


class _MissingLoader(_StandInLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return Missing(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


class _OwnLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        names = vars(module)
        try:
            super().exec_module(module)
        except Exception as error:  # code that expects a GPU fails in many ways without one
            if not self._is_replaceable():
                if self.name in ROOTS:
                    error.add_note(f"stand_ins(own_copy=False) ignores this copy of {self.name}")
                raise
            if not self.name.startswith(_PLUMBING) and ".mamba3." not in self.name:
                warnings.warn(
                    f"{self.path} cannot be imported ({first_line(error)}), so the stand-ins for "
                    "upstream's functions take its place",
                    stacklevel=2,
                )
            if self.name in ROOTS:
                module.__spec__ = _stand_in_spec(self.name)
                module.__path__ = []
            _StandInLoader().exec_module(module)
        names.update({name: new for name, old in names.items() if (new := replacement(old))})

    def _is_replaceable(self) -> bool:
        """Kernels and plumbing are. A whole copy is only if it has no class to be shadowed."""
        if self.name not in ROOTS:
            return self.name in PACKAGES and self.name.startswith(("mamba_ssm.ops.", *_PLUMBING))
        path = Path(self.path)
        files = path.parent.rglob("*.py") if self.is_package(self.name) else [path]
        return not any(_CLASS.search(file.read_bytes()) for file in files)
