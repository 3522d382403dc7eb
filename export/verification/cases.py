"""Inputs other than the example, with what PyTorch makes of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ssmrt.export.module.call import Call
from ssmrt.export.module.dimensions import Axis, Dimension, resized
from ssmrt.export.verification.reference import RejectedError, run_pytorch
from ssmrt.runtime.types.tensors import Array

Sizes = Mapping[Dimension, int]

# Each takes the example's size and the dimension's position, so that equal sizes come apart.
_OTHER_SIZES: tuple[Callable[[int, int], int], ...] = (
    lambda size, position: size + 1 + 2 * position,  # breaks what was divisible
    lambda size, position: 2 * size if position % 2 or size < 4 else size // 2,  # keeps it so
    lambda size, position: 1,
)


@dataclass(frozen=True)
class Case:
    label: str
    sizes: Sizes
    call: Call
    expected: list[Array]


def other_cases(module: nn.Module, example: Call, axes: Sequence[Axis]) -> Iterator[Case]:
    """Fresh values at the example's sizes, then at the other sizes that PyTorch accepts."""
    dimensions = list(dict.fromkeys(axis.dimension for axis in axes))
    tried: list[Sizes] = []

    def attempt(sizes: Sizes) -> Case | None:
        sizes = {d: size for d, size in sizes.items() if size != d.example}
        if sizes in tried:
            return None
        tried.append(sizes)
        return fresh_case(module, example, axes, sizes)

    if case := attempt({}):
        yield case
    for choose in _OTHER_SIZES:
        sizes = {d: _allowed(d, choose(d.example, place)) for place, d in enumerate(dimensions)}
        if case := attempt(sizes):
            yield case
            continue
        alone = [case for d, size in sizes.items() if (case := attempt({d: size}))]
        yield from alone
        # Those that cannot move alone may be one size under two names, as a mask's length is.
        tied = [d for d in dimensions if not any(d in case.sizes for case in alone)]
        if case := attempt({d: _allowed(d, choose(d.example, 0)) for d in tied}):
            yield case


def _allowed(dimension: Dimension, size: int) -> int:
    return min(max(size, dimension.minimum), dimension.maximum)


def fresh_case(module: nn.Module, example: Call, axes: Sequence[Axis], sizes: Sizes) -> Case | None:
    label = ", ".join(f"{d.name}={size}" for d, size in sizes.items()) or "fresh values"
    repeated = resized(example, axes, sizes)
    # Integers may be lengths or indices with rules of their own, so the second try keeps them.
    for call in (refreshed(repeated, integers=True), refreshed(repeated, integers=False)):
        try:
            expected = run_pytorch(module, call)
        except RejectedError:
            continue
        if not any(out.size and out.dtype.kind == "f" and np.isnan(out).all() for out in expected):
            return Case(label, sizes, call, expected)
        if all(tensor.is_floating_point() for tensor in call.tensors):
            break
    return None


def refreshed(call: Call, *, integers: bool) -> Call:
    """`call` with values drawn from its own, which keeps ids, masks and ranges valid."""
    generator = torch.Generator().manual_seed(sum(tensor.numel() for tensor in call.tensors))

    def draw(tensor: Tensor) -> Tensor:
        if not tensor.numel() or not (integers or tensor.is_floating_point()):
            return tensor
        values = tensor.flatten()
        if tensor.is_floating_point() and (values == values[0]).all():  # zeros or ones prove little
            return tensor + torch.randn(tensor.shape, generator=generator).to(tensor.dtype) / 2
        return values[torch.randint(len(values), tensor.shape, generator=generator)]

    return call.map(draw)
