"""From the hidden state of each token to one vector."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
"""The names are those of sentence-transformers."""


class Pooler(nn.Module):
    """Joins the vectors of `modes`, and then applies `layers`."""

    def __init__(self, modes: Sequence[Pooling], layers: Sequence[nn.Module] = ()) -> None:
        super().__init__()
        self.modes = tuple(modes)
        self.layers = nn.Sequential(*layers)

    def forward(self, hidden: Tensor, mask: Tensor | None) -> Tensor:
        """hidden: (batch, length, width). mask: (batch, length), with 0 for padding."""
        real = torch.ones_like(hidden[..., 0], dtype=torch.bool) if mask is None else mask != 0
        vectors = [pool(hidden, real, mode) for mode in self.modes]
        pooled: Tensor = self.layers(torch.cat(vectors, -1))
        return pooled


def pool(hidden: Tensor, real: Tensor, mode: Pooling) -> Tensor:
    """Every mode but one is a weighted sum, which one matrix product does in a single pass."""
    hidden = hidden.float()
    if mode == "max":
        return hidden.masked_fill(~real[..., None], torch.finfo(hidden.dtype).min).amax(1)
    weights = real.float()
    if mode not in ("mean", "mean_sqrt_len_tokens"):
        place = weights.cumsum(1)
        last = weights.sum(1, keepdim=True)
        weights = weights * {"cls": place == 1, "lasttoken": place == last}.get(mode, place)
    total = weights.sum(1, keepdim=True).clamp(min=1)
    weights = weights / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
    return (weights[:, None] @ hidden)[:, 0]


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=-1)


class Truncate(nn.Module):
    def __init__(self, dimensions: int) -> None:
        super().__init__()
        self.dimensions = dimensions

    def forward(self, x: Tensor) -> Tensor:
        return x[:, : self.dimensions]
