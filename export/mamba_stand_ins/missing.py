"""Names that have no stand-in. They can be imported, and fail when they are called.

Research code often imports a backward kernel or a second back end that inference never reaches.
"""

import sys
import traceback
from types import ModuleType
from typing import NoReturn

from ssmrt.export.mamba_stand_ins import without_gpu

_IMPORT_MACHINERY = ("importlib", "_frozen_importlib", f"{__package__}.")


class Missing(ModuleType):
    """It may be a module, a function or a class: an import does not say which."""

    def __getattr__(self, name: str) -> "Missing":
        return missing_attribute(self.__name__, name)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        root = self.__name__.partition(".")[0]
        raise NotImplementedError(
            f"{self.__name__} has no stand-in. If it is written in PyTorch, install the {root} "
            "that has it or put that on sys.path; if it is a GPU kernel, make the model call a "
            "PyTorch version of it"
        )

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (type(self.__name__, (), {"__new__": staticmethod(self)}),)

    def __instancecheck__(self, instance: object) -> bool:
        return False


def missing_attribute(module: str, name: str) -> Missing:
    if name.startswith("__") or not is_asked_by_the_model():
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return Missing(f"{module}.{name}")


def is_asked_by_the_model() -> bool:
    """Libraries look for a name in order to learn whether they can use it."""
    files = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    askers = (file for file in files if not file.startswith(_IMPORT_MACHINERY))
    package = next(askers, "").partition(".")[0]
    return package not in without_gpu.FRAMEWORKS and package not in sys.stdlib_module_names
