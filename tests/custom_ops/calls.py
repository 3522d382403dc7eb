"""One call of an op, its float64 reference result, and the comparison with that."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ssmrt.custom_ops import Op

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16

# The largest error allowed, as a share of the largest expected value.
TOLERANCES = {FP32: 2e-5, FP16: 3e-3, BF16: 2e-2}

STATES = ("angle_state", "state", "k_state", "x_state", "key_pool", "value_pool")


@dataclass(frozen=True, eq=False)
class Call:
    op: Op
    arguments: dict

    @property
    def inputs(self):
        """The tensors that are given, by name, in the op's order."""
        given = self.arguments
        return {name: given[name] for name in self.op.inputs if given.get(name) is not None}

    @property
    def attributes(self):
        given = self.arguments
        return {name: given[name] for name in self.op.attributes if given.get(name) is not None}

    @property
    def dtype(self):
        first = self.arguments[self.op.inputs[0]]
        return first.dtype if first.is_floating_point() else FP32

    @property
    def output_names(self):
        """A state's output has the name of its input."""
        extra = ["sum"] if "residual" in self.inputs else []
        return ["y", *extra, *(name for name in self.op.inputs if name in STATES)]

    def replace(self, **changes):
        return Call(self.op, self.arguments | changes)

    def to(self, dtype):
        """The same call with its activations rounded to `dtype`."""
        if dtype not in self._conversions:
            names = self.op.activations
            rounded = {
                name: x.to(dtype)
                for name, x in self.inputs.items()
                if name in names and x.is_floating_point()
            }
            self._conversions[dtype] = self.replace(**rounded)
        return self._conversions[dtype]

    @functools.cached_property
    def _conversions(self):
        return {self.dtype: self}

    def blank_outputs(self):
        """The shapes and types of the outputs, as tensors without data."""
        defaults = {name: p.default for name, p in self.op.__signature__.parameters.items()}
        inputs = {name: x.to("meta") for name, x in self.inputs.items()}
        outputs = self.op.outputs(**defaults | self.attributes | inputs)
        named = zip(self.output_names, outputs, strict=True)
        return {name: y.to(inputs.get(name, y).dtype) for name, y in named}

    @functools.cached_property
    def expected(self):
        wide = {name: x.double() if x.is_floating_point() else x for name, x in self.inputs.items()}
        return self.named(self.op.reference(**wide, **self.attributes))

    def named(self, results):
        results = (results,) if isinstance(results, Tensor) else results
        return dict(zip(self.output_names, results, strict=True))

    def __repr__(self):
        parts = [
            f"{name}={x.tolist() if x.dtype == torch.int32 and x.numel() < 40 else tuple(x.shape)}"
            for name, x in self.inputs.items()
        ]
        parts += [f"{name}={value!r}" for name, value in self.attributes.items()]
        return f"{self.op.name}({', '.join(parts)})"


def mismatch(name, got, expected, tolerance):
    """Says how output `name` differs from what was expected, or None if it does not."""
    if got.shape != expected.shape:
        return f"{name} has shape {tuple(got.shape)}, not {tuple(expected.shape)}"
    got, expected = got.double(), expected.double()
    error = got - expected
    size = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0.0
    if name == "angle_state":
        error, size = torch.remainder(error + math.pi, math.tau) - math.pi, math.tau
    same = (got == expected) | (got.isnan() & expected.isnan())
    error = error.abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)
    wrong = (error > tolerance * size + 1e-12).nonzero()
    if not len(wrong):
        return None
    worst = tuple(int(i) for i in torch.unravel_index(error.argmax(), error.shape))
    spans = zip(wrong.amin(0).tolist(), wrong.amax(0).tolist(), strict=True)
    return (
        f"{name}{list(got.shape)}: {len(wrong)} of {got.numel()} wrong "
        f"({int((got.isnan() & ~same).sum())} NaN), all within "
        f"[{', '.join(f'{low}:{high + 1}' for low, high in spans)}]; at {worst} got "
        f"{got[worst]:.6g} for {expected[worst]:.6g}, which is "
        f"{error[worst] / (size or 1):.1e} of the largest value (allowed: {tolerance:.0e})"
    )


def assert_close(got, expected, tolerance=TOLERANCES[FP32], name="y"):
    __tracebackhide__ = True
    if problem := mismatch(name, got, expected, tolerance):
        raise AssertionError(problem)
