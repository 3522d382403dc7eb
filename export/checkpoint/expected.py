"""What PyTorch computes for a sample, on the ops' plain references."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ssmrt.custom_ops import references_only
from ssmrt.export.checkpoint.graph import step
from ssmrt.export.checkpoint.sample import Sample
from ssmrt.export.errors import ExportError
from ssmrt.models import Hidden, LanguageModel


def expected_logits(model: LanguageModel, sample: Sample, *, fp32: bool) -> NDArray[np.float32]:
    """The logits of every step, joined. With `fp32`, a 16-bit model computes in fp32.

    Raises ExportError, naming the block, if a value overflows or is not a number.
    """
    pools = sample.pools(fp32=fp32)
    logits = []
    with (
        torch.no_grad(),
        references_only(),
        Fp32Matmuls(fp32_activations=fp32),
        _watching_blocks(model),
    ):
        for feeds in sample.steps:
            results = step(model, feeds | pools)
            logits.append(results.pop("logits"))
            _require_finite(logits[-1], "the head", model.embedding.dtype)
            pools = {name.replace("present.", "past.", 1): pool for name, pool in results.items()}
    return torch.cat(logits).numpy()


class Fp32Matmuls(TorchFunctionMode):
    """Upcasts one weight matrix at a time, as it is used.

    That keeps memory small, and is far quicker than a 16-bit GEMM on most CPUs. Each result is
    rounded to its input's type. With `fp32_activations` the embedding's output is upcast too, and
    so the whole model computes in fp32.
    """

    def __init__(self, *, fp32_activations: bool) -> None:
        super().__init__()
        self.fp32_activations = fp32_activations

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is F.linear:
            return func(*(None if arg is None else arg.float() for arg in args)).to(args[0].dtype)
        result = func(*args, **(kwargs or {}))
        return result.float() if func is F.embedding and self.fp32_activations else result


@contextmanager
def _watching_blocks(model: LanguageModel) -> Iterator[None]:
    names = {block: f"block {index}" for index, block in enumerate(model.blocks)}

    def watch(block: nn.Module, _: object, output: tuple[Hidden, object]) -> None:
        _require_finite(output[0].update, names[block], model.embedding.dtype)

    with ExitStack() as hooks:
        for block in names:
            hooks.enter_context(block.register_forward_hook(watch))
        yield


def _require_finite(values: Tensor, place: str, dtype: torch.dtype) -> None:
    if values.isfinite().all():
        return
    if dtype == torch.float16:
        raise ExportError(f"fp16 overflows in {place}; export in bf16 or fp32 instead")
    raise ExportError(
        f"in PyTorch, {place} gives values that are not finite, so nothing can be checked; the "
        "checkpoint is damaged or its training diverged, so use another"
    )
