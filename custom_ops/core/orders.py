"""The orders in which the directional ops meet a grid of tokens. An order is a sum of flags.

A sequence counts as a grid of one row.
"""

import torch
from torch import Tensor

BY_COLUMNS = 1
"""Down each column in turn, and not along each row."""
REVERSED = 2
"""The same way, from its last token to its first."""
MIRRORED = 4
"""The same way on the grid flipped from left to right."""
MOST_DIRECTIONS = 8


def tokens_in_order(x: Tensor, order: int) -> Tensor:
    """The tokens of x: (batch, *grid, channels), numbered row by row, as `order` meets them."""
    grid = torch.arange(x.shape[1:-1].numel(), device=x.device)
    grid = grid.view(x.shape[1] if x.dim() == 4 else 1, x.shape[-2])
    grid = grid.flip(1) if order & MIRRORED else grid
    tokens = (grid.T if order & BY_COLUMNS else grid).flatten()
    return tokens.flip(0) if order & REVERSED else tokens
