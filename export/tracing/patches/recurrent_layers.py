"""Keeping the length of an LSTM or a GRU free, as speech models have them beside their scans."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from ssmrt.export.tracing.patches.patch import Patch, patched


@contextmanager
def recurrent_layers_as_loops(module: nn.Module) -> Iterator[None]:
    """torch.onnx does this for the first of its two traces; the second then fixes the length."""
    with ExitStack() as stack:
        if any(isinstance(part, nn.LSTM | nn.GRU) for part in module.modules()):
            from torch.export import _patches

            loops = ("lstm_while_loop_impl", "gru_while_loop_impl")
            shortcuts = [Patch(_patches, n, partial(_shapes, getattr(_patches, n))) for n in loops]
            stack.enter_context(patched(shortcuts))
            stack.enter_context(_patches.register_lstm_while_loop_decomposition())
            stack.enter_context(_patches.register_gru_while_loop_decomposition())
            for op in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
                op._dispatch_cache.clear()
                stack.callback(op._dispatch_cache.clear)
        yield


def _shapes(
    loop: Callable[..., Any], input: Tensor, hx: Tensor | Sequence[Tensor], *options: Any
) -> Any:
    """The layer stays one node, so a trace needs only its results' shapes. Compiling PyTorch's loop
    to find them takes a second for each layer."""
    if not isinstance(input, FakeTensor):
        return loop(input, hx, *options)
    *_, is_bidirectional, is_batch_first = options
    states = [hx] if isinstance(hx, Tensor) else hx
    steps = input.transpose(0, 1) if is_batch_first else input  # the result lies time first
    y = input.new_empty(*steps.shape[:2], states[0].shape[2] * (1 + is_bidirectional))
    return y.transpose(0, 1) if is_batch_first else y, *(h.new_empty(h.shape) for h in states)
