"""The program that runs llguidance, apart from the process that holds the model.

llguidance's own limits do not bound its time, memory or stack: a small schema can take seconds over
one token, or crash. So each reply's matcher gets a process, where the system enforces our limits.
The first process indexes the vocabulary, and forks one for each matcher that is asked for.

This file is run by its path and imports nothing from ssmrt, which keeps a fork small and quick.
"""

import os
import pickle
import resource
import select
import signal
import socket
import struct
import sys
import threading
from pathlib import Path
from typing import NoReturn

import llguidance

COMPILE_SECONDS = 2.0
TOKEN_SECONDS = 1.0
"""This and `COMPILE_SECONDS` count CPU time, so a busy machine does not turn schemas away."""
MEMORY_BYTES = 256 << 20

HEADER = struct.Struct("<cI")
"""Of a matcher's answer: its kind, and how many characters it took of the text that it began with.

It answers once when it has compiled, then once per token.
"""
MASK = b"M"
"""Followed by one bit for each token, which is set if the token may come next."""
COMPLETE = b"C"
ERROR = b"E"
"""Followed by the message, less its subject."""

# An object's optional properties take four items each, so llguidance's 2,000 allow only 500.
_MAX_ITEMS_IN_ROW = 25_000


class _ByteVocabulary:
    """The byte tokenizer, in the form that llguidance wraps."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], ends: list[int]) -> None:
        self.eos_token_id = ends[0]
        self.special_token_ids = [token for token in ends if token >= 256]
        self.tokens = tokens
        for token in self.special_token_ids:
            self.tokens[token] = f"<end {token}>".encode()

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def main() -> None:
    """Standard input holds the pickled vocabulary, and the argument is a socket's descriptor.

    Each message on that socket is one byte, a matcher's niceness. It carries two descriptors: the
    matcher's socket and a file with its grammar and the text to begin with.
    """
    requests = socket.socket(fileno=int(sys.argv[1]))
    vocabulary = _index(*pickle.load(sys.stdin.buffer))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the system reaps the matchers
    while True:
        niceness, descriptors, _, _ = socket.recv_fds(requests, 1, 2)
        if not niceness:  # the engine has gone
            return
        if os.fork() == 0:
            os.nice(niceness[0])
            requests.close()
            with os.fdopen(descriptors[1], "rb") as file:
                grammar, written = pickle.load(file)
            _match(socket.socket(fileno=descriptors[0]), grammar, written, vocabulary)
        for descriptor in descriptors:
            os.close(descriptor)


def _index(source: str | list[bytes], size: int, ends: list[int]) -> llguidance.LLTokenizer | str:
    """The index of a tokenizer.json or of a list of tokens, or the reason why there is none."""
    try:
        if isinstance(source, str):
            return llguidance.LLTokenizer(source, n_vocab=size, eos_token=ends)
        wrapper = llguidance.TokenizerWrapper(_ByteVocabulary(source, ends))
        return llguidance.LLTokenizer(wrapper, n_vocab=size, eos_token=ends)
    except ValueError as error:
        return f"cannot be followed with this model's tokenizer: {error!s:.200}"


def _match(
    engine: socket.socket, grammar: str, written: str, vocabulary: llguidance.LLTokenizer | str
) -> NoReturn:
    try:
        threading.Thread(target=_exit_on_hang_up, args=(engine,), daemon=True).start()
        _restrict()
        failure = (
            vocabulary
            if isinstance(vocabulary, str)
            else _follow(engine, grammar, written, vocabulary)
        )
        if failure is not None:
            engine.send(HEADER.pack(ERROR, 0) + failure.encode())
    finally:
        os._exit(0)


def _follow(
    engine: socket.socket, grammar: str, written: str, vocabulary: llguidance.LLTokenizer
) -> str | None:
    """Trades masks for tokens until the value is complete. Returns the error, if there is one."""
    signal.setitimer(signal.ITIMER_PROF, COMPILE_SECONDS)  # its signal ends the process
    limits = llguidance.LLParserLimits(max_items_in_row=_MAX_ITEMS_IN_ROW, verbose_errors=False)
    matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    if matcher.is_error():
        return f"cannot be used: {_reason(matcher)}"
    accepted = 0
    for tokens in map(vocabulary.greedy_tokenize, written):
        if matcher.is_stopped() or matcher.validate_tokens(tokens) < len(tokens):
            break
        matcher.consume_tokens(tokens)
        accepted += 1
    while not matcher.is_stopped():
        mask = _next_mask(matcher, vocabulary)
        if matcher.is_error():
            break
        engine.send(HEADER.pack(MASK, accepted) + mask)
        token = int(engine.recv(16))
        signal.setitimer(signal.ITIMER_PROF, TOKEN_SECONDS)
        matcher.consume_token(token)
    if matcher.is_error():
        return f"cannot be followed ({_reason(matcher)}); check that a value fits"
    engine.send(HEADER.pack(COMPLETE, accepted))
    return None


def _next_mask(matcher: llguidance.LLMatcher, vocabulary: llguidance.LLTokenizer) -> bytes:
    """Fixed text that spells an added token, such as `<think>`, is written in ordinary tokens.

    llguidance would allow only the added token there, and then refuse it because it is not text.
    """
    forced = matcher.compute_ff_tokens()[:1]
    mask = matcher.compute_bitmask()
    if forced and vocabulary.is_special_token(forced[0]) and not matcher.validate_tokens(forced):
        text = matcher.compute_ff_bytes().decode(errors="replace")
        return (1 << vocabulary.greedy_tokenize(text)[0]).to_bytes(len(mask), "little")
    return mask


def _reason(matcher: llguidance.LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0][:300]


def _restrict() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    inherited, hard = resource.getrlimit(resource.RLIMIT_AS)
    if inherited == resource.RLIM_INFINITY or mapped + MEMORY_BYTES < inherited:
        resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY_BYTES, hard))


def _exit_on_hang_up(engine: socket.socket) -> None:
    """Stops the work when the reply is cancelled, even in the middle of a long call."""
    hang_up = select.poll()
    hang_up.register(engine, select.POLLRDHUP)
    hang_up.poll()
    os._exit(0)


if __name__ == "__main__":
    main()
