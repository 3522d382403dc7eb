"""Putting the stand-ins where `import` finds them, and taking them away again."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import get_args

from ssmrt.export.mamba_stand_ins.mamba3 import DECAY
from ssmrt.export.mamba_stand_ins.packages import PACKAGES, ROOTS
from ssmrt.export.mamba_stand_ins.without_gpu import cuda_guards_accepting_cpu, triton_importable
from ssmrt.models.config import Mamba3Decay


@contextmanager
def stand_ins(*, mamba3_decay: Mamba3Decay = "heavy_tail") -> Iterator[None]:
    """Make mamba_ssm, causal_conv1d and the selective_scan_cuda modules resolve to ssmrt's ops.

    Import and build the model inside the block. The stand-ins win over any installed or vendored
    copy and need neither CUDA nor Triton. Leaving the block puts back what `sys.modules` held
    under those names; the model goes on working.

    Args:
        mamba3_decay: how `Mamba3` layers built in the block make A positive: "softplus" as up to
            mamba_ssm 2.3.2.post1, or "heavy_tail" as after it.
    """
    if mamba3_decay not in get_args(Mamba3Decay):
        raise ValueError(
            f"mamba3_decay {mamba3_decay!r} is not known; use one of {get_args(Mamba3Decay)}"
        )
    displaced, decay = _take_out(), DECAY.set(mamba3_decay)
    try:
        sys.modules.update(_modules())
        with triton_importable(), cuda_guards_accepting_cpu():
            yield
    finally:
        _take_out()
        sys.modules.update(displaced)
        DECAY.reset(decay)


def _take_out() -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in ROOTS]
    return {name: sys.modules.pop(name) for name in names}


def _modules() -> dict[str, ModuleType]:
    """Packages get an empty path, so no import can slip through to a real submodule."""
    modules: dict[str, ModuleType] = {}
    parents = {name.rpartition(".")[0] for name in PACKAGES}
    for name in sorted(PACKAGES):
        spec = ModuleSpec(name, None, origin="ssmrt stand-in")
        spec.submodule_search_locations = [] if name in parents else None
        modules[name] = module_from_spec(spec)
        vars(modules[name]).update(PACKAGES[name])
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, modules[name])
    return modules
