"""The one block that every family's layers are instances of."""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ssmrt.models.attention import Attention
from ssmrt.models.config import (
    BlockConfig,
    Mamba1Config,
    Mamba2Config,
    Mamba3Config,
    NormConfig,
    SideConfig,
)
from ssmrt.models.experts import Experts
from ssmrt.models.layers import Linear, Norm, upcast
from ssmrt.models.mamba1 import Mamba1
from ssmrt.models.mamba2 import Mamba2
from ssmrt.models.mamba3 import Mamba3
from ssmrt.models.mlp import MLP
from ssmrt.models.states import DENSE, Packing, States, StateSpec


class Hidden(NamedTuple):
    """What passes between blocks. The hidden state is `update + residual`.

    The sum is left to the next norm, which does it in the same pass over memory.
    """

    update: Tensor  # in the model's type
    residual: Tensor | None = None  # fp32; None before the first block
    embedded: Tensor | None = None  # the embedded tokens, if any block reads them


class SideTransformer(nn.Module):
    """Zamba2's transformer beside the residual path, with no residual connections of its own."""

    def __init__(
        self, d_model: int, config: SideConfig, norm: NormConfig, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.norm = Norm(2 * d_model, norm)
        self.attention = Attention(2 * d_model, d_model, config.attention, dtype)
        self.mlp_norm = Norm(d_model, norm)
        self.mlp = MLP(d_model, config.mlp, dtype)
        self.out_proj = Linear(d_model, d_model, dtype)

    def state_specs(self) -> list[StateSpec]:
        return self.attention.state_specs()

    def forward(self, x: Tensor, packing: Packing, past: States) -> tuple[Tensor, States]:
        y, present = self.attention(self.norm(x), packing, past)
        return self.out_proj(self.mlp(self.mlp_norm(y))), present


def _mamba(
    d_model: int, config: Mamba1Config | Mamba2Config | Mamba3Config, dtype: torch.dtype
) -> Mamba1 | Mamba2 | Mamba3:
    if isinstance(config, Mamba1Config):
        return Mamba1(d_model, config, dtype)
    if isinstance(config, Mamba2Config):
        return Mamba2(d_model, config, dtype)
    return Mamba3(d_model, config, dtype)


class Block(nn.Module):
    """A norm and the token mixers, then a norm and the MLP or experts. See `BlockConfig`."""

    def __init__(
        self, index: int, d_model: int, config: BlockConfig, norm: NormConfig, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.prefix = f"{index}."
        self.side = SideTransformer(d_model, config.side, norm, dtype) if config.side else None
        self.norm = Norm(d_model, norm) if config.mamba or config.attention else None
        self.mamba = _mamba(d_model, config.mamba, dtype) if config.mamba else None
        self.attention = (
            Attention(d_model, d_model, config.attention, dtype) if config.attention else None
        )
        self.mlp_norm = Norm(d_model, norm) if config.mlp or config.experts else None
        self.mlp = MLP(d_model, config.mlp, dtype) if config.mlp else None
        self.experts = Experts(d_model, config.experts, dtype) if config.experts else None

    def state_specs(self) -> list[StateSpec]:
        return [
            replace(spec, name=self.prefix + spec.name)
            for part in (self.side, self.mamba, self.attention)
            if part is not None
            for spec in part.state_specs()
        ]

    def forward(
        self, hidden: Hidden, packing: Packing = DENSE, past: States | None = None
    ) -> tuple[Hidden, dict[str, Tensor]]:
        """Returns this block's new pools, by full name. `past` may hold other blocks' too."""
        own = {
            name.removeprefix(self.prefix): pool
            for name, pool in (past or {}).items()
            if name.startswith(self.prefix)
        }
        update, residual, embedded = hidden
        present: dict[str, Tensor] = {}
        if self.norm is not None:
            if self.side is None or embedded is None:
                u, residual = self.norm.after_adding(update, residual)
            else:
                residual = upcast(update) if residual is None else upcast(update) + residual
                joined = torch.cat([residual.to(update.dtype), embedded], -1)
                aside, present = self.side(joined, packing, own)
                u, _ = self.norm.after_adding(aside, residual)
            mixers = [mixer for mixer in (self.mamba, self.attention) if mixer is not None]
            outputs = [mixer(u, packing, own) for mixer in mixers]
            update = reduce(torch.add, [y for y, _ in outputs])
            for _, states in outputs:
                present.update(states)
        if self.mlp_norm is not None:
            u, residual = self.mlp_norm.after_adding(update, residual)
            parts = [part for part in (self.mlp, self.experts) if part is not None]
            update = reduce(torch.add, [part(u) for part in parts])
        present = {self.prefix + kind: pool for kind, pool in present.items()}
        return Hidden(update, residual, embedded), present
