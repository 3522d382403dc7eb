"""What runs in place of a kernel of a real mamba_ssm, causal_conv1d or fla, or of a fork.

A function that runs on the CPU is compared with its stand-in, and stays if it differs. A GPU kernel
cannot be run, so the Python code that its authors put around it has to vouch for it.
"""

import ast
import inspect
import textwrap
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from types import BuiltinFunctionType, FunctionType
from typing import Any, NoReturn

from ssmrt.export.equivalence import Substitute, TimeAxes, Verdict
from ssmrt.export.errors import ExportError
from ssmrt.export.mamba_stand_ins import without_gpu
from ssmrt.export.mamba_stand_ins.packages import PACKAGES

Kernel = Callable[..., object]

STAND_INS: dict[tuple[str, str], Kernel] = {
    (path, name): member
    for path, members in PACKAGES.items()
    if path.startswith(("mamba_ssm.ops.", "fla.", "causal_conv1d", "selective_scan_cuda"))
    or path.endswith("ssd_minimal")
    for name, member in members.items()
    if isinstance(member, FunctionType | partial)
}
_CHANNELS_FIRST: TimeAxes = {
    **dict.fromkeys(("u", "x", "xz", "delta", "B", "C", "z", "seq_idx"), -1),
    **dict.fromkeys(("initial_states", "final_states_out"), None),
}
_CHANNELS_LAST: TimeAxes = {
    **dict.fromkeys(("x", "X", "zxbcdt", "dt", "A", "B", "C", "z", "seq_idx"), 1),
    "initial_states": None,
}
# Upstream's are a single call of an autograd Function, with the arguments as they came.
_THIN = ("norm_fn", "scan_combined")


def replacement(value: Any) -> Kernel | None:
    """What to call instead of `value`, if it is one of the real kernels."""
    # `type`, since isinstance would wake the lazy proxies that some packages keep as globals.
    if type(value) not in (FunctionType, BuiltinFunctionType):
        return None
    stand_in = STAND_INS.get((value.__module__, value.__name__))
    if stand_in is None or type(value) is BuiltinFunctionType:
        return stand_in
    is_compiled = "." not in value.__module__ or value.__module__.endswith("cpp_functions")
    return stand_in if is_compiled and not _is_comparable(stand_in) else _Checked(value, stand_in)


def _is_comparable(stand_in: Kernel) -> bool:
    """The convolution's compiled entry points take a list of arguments that grew with versions."""
    parameters = inspect.signature(stand_in).parameters.values()
    return all(parameter.kind is not parameter.VAR_POSITIONAL for parameter in parameters)


class _Checked(Substitute):
    def __init__(self, original: FunctionType, stand_in: Kernel) -> None:
        super().__init__(original, stand_in, _time_axes(original))
        self._name = f"{original.__module__}.{original.__name__}"
        is_kernel = original.__module__.startswith(("mamba_ssm.ops.", "fla."))
        self._is_on_gpu = is_kernel and "interface" not in original.__module__
        self._is_edited = original.__name__.endswith(_THIN) and _adds_to_its_kernel(original)
        self._twin = _reference_twin(original)

    def _accepts(self, arguments: Mapping[str, Any]) -> bool:
        finding = self.compare(arguments)
        if finding.verdict is not Verdict.CANNOT_RUN:
            return finding.verdict is Verdict.SAME
        if self._is_edited:
            self._refuse("it does more than call its kernel")
        if not self._is_on_gpu and _reached_triton(finding.error):
            self._refuse("it launches a Triton kernel")
        if self._twin and self._twin.differs_on(arguments):
            self._refuse(f"its reference, {self._twin.original.__name__}, gives other results")
        return True

    def _refuse(self, evidence: str) -> NoReturn:
        raise ExportError(
            f"{self._name} needs a GPU, and no stand-in can take its place because {evidence}; "
            "make the model call a PyTorch version of it, which is then exported as it is"
        )


def _time_axes(function: FunctionType) -> TimeAxes:
    if "update" in function.__name__:  # one token, and a state that is as wide as the batch
        return {}
    if "delta_rule" in function.__name__:
        return {**dict.fromkeys(("q", "k", "v", "g", "gk", "beta"), 1), "initial_state": None}
    if "ssd_" in function.__module__ and function.__name__ != "segsum":
        return _CHANNELS_LAST
    return _CHANNELS_FIRST if function.__module__.endswith(("interface", "cuda")) else {}


def _reference_twin(function: FunctionType) -> Substitute | None:
    """A fork that changes a kernel changes the reference against which it tests that kernel."""
    name = function.__name__.removesuffix("_fn").replace("rmsnorm", "rms_norm") + "_ref"
    twin = function.__globals__.get(name)
    twin = twin.original if isinstance(twin, Substitute) else twin
    stand_in = STAND_INS.get((function.__module__, name))
    if type(twin) is not FunctionType or stand_in is None:
        return None
    return Substitute(twin, stand_in, _time_axes(twin))


def _adds_to_its_kernel(function: FunctionType) -> bool:
    """Whether it calls an autograd Function, and computes with the arguments or the result."""
    if "apply" not in function.__code__.co_names:
        return False
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except OSError:
        return False
    body = [node for statement in ast.walk(tree) for node in getattr(statement, "body", ())][1:]
    nodes = [node for statement in body for node in ast.walk(statement)]
    return sum(isinstance(node, ast.Call | ast.BinOp | ast.UnaryOp) for node in nodes) > 1


def _reached_triton(error: BaseException | None) -> bool:
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    files = (str(frame.f_globals.get("__name__")) for frame, _ in frames)
    return any("triton" in file.split(".") or file == without_gpu.__name__ for file in files)
