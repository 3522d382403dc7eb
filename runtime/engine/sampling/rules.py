"""A checkpoint's generation rules as logit biases, equal to transformers' logits processors."""

import math
from array import array
from collections import defaultdict

import numpy as np

from ssmrt.runtime.format.metadata import GenerationRules, LanguageMetadata


def depend_on_tokens(rules: GenerationRules) -> bool:
    """Whether `rule_biases` changes from one token to the next."""
    sequences = (*rules.banned_sequences, *(tokens for tokens, _ in rules.sequence_bias))
    return any(len(tokens) > 1 for tokens in sequences) or any(
        (rules.banned_first, rules.min_length, rules.min_new_tokens, rules.no_repeat_ngram_size)
    )


def rule_biases(
    model: LanguageMetadata, tokens: "array[int]", prompt_length: int
) -> dict[int, float]:
    """The bias on each token that may follow `tokens`, the prompt and the reply so far."""
    rules = model.rules

    def would_complete(sequence: tuple[int, ...]) -> bool:
        return len(sequence) == 1 or tuple(tokens[1 - len(sequence) :]) == sequence[:-1]

    biases: dict[int, float] = defaultdict(float)
    for sequence, bias in rules.sequence_bias:
        if would_complete(sequence):
            biases[sequence[-1]] += bias
    banned = [sequence[-1] for sequence in rules.banned_sequences if would_complete(sequence)]
    if len(tokens) == prompt_length:
        banned += rules.banned_first
    if len(tokens) < max(rules.min_length, prompt_length + rules.min_new_tokens):
        banned += model.end_tokens
    if 0 < rules.no_repeat_ngram_size <= len(tokens):
        ngrams = np.lib.stride_tricks.sliding_window_view(
            np.array(tokens), rules.no_repeat_ngram_size
        )
        banned += ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1), -1].tolist()
    # A prompt may hold padding ids, which have no logit to ban.
    return biases | {token: -math.inf for token in banned if token < model.token_count}
