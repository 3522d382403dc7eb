"""A language model: an embedding, blocks and a head."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssmrt.models.block import Block, Hidden
from ssmrt.models.checkpoint.settings import Settings
from ssmrt.models.checkpoint.weights import Storage
from ssmrt.models.config import Mamba3Config, Mamba3Decay, ModelConfig
from ssmrt.models.layers import Linear, Norm, parameter, upcast
from ssmrt.models.mamba3 import Mamba3
from ssmrt.models.states import Packing, States, StateSpec


class LanguageModel(nn.Module):
    """Made by `load` or `create`. Call it on whole sequences, or `step` it through packed ones."""

    settings: Settings  # the config.json that it was made from, which `save` writes back
    storage: Storage = Storage()
    name_or_path: str  # what `load` was given; PEFT records it as an adapter's base

    def __init__(self, config: ModelConfig, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config = config
        self.embedding = parameter(config.vocab_size, config.d_model, dtype=dtype)
        self.blocks = nn.ModuleList(
            Block(index, config.d_model, block, config.norm, dtype)
            for index, block in enumerate(config.blocks)
        )
        self.norm = Norm(config.d_model, config.norm)
        self.lm_head = None
        if not config.tie_embeddings:
            self.lm_head = Linear(config.d_model, config.vocab_size, dtype)

    def forward(self, input_ids: Tensor) -> Tensor:
        """input_ids: (batch, length). Returns fp32 logits: (batch, length, vocab_size)."""
        if input_ids.dim() != 2:
            raise ValueError(f"input_ids must be (batch, length), got {tuple(input_ids.shape)}")
        hidden = self.embed(input_ids)
        for block in self.blocks:
            hidden, _ = block(hidden)
        return self.head(hidden)

    @property
    def has_mamba3(self) -> bool:
        return any(isinstance(block.mamba, Mamba3Config) for block in self.config.blocks)

    def set_mamba3_decay(self, decay: Mamba3Decay) -> None:
        """Choose the definition of A in every Mamba-3 layer. The weights stay as they are."""
        blocks = list(self.config.blocks)
        for index, block in enumerate(self.blocks):
            if isinstance(mixer := block.mamba, Mamba3):
                mixer.config = replace(mixer.config, decay=decay)
                blocks[index] = replace(blocks[index], mamba=mixer.config)
        self.config = replace(self.config, blocks=tuple(blocks))

    def state_specs(self) -> list[StateSpec]:
        """The pools that `step` takes and returns, named `<layer>.<kind>`."""
        blocks = (block for block in self.blocks if isinstance(block, Block))
        return [spec for block in blocks for spec in block.state_specs()]

    def step(
        self,
        input_ids: Tensor,
        offsets: Tensor,
        slots: Tensor,
        past_lengths: Tensor,
        logit_rows: Tensor,
        block_table: Tensor | None,
        past: States,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Advance several sequences at once. This is the graph that export writes.

        Args:
            input_ids: (tokens), the new tokens, sequence after sequence.
            offsets: int32 (sequences + 1), where each sequence starts.
            slots: int32 (sequences), each sequence's row in the pools that are not paged.
            past_lengths: int32 (sequences), the tokens it has consumed; 0 starts from zero state.
            logit_rows: int32 (rows), the tokens whose logits are wanted.
            block_table: int32 (sequences, pages), its pages; None without attention.
            past: a pool for each of `state_specs()`.

        Returns:
            fp32 logits (rows, vocab_size), and the new pools in the order of `state_specs()`.
        """
        packing = Packing(offsets, slots, past_lengths, block_table)
        hidden = self.embed(input_ids)
        present: dict[str, Tensor] = {}
        for block in self.blocks:
            hidden, pools = block(hidden, packing, past)
            present.update(pools)
        return self.head(hidden, logit_rows), present

    def embed(self, input_ids: Tensor) -> Hidden:
        if not torch.compiler.is_compiling():
            self._check_ids(input_ids)
        x = F.embedding(input_ids, self.embedding)
        if self.config.embedding_scale != 1:
            x = (upcast(x) * self.config.embedding_scale).to(x.dtype)
        return Hidden(x, embedded=x if any(block.side for block in self.config.blocks) else None)

    def head(self, hidden: Hidden, logit_rows: Tensor | None = None) -> Tensor:
        x, _ = self.norm.after_adding(hidden.update, hidden.residual)
        if logit_rows is not None:
            x = F.embedding(logit_rows, x)  # a gather of rows that exports as one node
        return upcast(F.linear(x, self.embedding) if self.lm_head is None else self.lm_head(x))

    def _check_ids(self, input_ids: Tensor) -> None:
        outside = input_ids[(input_ids < 0) | (input_ids >= self.config.vocab_size)]
        if outside.numel():
            raise ValueError(
                f"token id {int(outside[0])} is outside the vocabulary; "
                f"use ids from 0 to {self.config.vocab_size - 1}"
            )
