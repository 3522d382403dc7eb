"""A script that puts questions to onnxruntime-genai: JSON in on stdin, and JSON out on stdout.

It imports nothing of ssmrt, so a folder that works here needs nothing but its own files.
"""

import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime_genai as genai


def tokenize(folder: str, texts: list[str], whole_texts: list[str]) -> list[object]:
    """The ids of each text, and then of each whole text with the tokens that open and close it."""
    tokenizer = genai.Tokenizer(folder)

    def encode(text: str) -> object:
        return tokenizer.encode(text).tolist()

    ids = [_or_error(encode, text) for text in texts]
    tokenizer.update_options(add_special_tokens="true")
    return ids + [_or_error(encode, text) for text in whole_texts]


def detokenize(folder: str, replies: list[list[int]]) -> list[object]:
    tokenizer = genai.Tokenizer(folder)
    return [
        _or_error(lambda ids: "".join(map(tokenizer.create_stream().decode, ids)), reply)
        for reply in replies
    ]


def render(folder: str, chats: list[dict[str, Any]]) -> list[object]:
    tokenizer = genai.Tokenizer(folder)
    return [_or_error(lambda chat: tokenizer.apply_chat_template(**chat), chat) for chat in chats]


def logits(folder: str, steps: list[list[int]]) -> list[object]:
    """The logits after each of the lists of tokens, which make one sequence."""
    model = genai.Model(folder)
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=sum(map(len, steps)), min_length=0)
    generator = genai.Generator(model, parameters)
    rows = []
    for tokens in steps:
        generator.append_tokens(np.array(tokens, np.int32))
        rows.append(generator.get_logits().ravel().tolist())
    return rows


def _or_error(function: Callable[[Any], object], argument: object) -> object:
    try:
        return function(argument)
    except (RuntimeError, UnicodeError) as error:
        return {"error": str(error)}


if __name__ == "__main__":
    questions: dict[str, Callable[..., object]] = {
        question.__name__: question for question in (tokenize, detokenize, render, logits)
    }
    json.dump(questions[sys.argv[1]](**json.load(sys.stdin)), sys.stdout)
