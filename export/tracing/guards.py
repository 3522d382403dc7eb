"""What tracing took for granted about the free sizes, and at which line of the model.

A Python `if`, `range` or `int()` on a size leaves no trace in the graph. PyTorch follows the
example and notes a guard; the graph is known to be right only for sizes that satisfy every guard.
"""

import enum
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import sympy
import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import canonicalize_bool_expr
from torch.utils._sympy.functions import IsNonOverlappingAndDenseIndicator

from ssmrt.export.module.call import result_leaves, tensors_in
from ssmrt.export.sizes.dimensions import Axis
from ssmrt.export.tracing.fingerprint import Fingerprint, fingerprint
from ssmrt.export.tracing.source_lines import SourceLine, node_line, running_line

# The modules that a comparison of sizes passes through on its way to becoming a guard.
_MACHINERY = (
    __name__,
    "torch",
    "torch.fx.experimental.recording",
    "torch.fx.experimental.sym_node",
    "torch.fx.experimental.symbolic_shapes",
)
_RESHAPE_CHECKS = (("torch._prims_common", "infer_size"), ("torch._subclasses.fake_impls", "_view"))
_CONV_BACKEND_CHOICE = ("torch._subclasses.fake_impls", "conv")
_STORAGE_CHECK = ("torch._prims", "_clone_meta")
_OVERLAP_CHECK = ("torch._meta_registrations", "meta_copy_")  # of strides, in every `y[...] = x`


class Origin(enum.Enum):
    MODEL = enum.auto()
    """The model's own Python code took a branch."""
    OP = enum.auto()
    """An assertion or one of PyTorch's ops needs it, or gives another shape without it."""
    RESHAPE = enum.auto()
    """A reshape counted its elements, which it does again whenever the graph runs."""
    LAYOUT = enum.auto()
    """PyTorch chose strides or a backend, which ONNX graphs do not have."""


@dataclass(frozen=True)
class Guard:
    formula: sympy.Basic
    """True of the example. Its symbols are PyTorch's."""
    origin: Origin
    line: SourceLine | None = None


@dataclass
class Guards:
    """Those of one trace, in the order in which they were made."""

    symbols: dict[sympy.Symbol, Axis] = field(default_factory=dict)
    made: dict[sympy.Basic, Guard] = field(default_factory=dict)
    recorded: Fingerprint | None = None
    """Taken only of a trace that branched on a size."""

    def add(self, guard: Guard) -> None:
        """Sizes that come from the values in a tensor are not the inputs' to promise."""
        symbols = guard.formula.free_symbols
        is_new = guard.formula not in self.made or guard.origin is Origin.MODEL
        is_on_strides = guard.formula.has(IsNonOverlappingAndDenseIndicator)
        if is_new and symbols and symbols <= self.symbols.keys() and not is_on_strides:
            self.made[guard.formula] = guard

    def add_squeezes(self, graph: torch.fx.Graph) -> None:
        """PyTorch assumes that `squeeze` keeps a free axis, and notes no guard for that."""
        for node in graph.nodes:
            if getattr(node.target, "overloadpacket", None) is torch.ops.aten.squeeze:
                x, *dims = node.args
                shape = x.meta["val"].shape
                dims = dims[0] if dims and isinstance(dims[0], Sequence) else dims
                for size in [shape[dim] for dim in dims] if dims and shape else shape:
                    if isinstance(size, torch.SymInt):
                        self.add(Guard(sympy.Ne(size.node.expr, 1), Origin.MODEL, node_line(node)))


@contextmanager
def recording(
    module: nn.Module, axes: Sequence[Axis], entry: CodeType, see: Callable[[Guard, Guards], None]
) -> Iterator[Guards]:
    """Collect the guards of a trace of `module` that starts in the function `entry`.

    `see` is shown each one as it is made, and may end the trace with an error.
    """
    guards = Guards()
    environments: list[Any] = []

    def watch(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_dynamo_compiling():
            # torch.onnx retries a failed trace in strict mode: slow, and it reports the first
            # failure anyway.
            raise NotImplementedError("strict tracing is not used")
        tensors = tensors_in((args, kwargs))
        for axis in axes:
            size: object = tensors[axis.input].shape[axis.index]
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                guards.symbols.setdefault(size.node.expr, axis)
                if size.node.shape_env not in environments:
                    environments.append(size.node.shape_env)
                    _listen(size.node.shape_env, guards, entry, see)

    def keep_ops(_module: nn.Module, _args: object, result: object) -> None:
        if any(guard.origin is Origin.MODEL for guard in guards.made.values()):
            guards.recorded = fingerprint(result_leaves(result))

    with (
        module.register_forward_pre_hook(watch, with_kwargs=True, prepend=True),
        module.register_forward_hook(keep_ops),
    ):
        yield guards
    for environment in environments:
        _add_unheard(environment, guards)


def _listen(
    environment: Any, guards: Guards, entry: CodeType, see: Callable[[Guard, Guards], None]
) -> None:
    # PyTorch keeps only the innermost frame of a guard, which is seldom the user's.
    log = environment._log_guard

    def record(prefix: str, formula: sympy.Basic, *args: Any, **kwargs: Any) -> None:
        if "suppressed" not in prefix:
            guard = Guard(formula, _origin(formula, prefix == "eval"), running_line(entry))
            guards.add(guard)
            see(guard, guards)
        log(prefix, formula, *args, **kwargs)

    environment._log_guard = record


def _origin(formula: sympy.Basic, is_branch: bool) -> Origin:
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    depth = next(i for i, f in enumerate(frames) if f.f_globals.get("__name__") not in _MACHINERY)
    if any(frame.f_code is torch._assert.__code__ for frame in frames[:depth]):
        return Origin.OP
    asker = frames[depth]
    module, function = str(asker.f_globals.get("__name__")), asker.f_code.co_name
    if not module.startswith("torch."):
        return Origin.MODEL
    if any(module == where and function.startswith(name) for where, name in _RESHAPE_CHECKS):
        return Origin.RESHAPE
    if (module, function) == _STORAGE_CHECK:
        return Origin.LAYOUT
    # An op that finds two sizes to differ has passed over a shortcut, and taken its general path.
    took_general_path = isinstance(formula, sympy.Ne)
    if is_branch and (
        took_general_path or (module, function) in (_CONV_BACKEND_CHOICE, _OVERLAP_CHECK)
    ):
        return Origin.LAYOUT
    return Origin.OP


def _add_unheard(environment: Any, guards: Guards) -> None:
    """Whatever else PyTorch holds, such as the bounds that a captured program brings."""
    asserts = environment.deferred_runtime_asserts.values()
    heard = set(map(canonicalize_bool_expr, guards.made))  # it holds n - 1 != 1 as n != 2
    for held in (*environment.guards, *(each for group in asserts for each in group)):
        if held.expr not in heard:
            guards.add(Guard(held.expr, Origin.OP))
    for symbol in guards.symbols:
        bounds = environment.var_to_range.get(symbol)
        if bounds is None:
            continue
        own = [formula for formula in guards.made if formula.free_symbols == {symbol}]
        for bound, beyond, relation in ((bounds.lower, -1, sympy.Ge), (bounds.upper, 1, sympy.Le)):
            is_limit = bound.is_Integer and bound + beyond > 0
            if is_limit and all(formula.subs(symbol, bound + beyond) for formula in own):
                guards.add(Guard(relation(symbol, bound), Origin.OP))
