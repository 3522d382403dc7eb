"""A model's function that runs as ours for the calls on which the two agree."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum, auto
from functools import update_wrapper
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from ssmrt.export.equivalence.trials import TimeAxes, form, trials

Function = Callable[..., Any]


class Verdict(Enum):
    SAME = auto()
    DIFFERENT = auto()
    CANNOT_RUN = auto()
    """The original fails on ordinary inputs on the CPU, as a GPU kernel does."""


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    error: Exception | None = None


class Substitute:
    """Call it like `original`. The comparison is made at the first call of each form.

    A form is the options, the types and the widths, so layers that are alike share one comparison.
    """

    def __init__(self, original: Function, replacement: Function, time_axes: TimeAxes) -> None:
        update_wrapper(self, original, updated=())
        self.original, self.replacement = original, replacement
        self._time_axes = time_axes
        self._ours = inspect.signature(replacement)
        theirs = inspect.signature(original)
        kinds = [parameter.kind for parameter in theirs.parameters.values()]
        self._theirs = self._ours if inspect.Parameter.VAR_POSITIONAL in kinds else theirs
        self._findings: dict[str, Finding] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.instead_of(self.original, *args, **kwargs)

    def instead_of(self, fallback: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Run the replacement if it is the same for this call, and `fallback` if not."""
        arguments = self._arguments(args, kwargs)
        if arguments is None or not self._accepts(arguments):
            return fallback(*args, **kwargs)
        return self.replacement(**arguments)

    def _accepts(self, arguments: Mapping[str, Any]) -> bool:
        return self.compare(arguments).verdict is Verdict.SAME

    def compare(self, arguments: Mapping[str, Any]) -> Finding:
        """`arguments` are the replacement's, by name. Their values are not read."""
        key = form(arguments, self._time_axes)
        if key not in self._findings:
            # The caller may be tracing, under autocast or on our ops' slow references. All of
            # those belong to its thread.
            with ThreadPoolExecutor(1) as thread:
                self._findings[key] = thread.submit(self._compare, arguments).result()
        return self._findings[key]

    def differs_on(self, options: Mapping[str, Any]) -> bool:
        """Whether the two are seen to differ, given those of `options` that both take."""
        known = self._ours.parameters.keys() & self._theirs.parameters.keys()
        arguments = self._arguments((), {k: v for k, v in options.items() if k in known})
        return arguments is not None and self.compare(arguments).verdict is Verdict.DIFFERENT

    def _arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
        """The call by name, with the original's defaults; None if it uses an option of its own."""
        try:
            call = self._theirs.bind(*args, **kwargs)
        except TypeError:
            return None
        call.apply_defaults()
        arguments = {}
        for position, (name, value) in enumerate(call.arguments.items()):
            parameter = self._theirs.parameters[name]
            if parameter.kind is parameter.VAR_KEYWORD:
                arguments.update(value)
            elif position == 0:  # copies of one function call it x, u or hidden_states
                arguments[next(iter(self._ours.parameters))] = value
            elif name in self._ours.parameters or not _is_default(value, parameter.default):
                arguments[name] = value
        try:
            self._ours.bind(**arguments)
        except TypeError:
            return None
        return arguments

    def _run_original(self, arguments: Mapping[str, Any]) -> Any:
        (_, first), *rest = arguments.items()
        parameters = self._theirs.parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        return self.original(first, **{k: v for k, v in rest if takes_any or k in parameters})

    @torch.no_grad()
    def _compare(self, arguments: Mapping[str, Any]) -> Finding:
        for index, trial in enumerate(trials(arguments, self._time_axes)):
            theirs, ours = (tree_map_only(Tensor, torch.clone, trial.arguments) for _ in range(2))
            try:
                expected = self._run_original(theirs)
            except Exception as error:  # noqa: BLE001 - the model's code may raise anything
                return Finding(Verdict.DIFFERENT if index else Verdict.CANNOT_RUN, error)
            try:
                actual = self.replacement(**ours)
            except Exception:  # noqa: BLE001 - however ours rejects the call, theirs takes it
                return Finding(Verdict.DIFFERENT)
            # The arguments count too, since a function may change them.
            if not _agree((actual, ours), (expected, theirs), trial.tolerance):
                return Finding(Verdict.DIFFERENT)
        return Finding(Verdict.SAME)


def _is_default(value: object, default: object) -> bool:
    return value is default or (type(value) in (int, float, str) and value == default)


def _agree(actual: object, expected: object, tolerance: float) -> bool:
    (ours, our_structure), (theirs, their_structure) = tree_flatten(actual), tree_flatten(expected)
    return our_structure == their_structure and all(
        _is_close(a, b, tolerance) if isinstance(a, Tensor) else a is b or a == b
        for a, b in zip(ours, theirs, strict=True)
    )


def _is_close(ours: Tensor, theirs: object, tolerance: float) -> bool:
    """A NaN is close to nothing."""
    if type(theirs) is not Tensor or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    return torch.equal(ours, theirs) or bool(
        torch.dist(ours.double(), theirs.double()) <= tolerance * theirs.double().norm()
    )
