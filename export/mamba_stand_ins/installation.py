"""Putting the stand-ins where `import` finds them, and taking them away again."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import get_args

from ssmrt.export.mamba_stand_ins.mamba3 import DECAY
from ssmrt.export.mamba_stand_ins.own_copy import Finder
from ssmrt.export.mamba_stand_ins.packages import ROOTS
from ssmrt.export.mamba_stand_ins.without_gpu import cuda_guards_accepting_cpu, triton_importable
from ssmrt.models.config import Mamba3Decay


@contextmanager
def stand_ins(*, mamba3_decay: Mamba3Decay | None = None, own_copy: bool = True) -> Iterator[None]:
    """Make mamba_ssm, causal_conv1d, selective_scan_cuda and fla's delta layers run on ssmrt's ops.

    Import and build the model inside the block, which needs neither CUDA nor Triton. Leaving it
    puts back what `sys.modules` held under those names; the model goes on working.

    Args:
        mamba3_decay: how the stand-in for `Mamba3` makes A positive: "softplus" as up to mamba_ssm
            2.3.2.post1, or "heavy_tail" as after it. Weights do not show which, so a layer that is
            built without this choice warns that it assumes the second.
        own_copy: use the classes of an installed or vendored copy, over the stand-in kernels. With
            False, such a copy is ignored.
    """
    if mamba3_decay not in (None, *get_args(Mamba3Decay)):
        raise ValueError(
            f"mamba3_decay {mamba3_decay!r} is not known; use one of {get_args(Mamba3Decay)}"
        )
    with ExitStack() as undo:
        undo.callback(DECAY.reset, DECAY.set(mamba3_decay or DECAY.get()))
        displaced = _take_out()
        undo.callback(sys.modules.update, displaced)
        undo.callback(_take_out)
        sys.meta_path.insert(0, finder := Finder(own_copy, displaced))
        undo.callback(sys.meta_path.remove, finder)
        with triton_importable(), cuda_guards_accepting_cpu():
            yield


def _take_out() -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in ROOTS]
    return {name: sys.modules.pop(name) for name in names}
