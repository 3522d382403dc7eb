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
from ssmrt.models.gated_delta_net import GatedDeltaNet
from ssmrt.models.layers import Linear, Norm, upcast
from ssmrt.models.mamba1 import Mamba1
from ssmrt.models.mamba2 import Mamba2
from ssmrt.models.mamba3 import Mamba3
from ssmrt.models.mlp import MLP
from ssmrt.models.short_conv import ShortConv
from ssmrt.models.states import DENSE, Packing, States, StateSpec


class Hidden(NamedTuple):
    """What passes between blocks. The hidden state is `update + residual`.

    The sum is left to the next norm, which does it in the same pass over memory.
    """

    update: Tensor  # in the model's type
    residual: Tensor | None = None  # fp32; None before the first block
    embedded: Tensor | None = None  # the embedded tokens, if any block reads them


def _total(update: Tensor, residual: Tensor | None) -> Tensor:
    return upcast(update) if residual is None else upcast(update) + residual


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
        self.prefix, self.post_norm = f"{index}.", config.post_norm
        self.side = SideTransformer(d_model, config.side, norm, dtype) if config.side else None
        has_mixer = config.mamba or config.delta or config.short_conv or config.attention
        self.norm = Norm(d_model, norm) if has_mixer else None
        self.mamba = _mamba(d_model, config.mamba, dtype) if config.mamba else None
        self.delta = GatedDeltaNet(d_model, config.delta, dtype) if config.delta else None
        self.short_conv = (
            ShortConv(d_model, config.short_conv, dtype) if config.short_conv else None
        )
        self.attention = (
            Attention(d_model, d_model, config.attention, dtype) if config.attention else None
        )
        self.mlp_norm = Norm(d_model, norm) if config.mlp or config.experts else None
        self.mlp = MLP(d_model, config.mlp, dtype) if config.mlp else None
        self.experts = Experts(d_model, config.experts, dtype) if config.experts else None

    def state_specs(self) -> list[StateSpec]:
        return [
            replace(spec, name=self.prefix + spec.name)
            for part in (self.side, *self._mixers)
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
                u, residual = self._branch_input(self.norm, update, residual)
            else:
                residual = _total(update, residual)
                joined = torch.cat([residual.to(update.dtype), embedded], -1)
                aside, present = self.side(joined, packing, own)
                u, _ = self.norm.after_adding(aside, residual)
            outputs = [mixer(u, packing, own) for mixer in self._mixers]
            update = self._branch_output(self.norm, [y for y, _ in outputs])
            for _, states in outputs:
                present.update(states)
        if self.mlp_norm is not None:
            u, residual = self._branch_input(self.mlp_norm, update, residual)
            parts = [part for part in (self.mlp, self.experts) if part is not None]
            update = self._branch_output(self.mlp_norm, [part(u) for part in parts])
        present = {self.prefix + kind: pool for kind, pool in present.items()}
        return Hidden(update, residual, embedded), present

    @property
    def _mixers(self) -> list[Mamba1 | Mamba2 | Mamba3 | GatedDeltaNet | ShortConv | Attention]:
        mixers = (self.mamba, self.delta, self.short_conv, self.attention)
        return [mixer for mixer in mixers if mixer is not None]

    def _branch_input(
        self, norm: Norm, update: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """What a branch reads, and the new residual."""
        if not self.post_norm:
            return norm.after_adding(update, residual)
        total = _total(update, residual)
        return total.to(update.dtype), total

    def _branch_output(self, norm: Norm, outputs: list[Tensor]) -> Tensor:
        y = reduce(torch.add, outputs)
        return norm(y) if self.post_norm else y
