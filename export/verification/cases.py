"""Inputs other than the example, with what PyTorch makes of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ssmrt.export.module.call import Call
from ssmrt.export.module.eager import outputs_of
from ssmrt.export.sizes.dimensions import Axis, Dimension, Sizes, resized
from ssmrt.export.sizes.rules import SizeRules
from ssmrt.export.verification.comparison import can_be_checked, norm
from ssmrt.runtime.types.tensors import Array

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
    is_awkward: bool = False
    """Its values are unlike the example's, so the model may well magnify rounding on them."""
    least_norms: Sequence[float] = ()
    """An output that all but vanishes, as a saturated sigmoid does, is measured against these."""


def sized_cases(
    module: nn.Module, example: Call, rules: SizeRules, is_affordable: Callable[[Sizes], bool]
) -> Iterator[Case]:
    """Fresh values at other sizes that both `rules` and PyTorch accept: some near the example's,
    those just inside each enforced rule, and some that break each provisional one."""
    dimensions = rules.dimensions
    tried: list[Sizes] = [{}]

    varied = set[Dimension]()

    def attempt(sizes: Sizes) -> Case | None:
        sizes = {d: size for d, size in sizes.items() if size != d.example}
        if sizes in tried or not rules.allows(sizes) or not is_affordable(sizes):
            return None
        tried.append(sizes)
        if case := fresh_case(module, example, rules.axes, sizes):
            varied.update(d for d, size in sizes.items() if size > 1)
        return case

    for choose in _OTHER_SIZES:
        sizes = {d: rules.nearest(d, choose(d.example, i)) for i, d in enumerate(dimensions)}
        if case := attempt(sizes):
            yield case
            continue
        alone = [case for d, size in sizes.items() if (case := attempt({d: size}))]
        yield from alone
        # Those that cannot move alone may be one size under two names, as a mask's length is.
        tied = [d for d in dimensions if not any(d in case.sizes for case in alone)]
        if case := attempt({d: rules.nearest(d, choose(d.example, 0)) for d in tied}):
            yield case
    # A length that is made into a square may take no size that is near the example's.
    yield from filter(None, [attempt({d: 4 * d.example}) for d in dimensions if d not in varied])
    edges = (inside for rule in rules.enforced for inside, _ in rules.edges(rule))
    witnesses = (rules.witness(rule) or {} for rule in rules.provisional)
    yield from filter(None, map(attempt, (*edges, *witnesses)))


def fresh_case(module: nn.Module, example: Call, axes: Sequence[Axis], sizes: Sizes) -> Case | None:
    """None if PyTorch rejects the sizes."""
    repeated = resized(example, axes, sizes)
    # Integers may be lengths or indices with rules of their own, so the second try keeps them.
    calls = [_refreshed(repeated, integers=True)]
    if not all(tensor.is_floating_point() for tensor in example.tensors):
        calls.append(_refreshed(repeated, integers=False))
    found = None
    for call in calls:
        if (expected := outputs_of(module, call)) is not None:
            found = Case(describe(sizes) or "fresh values", sizes, call, expected)
            if can_be_checked(expected):
                break
    return found


def awkward_cases(module: nn.Module, like: Case) -> Iterator[Case]:
    """Values on which translations tend to go wrong, at the sizes of `like`."""
    generator = torch.Generator().manual_seed(0)

    def halves(x: Tensor) -> Tensor:
        return (torch.randint(-4, 6, x.shape, generator=generator) / 2).to(x.dtype)

    def of_reals(function: Callable[[Tensor], Tensor]) -> Call:
        return like.call.map(lambda x: function(x) if x.is_floating_point() else x)

    def scaled(factor: int) -> Call:
        return of_reals(lambda x: x * factor)

    tensors = like.call.tensors
    # Of each kind, the first call on which PyTorch stays finite is taken, or else the last.
    kinds: dict[str, list[Call]] = {}
    if any(x.is_floating_point() for x in tensors):
        kinds["zeros"] = [of_reals(torch.zeros_like)]
        kinds["ties"] = [of_reals(halves), of_reals(lambda x: halves(x).abs() + 0.5)]
        kinds["large values"] = [scaled(1000), scaled(100), scaled(10)]
    if any(x.dtype.is_signed and not x.is_complex() and not (x < 0).any() for x in tensors):
        kinds["negative values"] = [like.call.map(lambda x: -x if x.dtype.is_signed else x)]
    finite = _count_finite(like.expected)
    least_norms = [norm(output) / 100 for output in like.expected]
    for name, calls in kinds.items():
        for call in calls:
            expected = outputs_of(module, call)
            if expected is not None and _count_finite(expected) >= finite:
                break
        if expected is not None and _count_finite(expected):
            label = f"{name} at {describe(like.sizes)}" if like.sizes else name
            yield Case(label, like.sizes, call, expected, is_awkward=True, least_norms=least_norms)


def describe(sizes: Sizes) -> str:
    return ", ".join(f"{dimension.name}={size}" for dimension, size in sizes.items())


def _count_finite(outputs: Sequence[Array]) -> int:
    return sum(int(np.isfinite(output).sum()) for output in outputs)


def _refreshed(call: Call, *, integers: bool) -> Call:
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
