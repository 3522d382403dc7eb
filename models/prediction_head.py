"""A checkpoint's multi-token prediction head, which drafts tokens for speculative decoding."""

from dataclasses import replace

import torch
from torch import Tensor

from ssmrt.models.block import Hidden
from ssmrt.models.checkpoint.quantized import dequantized, read_quantization
from ssmrt.models.checkpoint.tensors import read_tensors
from ssmrt.models.checkpoint.weights import fill
from ssmrt.models.config import ModelConfig
from ssmrt.models.families.qwen3_5 import HEAD_PREFIX, prediction_head
from ssmrt.models.language_model import LanguageModel
from ssmrt.models.layers import Linear, Norm
from ssmrt.models.loading import Checkpoint
from ssmrt.models.states import Packing, States


class PredictionHead(LanguageModel):
    """A language model of one block, on the embedding and the LM head of the main model.

    Beside each token it reads the main model's state after the token before, which is the output
    of that model's last norm. The output of its own last norm can take that place in turn.
    """

    def __init__(self, config: ModelConfig, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(config, dtype)
        self.embedding_norm = Norm(config.d_model, config.norm)
        self.state_norm = Norm(config.d_model, config.norm)
        self.fc = Linear(2 * config.d_model, config.d_model, dtype)

    def step_after(
        self,
        token_states: Tensor,
        input_ids: Tensor,
        offsets: Tensor,
        slots: Tensor,
        past_lengths: Tensor,
        logit_rows: Tensor,
        block_table: Tensor | None,
        past: States,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """As `step`. token_states: (tokens, d_model), the state before each of `input_ids`."""
        packing = Packing(offsets, slots, past_lengths, block_table)
        embedded = self.embed(input_ids).update
        parts = self.embedding_norm(embedded), self.state_norm(token_states.to(embedded.dtype))
        hidden, present = self.blocks[0](Hidden(self.fc(torch.cat(parts, -1))), packing, past)
        return self.head(hidden, logit_rows), present


def read_prediction_head(checkpoint: Checkpoint, model: LanguageModel) -> PredictionHead | None:
    """None if the checkpoint has none. It shares `model`'s weights, and maps its own.

    Raises:
        CheckpointError: the head's tensors are incomplete, or not those of the known design.
    """
    if (described := prediction_head(model.config)) is None:
        return None
    config, layout = described
    folder = checkpoint.base.folder
    stored = read_tensors(folder, checkpoint.base.weights)
    if quantization := read_quantization(model.settings, folder):
        stored = dequantized(stored, quantization)
    own = {name: tensor for name, tensor in stored.tensors.items() if name.startswith(HEAD_PREFIX)}
    if not own:
        return None
    with torch.device("meta"):
        head = PredictionHead(replace(config, tie_embeddings=True), model.embedding.dtype)
    del head.embedding
    fill(head, replace(stored, tensors=own, root=""), layout, copy=False)
    head.config, head.embedding, head.lm_head = config, model.embedding, model.lm_head
    return head.eval()
