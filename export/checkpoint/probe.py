"""What a model's predictions on a short text reveal about choices that its files leave open."""

import math

import torch
from torch import Tensor

from ssmrt.export.checkpoint.expected import Fp32Matmuls
from ssmrt.export.checkpoint.probe_text import PASSAGES
from ssmrt.models import LanguageModel
from ssmrt.models.config import Mamba3Decay
from ssmrt.models.loading import apply_decay
from ssmrt.runtime import InputError
from ssmrt.runtime.text.tokenizer import Tokenizer


def probability_beyond(model: LanguageModel, tokenizer: Tokenizer) -> float:
    """The mean probability that the model gives to the ids that the tokenizer lacks."""
    ids = next(iter(_encode_passages(model, tokenizer)), [0])
    return float(_logprobs(model, ids)[:, tokenizer.size :].exp().sum(-1).mean())


def choose_mamba3_decay(model: LanguageModel, tokenizer: Tokenizer | None) -> None:
    """Sets the definition of A under which the model predicts the text better, and notes why."""
    decay: Mamba3Decay | None = None
    evidence = ""
    if passages := _encode_passages(model, tokenizer) if tokenizer else []:
        heavy_tail = _losses(model, passages, "heavy_tail")
        softplus = _losses(model, passages, "softplus")
        evidence = (
            f"The loss on a short text is {heavy_tail.mean():.3f} with heavy_tail and "
            f"{softplus.mean():.3f} with softplus, in nats a token"
        )
        gain = heavy_tail - softplus
        standard_error = gain.std() / math.sqrt(len(gain))
        # A model that does no better than chance was trained on something else, such as DNA.
        knows_text = min(heavy_tail.mean(), softplus.mean()) < math.log(model.config.token_count)
        if knows_text and gain.mean().abs() > standard_error:
            decay = "softplus" if gain.mean() > 0 else "heavy_tail"
        else:
            evidence += ", which does not decide it"
    apply_decay(model, decay, evidence)


def _encode_passages(model: LanguageModel, tokenizer: Tokenizer) -> list[list[int]]:
    """Empty if the tokenizer cannot encode English."""
    try:
        encoded = [tokenizer.encode(passage) for passage in PASSAGES]
    except InputError:
        return []
    known = ([token for token in ids if token < model.config.token_count] for ids in encoded)
    return [ids[: model.config.context_limit] for ids in known if len(ids) > 1]


def _logprobs(model: LanguageModel, ids: list[int]) -> Tensor:
    """After each token, the log-probabilities of the next: (tokens, the model's real tokens)."""
    with torch.no_grad(), Fp32Matmuls(fp32_activations=True):
        logits: Tensor = model(torch.tensor([ids]))[0]
    return logits[:, : model.config.token_count].log_softmax(-1)


def _losses(model: LanguageModel, passages: list[list[int]], decay: Mamba3Decay) -> Tensor:
    model.set_mamba3_decay(decay)
    return -torch.cat([_logprobs(model, ids)[range(len(ids) - 1), ids[1:]] for ids in passages])
