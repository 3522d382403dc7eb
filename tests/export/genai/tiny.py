"""Small tokenizers and chat models for onnxruntime-genai, and a conversation in it."""

import json

import numpy as np
import onnxruntime_genai as genai
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from ssmrt.export.checkpoint.probe_text import PASSAGES
from tests.models import tiny_transformers

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
# minja keeps the newlines after these blocks, and Jinja in transformers drops them.
TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
{{ message.role }}: {{ message.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}
assistant: {% endif %}"""
CONTEXT = 300
_SPACED = ["a = 1\n    \n    b =  22\n    \n\t333 = c"] * 20


def train(size=400):
    """A byte-level BPE, whose merges cross digits and lines if a pre-tokenizer lets them."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(SPECIAL_TOKENS.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([*PASSAGES, *_SPACED], trainer)
    return tokenizer


def save_tokenizer(tokenizer, folder, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "TokenizersBackend", **SPECIAL_TOKENS, **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def save_chat_model(folder, family, tokenizer=None, **generation):
    """Its logits have rows of padding, and it never writes a part of a character."""
    tokenizer = tokenizer or train()
    size = tokenizer.get_vocab_size()
    model = tiny_transformers.build(family, vocab_size=size + 8, max_position_embeddings=CONTEXT)
    model.save_pretrained(folder)
    texts = tokenizer.decode_batch([[token] for token in range(size)])
    unprintable = [token for token, text in enumerate(texts) if {"\0", "\ufffd"} & set(text)]
    settings = {"eos_token_id": 1, "suppress_tokens": unprintable, **generation}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return save_tokenizer(tokenizer, folder, chat_template=TEMPLATE)


def start(model, **options):
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(**options)
    return genai.Generator(model, parameters)


def reply(generator, tokens, count):
    """Appends `tokens`, and returns up to `count` more, without an end token."""
    generator.append_tokens(np.array(tokens, np.int32))
    first = generator.token_count()
    while generator.token_count() < first + count and not generator.is_done():
        generator.generate_next_token()
    if not generator.is_done():
        generator.get_logits()
    return generator.get_sequence(0)[first:].tolist()
