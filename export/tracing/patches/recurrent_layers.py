"""Keeping the length of an LSTM or a GRU free, as speech models have them beside their scans."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn


@contextmanager
def recurrent_layers_as_loops(module: nn.Module) -> Iterator[None]:
    """torch.onnx does this for the first of its two traces; the second then fixes the length."""
    with ExitStack() as stack:
        if any(isinstance(part, nn.LSTM | nn.GRU) for part in module.modules()):
            from torch.export import _patches

            stack.enter_context(_patches.register_lstm_while_loop_decomposition())
            stack.enter_context(_patches.register_gru_while_loop_decomposition())
            for op in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
                op._dispatch_cache.clear()
                stack.callback(op._dispatch_cache.clear)
        yield
