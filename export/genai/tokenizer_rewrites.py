"""Other ways to write a tokenizer.json, which steer genai round the steps that it gets wrong."""

from collections.abc import Callable
from typing import Any

import tokenizers

Description = dict[str, Any]
"""The content of a tokenizer.json."""

_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WHITESPACE_PATTERN = r"|\s*[\r\n]+|\s+(?!\S)|\s+"

# A pattern that genai does not know goes to std::regex, which reads bytes and whose \s is ASCII.
_OTHER_SPACES = [0xA0, 0x1680, *range(0x2000, 0x200B), 0x2028, 0x2029, 0x202F, 0x205F, 0x3000]
_SPACE = rf"(?:\s|{'|'.join(map(chr, _OTHER_SPACES))})"
# std::regex recurses for each repetition, and overflowed the stack on 8,000 spaces.
_LONGEST_RUN = 256
_RESPELLED_WHITESPACE = (
    rf"|{_SPACE}{{0,{_LONGEST_RUN}}}[\r\n]|{_SPACE}{{1,{_LONGEST_RUN}}}(?={_SPACE}|$)|{_SPACE}"
)


def byte_tokenizer() -> str:
    """A byte-level BPE without merges, in which a byte's id is its value."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(letter for letter in alphabet if ord(letter) > 0xFF)
    letters = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    vocabulary = {letter: byte for byte, letter in enumerate(letters)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    source: str = tokenizer.to_str()
    return source


def steps_as_splits(description: Description) -> Description:
    """Of a sequence of pre-tokenizers, genai runs only those that split by a pattern."""
    steps = []
    for step in _steps(description["pre_tokenizer"]):
        if step["type"] == "Digits" and step["individual_digits"]:
            steps.append(_split(r"\p{N}"))
        elif step["type"] == "ByteLevel" and step["use_regex"]:
            steps += [_split(_GPT2_PATTERN), step | {"use_regex": False}]
        else:
            steps.append(step)
    return _with_steps(description, steps)


def respelled_whitespace(description: Description) -> Description:
    """genai's own matcher for the patterns of Llama 3 and Qwen misses an indented blank line."""
    steps = _steps(description["pre_tokenizer"])
    for index, step in enumerate(steps):
        pattern = step.get("pattern", {}).get("Regex", "")
        if pattern.endswith(_WHITESPACE_PATTERN):
            steps[index] = _split(pattern.removesuffix(_WHITESPACE_PATTERN) + _RESPELLED_WHITESPACE)
    return _with_steps(description, steps)


REWRITES: tuple[Callable[[Description], Description], ...] = (steps_as_splits, respelled_whitespace)


def _steps(pre_tokenizer: Description | None) -> list[Description]:
    if pre_tokenizer is None or pre_tokenizer["type"] != "Sequence":
        return [pre_tokenizer] if pre_tokenizer else []
    return [step for part in pre_tokenizer["pretokenizers"] for step in _steps(part)]


def _with_steps(description: Description, steps: list[Description]) -> Description:
    if steps == _steps(description["pre_tokenizer"]):
        return description
    return description | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


def _split(pattern: str) -> Description:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
