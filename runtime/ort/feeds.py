"""Checking a caller's inputs against what a model declares, before anything runs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ssmrt.runtime.errors import InputError, printable
from ssmrt.runtime.format.conditions import Condition
from ssmrt.runtime.format.model_file import BFLOAT16
from ssmrt.runtime.types.tensors import Array, StateSpec, TensorSpec

_NAMES_SHOWN = 8


def find_states(
    inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> tuple[StateSpec, ...]:
    """The inputs `past.<name>` that have an output `present.<name>`."""
    presents = {spec.name for spec in outputs}
    states = (
        StateSpec(spec.name.removeprefix("past."), spec.dtype, spec.shape[1:])
        for spec in inputs
        if spec.name.startswith("past.") and spec.dtype is not None and spec.shape
    )
    return tuple(state for state in states if state.present in presents)


def check_names(given: Sequence[str], specs: Sequence[TensorSpec], kind: str) -> None:
    known = [spec.name for spec in specs]
    if unknown := set(given).difference(known):
        raise InputError(
            f"the model has no {kind} {min(map(str, unknown))!r:.80}; it has {list_names(known)}"
        )


def list_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more or "none"


def conform(spec: TensorSpec, value: ArrayLike) -> Array:
    """`value` as a contiguous array of the declared type, if that changes only its precision."""
    assert spec.dtype is not None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"input '{spec.name}' is not an array: {reason:.200}") from None
    check_shape(spec, array.shape)
    if array.dtype != spec.dtype:
        array = _convert(spec.name, array, spec.dtype, is_literal=not hasattr(value, "dtype"))
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def check_shape(spec: TensorSpec, shape: tuple[int, ...]) -> None:
    if spec.shape is not None and (
        len(shape) != len(spec.shape)
        or any(isinstance(d, int) and d != n for d, n in zip(spec.shape, shape, strict=True))
    ):
        raise InputError(f"input '{spec.name}' has shape {shape}; the model takes {spec}")


def _kind(dtype: np.dtype[Any]) -> str:
    return "f" if dtype == BFLOAT16 else {"u": "i", "U": "O"}.get(dtype.kind, dtype.kind)


def _convert(name: str, array: Array, dtype: np.dtype[Any], is_literal: bool) -> Array:
    kinds = _kind(array.dtype) + _kind(dtype)
    if kinds[0] != kinds[1] and not (is_literal and (kinds == "if" or array.size == 0)):
        raise InputError(
            f"input '{name}' is {array.dtype.name} and the model takes {dtype.name}; convert it"
        )
    if kinds == "ii" and array.size:
        bounds = np.iinfo(dtype)
        if int(array.min()) < bounds.min or int(array.max()) > bounds.max:
            raise InputError(f"input '{name}' holds values that do not fit in {dtype.name}")
    with np.errstate(over="raise"):
        try:
            return array.astype(dtype)
        except FloatingPointError:
            raise InputError(f"input '{name}' holds values too large for {dtype.name}") from None


def named_sizes(
    specs: Sequence[TensorSpec], feeds: Mapping[str, Array], *, must_agree: bool
) -> dict[str, int]:
    """The size that each named dimension has in `feeds`."""
    sizes: dict[str, int] = {}
    sources: dict[str, str] = {}
    for spec in specs:
        if spec.name not in feeds or spec.shape is None:
            continue
        for dimension, size in zip(spec.shape, feeds[spec.name].shape, strict=True):
            if not isinstance(dimension, str):
                continue
            sources.setdefault(dimension, spec.name)
            if sizes.setdefault(dimension, size) != size and must_agree:
                raise InputError(
                    f"dimension '{dimension}' is {sizes[dimension]} in '{sources[dimension]}' and "
                    f"{size} in '{spec.name}'; they must agree"
                )
    return sizes


def check_conditions(conditions: Sequence[Condition], feeds: Mapping[str, Array]) -> None:
    """Refuses sizes for which the graph would be wrong."""
    if not conditions:
        return
    shapes = {name: getattr(feed, "shape", ()) for name, feed in feeds.items()}
    for condition in conditions:
        if not condition.holds(shapes):
            found = " and ".join(
                f"{size} is {shapes[size.input][size.axis]}" for size in condition.sizes
            )
            needs = printable(f"{found}, but the model needs {condition}", most=600)
            raise InputError(f"{needs}; give other sizes, or export the model for these")


def zero_state(spec: TensorSpec, inputs: Sequence[TensorSpec], feeds: Mapping[str, Array]) -> Array:
    """The start of a stream for the `past` input `spec`, sized to the other inputs."""
    assert spec.shape is not None
    sizes = named_sizes(inputs, feeds, must_agree=False)
    batch = next((a.shape[0] for a in feeds.values() if getattr(a, "shape", ())), 1)
    shape = []
    for axis, dimension in enumerate(spec.shape):
        size = sizes.get(dimension) if isinstance(dimension, str) else dimension
        if size is None and axis > 0:
            raise InputError(f"input '{spec.name}' is missing, and {spec} does not fix its size")
        shape.append(batch if size is None else size)
    return np.zeros(shape, spec.dtype)
