"""From the arguments that upstream accepts to those that our ops take."""

from collections.abc import Mapping
from functools import reduce
from typing import NoReturn, TypedDict, overload

import torch
from torch import Tensor

Device = torch.device | str | int | None


class Factory(TypedDict):
    device: Device
    dtype: torch.dtype | None


def common_type(*tensors: Tensor | None) -> torch.dtype:
    """Upstream lets activations differ in type; an op takes one, so use the widest."""
    return reduce(torch.promote_types, [t.dtype for t in tensors if t is not None])


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type of small parameters and state beside activations of `dtype`."""
    return torch.promote_types(dtype, torch.float32)


@overload
def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor: ...
@overload
def cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None: ...
def cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def decay_rates(A_log: Tensor) -> Tensor:
    return -cast(A_log, wide(A_log.dtype)).exp()


def refuse_keywords(owner: object, unknown: Mapping[str, object]) -> None:
    if unknown:
        raise TypeError(
            f"{type(owner).__name__} got the unknown keyword {', '.join(map(repr, unknown))}: it "
            "belongs to a fork of mamba_ssm whose maths the stand-ins do not know. Put the "
            "folder that holds that fork's mamba_ssm on sys.path, and its own classes are used"
        )


def refuse_tensor_parallelism(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        "the stand-ins run on one device; build the model with process_group=None and load the "
        "gathered weights"
    )
