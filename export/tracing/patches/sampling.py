"""What PyTorch leaves to chance: random functions, and the order of ties in a sort.

Each random function becomes a formula of uniform or normal noise. In the file, that noise is ONNX's
own, and new at each run. During the check, PyTorch and a copy of the file both read it from one
table, so that a model that samples can be compared like any other.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from ssmrt.export.tracing.corrections.recording import Table, op
from ssmrt.export.tracing.patches.interception import Interceptors

TABLE_SIZE = 65521  # a prime, so that no tensor's rows line up with it
_DRAW_OFFSET = 24989
_LEAST = 2.0**-24
_DRAW = re.compile(r"draw (\d+)")


@cache
def noise_table(is_normal: bool) -> Tensor:
    draw = torch.randn if is_normal else torch.rand
    return draw(TABLE_SIZE, generator=torch.Generator().manual_seed(0), dtype=torch.float32)


def table_start(node: ir.Node) -> int | None:
    """Where in the table the noise of `node` starts, if the node is one of these draws."""
    match = _DRAW.fullmatch(node.doc_string or "")
    return int(match[1]) * _DRAW_OFFSET if match else None


@torch.library.custom_op(
    "ssmrt_export::noise", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
def _noise(like: Tensor, draw: int, is_normal: bool) -> Tensor:
    """`draw` counts the earlier draws of this call of the model."""
    places = (torch.arange(like.numel()) + draw * _DRAW_OFFSET) % TABLE_SIZE
    return noise_table(is_normal)[places].reshape(like.shape)


@_noise.register_fake
def _(like: Tensor, draw: int, is_normal: bool) -> Tensor:
    return like.new_empty(like.shape, dtype=torch.float32)


def _translate(like: ir.Value, draw: int, is_normal: bool) -> Any:
    noise = (op.RandomNormalLike if is_normal else op.RandomUniformLike)(like)
    noise.producer().doc_string = f"draw {draw}"
    return noise


NOISE_TRANSLATIONS: Table = {torch.ops.ssmrt_export.noise.default: _translate}


class _Sampler:
    """The draws of one call of a model. Each method has the arguments of PyTorch's function."""

    def __init__(self, draws: Iterator[int]) -> None:
        self._draws = draws

    def _draw(self, shape: Sequence[Any], is_normal: bool = False) -> Tensor:
        shape = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        like = torch.zeros(tuple(shape), dtype=torch.float32)
        noise: Tensor = _noise(like, next(self._draws), is_normal)
        return noise

    def _exponential(self, shape: Sequence[int]) -> Tensor:
        """Neither zero nor infinite, since its logarithm is Gumbel noise."""
        return -self._draw(shape).clamp(_LEAST, 1 - _LEAST).log()

    def rand(self, *shape: Any, size: Any = None, dtype: Any = None, **_: object) -> Tensor:
        return self._draw(size or shape).to(dtype or torch.get_default_dtype())

    def randn(self, *shape: Any, size: Any = None, dtype: Any = None, **_: object) -> Tensor:
        return self._draw(size or shape, True).to(dtype or torch.get_default_dtype())

    def rand_like(self, input: Tensor, *, dtype: Any = None, **_: object) -> Tensor:
        return self.rand(input.shape, dtype=dtype or input.dtype)

    def randn_like(self, input: Tensor, *, dtype: Any = None, **_: object) -> Tensor:
        return self.randn(input.shape, dtype=dtype or input.dtype)

    def randint(self, *args: Any, size: Any = None, dtype: Any = None, **named: Any) -> Tensor:
        *bounds, shape = args if size is None else (*args, size)
        bounds += [named[name] for name in ("low", "high") if name in named]
        low, high = [0, *bounds][-2:]
        steps = (self._draw(shape) * (high - low)).long().clamp(max=high - low - 1)
        integers: Tensor = low + steps
        return integers.to(dtype or torch.int64)

    def randint_like(self, input: Tensor, *bounds: Any, dtype: Any = None, **named: Any) -> Tensor:
        return self.randint(*bounds, size=input.shape, dtype=dtype or input.dtype, **named)

    def randperm(self, n: int, *, dtype: Any = None, **_: object) -> Tensor:
        return self._draw([n]).argsort(stable=True).to(dtype or torch.int64)

    def normal(self, mean: Any = 0.0, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
        if size is None:
            tensors = torch.broadcast_tensors(*(x for x in (mean, std) if isinstance(x, Tensor)))
            size, options = tensors[0].shape, {"dtype": tensors[0].dtype}
        sample: Tensor = mean + std * self.randn(size, **options)
        return sample

    def bernoulli(self, input: Tensor, p: Any = None) -> Tensor:
        return (self._draw(input.shape) < (input if p is None else p)).to(input.dtype)

    def multinomial(self, input: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
        """Each outcome waits for an exponential time at its own rate, and the first ones win."""
        if not replacement:
            return (input / self._exponential(input.shape)).topk(num_samples).indices
        waits = self._exponential([*input.shape[:-1], num_samples, input.shape[-1]])
        return (input.unsqueeze(-2) / waits).argmax(-1)

    def uniform_(self, x: Tensor, low: float = 0.0, high: float = 1.0, /, **named: Any) -> Tensor:
        low, high = named.get("from", low), named.get("to", high)
        return x.copy_(low + (high - low) * self._draw(x.shape))

    def normal_(self, x: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return x.copy_(self.normal(mean, std, x.shape))

    def bernoulli_(self, x: Tensor, p: Any = 0.5) -> Tensor:
        return x.copy_(self.bernoulli(x, p))

    def exponential_(self, x: Tensor, lambd: float = 1.0) -> Tensor:
        return x.copy_(self._exponential(x.shape) / lambd)

    def gumbel_softmax(
        self, logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 0, dim: int = -1
    ) -> Tensor:
        scores = (logits - self._exponential(logits.shape).log().to(logits.dtype)) / tau
        if not hard:
            return scores.softmax(dim)
        return torch.zeros_like(scores).scatter(dim, scores.argmax(dim, keepdim=True), 1.0)

    def dropout(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor | None:
        return self._drop(input, input.shape, p, inplace) if training else None

    def dropout2d(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor | None:
        channels = [*input.shape[:2], *[1] * (input.dim() - 2)]
        return self._drop(input, channels, p, inplace) if training else None

    def _drop(self, x: Tensor, shape: Sequence[int], p: float, inplace: bool) -> Tensor | None:
        if not 0 < p < 1:
            return None
        scale = (self._draw(shape) >= p).to(x.dtype) / (1 - p)
        return x.mul_(scale) if inplace else x * scale


_FUNCTIONS: dict[Callable[..., Any], str] = {
    getattr(owner, name): name
    for owner in (torch, Tensor)
    for name in vars(_Sampler)
    if not name.startswith(("_", "dropout")) and hasattr(owner, name)
} | {F.gumbel_softmax: "gumbel_softmax", F.dropout: "dropout", F.dropout2d: "dropout2d"}


def _stably(sort: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch may leave equal keys in any order, and on a CPU that depends on the instruction set.
    ONNX keeps their order, so the check asks PyTorch for that one."""

    def intercept(
        input: Tensor, dim: int = -1, descending: bool = False, stable: Any = None
    ) -> Any:
        return sort(input, dim=dim, descending=descending, stable=True)

    return intercept


_SORTS = [getattr(owner, name) for owner in (torch, Tensor) for name in ("sort", "argsort")]


def sampling(draws: Iterator[int] | None = None) -> Interceptors:
    """For one call of a model. One that picks its own generator or seed wants those very numbers,
    which no file can draw, so its functions are left alone and the check refuses it.

    Each draw takes its number from `draws`, so a caller can count them.
    """
    sampler, seed = _Sampler(draws or itertools.count()), torch.initial_seed()

    def if_unseeded(method: Callable[..., Any]) -> Callable[..., Any]:
        def intercept(
            *args: Any, generator: object = None, out: object = None, **kwargs: Any
        ) -> Any:
            types = [kwargs.get("dtype"), *(x.dtype for x in args if isinstance(x, Tensor))]
            is_special = out is not None or any(getattr(t, "is_complex", False) for t in types)
            is_seeded = generator is not None or torch.initial_seed() != seed
            return None if is_special or is_seeded else method(*args, **kwargs)

        return intercept

    samplers = {
        function: if_unseeded(getattr(sampler, name)) for function, name in _FUNCTIONS.items()
    }
    return samplers | {sort: _stably(sort) for sort in _SORTS}
