"""mamba_ssm's sampling loop, so that a model's text can be compared before it is exported."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from ssmrt.export.mamba_stand_ins.caches import InferenceParams


@dataclass
class Generated:
    sequences: Tensor  # (batch, length), the prompt included
    scores: tuple[Tensor, ...] | None


def sample(
    logits: Tensor, top_k: int = 1, top_p: float = 0.0, min_p: float = 0.0, temperature: float = 1.0
) -> Tensor:
    """One token for each row of logits: (batch, vocabulary). A filter that is 0 is off."""
    if top_k == 1:
        return logits.argmax(-1)
    best, tokens = logits.topk(min(top_k or logits.shape[-1], logits.shape[-1]))
    odds = (best.float() / temperature).softmax(-1)
    dropped = (odds < min_p * odds[:, :1]) | (odds.cumsum(-1) - odds >= (top_p or math.inf))
    return tokens.gather(-1, odds.masked_fill(dropped, 0).multinomial(1))[:, 0]


@torch.no_grad()
def decode(
    input_ids: Tensor,
    model: Callable[..., Any],
    max_length: int,
    top_k: int = 1,
    top_p: float = 0.0,
    min_p: float = 0.0,
    temperature: float = 1.0,
    repetition_penalty: float = 1.0,
    eos_token_id: int | None = None,
    teacher_outputs: Tensor | None = None,
    vocab_size: int | None = None,
    cg: bool = False,
    enable_timing: bool = False,
    output_scores: bool = False,
    streamer: Any = None,
) -> Generated:
    """Extend each row to `max_length` tokens, or until all rows give `eos_token_id` at once."""
    params = InferenceParams(max_length, len(input_ids))
    sequences, new, scores = input_ids, input_ids, []
    if streamer is not None:
        streamer.put(input_ids.cpu())
    while sequences.shape[1] < max_length:
        logits = model(new, inference_params=params, num_last_tokens=1).logits[:, 0, :vocab_size]
        params.seqlen_offset += new.shape[1]
        if output_scores:
            scores.append(logits)
        seen = logits.gather(1, sequences)
        penalised = torch.where(seen < 0, seen * repetition_penalty, seen / repetition_penalty)
        logits = logits.scatter(1, sequences, penalised)
        if teacher_outputs is not None and params.seqlen_offset < teacher_outputs.shape[1]:
            new = teacher_outputs[:, params.seqlen_offset, None]
        else:
            new = sample(logits, top_k, top_p, min_p, temperature)[:, None]
        sequences = torch.cat([sequences, new], 1)
        if streamer is not None:
            streamer.put(new.cpu())
        if eos_token_id is not None and (new == eos_token_id).all():
            break
    if streamer is not None:
        streamer.end()
    return Generated(sequences, tuple(scores) if output_scores else None)


class GenerationMixin:
    def generate(
        self,
        input_ids: Tensor,
        max_length: int,
        top_k: int = 1,
        top_p: float = 0.0,
        min_p: float = 0.0,
        temperature: float = 1.0,
        return_dict_in_generate: bool = False,
        output_scores: bool = False,
        **kwargs: Any,
    ) -> Tensor | Generated:
        model, kwargs["output_scores"] = cast(Callable[..., Any], self), output_scores
        output = decode(input_ids, model, max_length, top_k, top_p, min_p, temperature, **kwargs)
        return output if return_dict_in_generate else output.sequences
