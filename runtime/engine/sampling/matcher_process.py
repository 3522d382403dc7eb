"""The program that runs llguidance, apart from the process that holds the model.

llguidance's own limits do not bound its time, memory or stack: a small schema can take seconds over
one token, or crash. So each reply's matcher gets a process, which is ended if it passes our limits.
On Linux, the first process indexes the vocabulary and forks one for each matcher (`_serve_forks`).
Elsewhere each process indexes it, and follows one reply after another (`_serve_replies`).

This file is run by its path and imports nothing from ssmrt, which keeps a fork small and quick.
"""

import os
import pickle
import select
import signal
import socket
import struct
import sys
import threading
import time
from array import array
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import NoReturn

import llguidance

COMMAND = (sys.executable, "-P", __file__)

Vocabulary = tuple[str | list[bytes], int, list[int]]
"""A tokenizer.json or the bytes of each token, then the number of tokens, and the end tokens."""
_Index = llguidance.LLTokenizer | str
"""The vocabulary as llguidance reads it, or the reason why it cannot."""

COMPILE_SECONDS = 2.0
TOKEN_SECONDS = 1.0
"""This and `COMPILE_SECONDS` count CPU time, so a busy machine does not turn schemas away."""
MEMORY_BYTES = 256 << 20

MOST_FORCED_TOKENS = 1024
_FORCING_SECONDS = 0.05

HEADER = struct.Struct("<cIII")
"""Of a matcher's answer: its kind, how many characters it took of the text that it began with,
how many bytes follow, and how many forced tokens they begin with, as int32.

It answers once when it has compiled, then once for each token that it is sent. It takes the tokens
that the grammar forces by itself, and the rest of the answer is about what comes after them.
"""
MASK = b"M"
"""Followed by one bit for each token, which is set if the token may come next."""
COMPLETE = b"C"
ERROR = b"E"
"""Followed by the message, less its subject."""
NOT_STARTED = b"N"
"""Followed by the reason why there is no process."""

# An object's optional properties take four items each, so llguidance's 2,000 allow only 500.
_MAX_ITEMS_IN_ROW = 25_000
_STACK_BYTES = 8 << 20  # as on Linux, so that schemas may nest as deeply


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


def environment() -> dict[str, str]:
    """The variables with which to start this program."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}


def answer(kind: bytes, accepted: int, content: bytes = b"", forced: Iterable[int] = ()) -> bytes:
    tokens = array("i", forced)
    content = tokens.tobytes() + content
    return HEADER.pack(kind, accepted, len(content), len(tokens)) + content


def _index(source: str | list[bytes], size: int, ends: list[int]) -> _Index:
    try:
        if isinstance(source, str):
            return llguidance.LLTokenizer(source, n_vocab=size, eos_token=ends)
        wrapper = llguidance.TokenizerWrapper(_ByteVocabulary(source, ends))
        return llguidance.LLTokenizer(wrapper, n_vocab=size, eos_token=ends)
    except ValueError as error:
        return f"cannot be followed with this model's tokenizer: {error!s:.200}"


def _answers(grammar: str, written: str, vocabulary: _Index) -> Generator[bytes, int, None]:
    """Trades masks for tokens. The first answer that is not a mask is the last."""
    if isinstance(vocabulary, str):
        yield answer(ERROR, 0, vocabulary.encode())
        return
    limits = llguidance.LLParserLimits(max_items_in_row=_MAX_ITEMS_IN_ROW, verbose_errors=False)
    matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    if matcher.is_error():
        yield answer(ERROR, 0, f"cannot be used: {_reason(matcher)}".encode())
        return
    accepted = 0
    for tokens in map(vocabulary.greedy_tokenize, written):
        if matcher.is_stopped() or matcher.validate_tokens(tokens) < len(tokens):
            break
        matcher.consume_tokens(tokens)
        accepted += 1
    forced, mask = _past_forced_tokens(matcher, vocabulary)
    while mask and not matcher.is_error():
        matcher.consume_token((yield answer(MASK, accepted, mask, forced)))
        forced, mask = _past_forced_tokens(matcher, vocabulary)
    if matcher.is_error():
        failure = f"cannot be followed ({_reason(matcher)}); check that a value fits"
        yield answer(ERROR, 0, failure.encode())
    else:
        yield answer(COMPLETE, accepted, forced=forced)


def _past_forced_tokens(
    matcher: llguidance.LLMatcher, vocabulary: llguidance.LLTokenizer
) -> tuple[list[int], bytes]:
    """Takes each token that is alone in its mask. The mask after them is empty at the end."""
    forced, deadline = list[int](), time.monotonic() + _FORCING_SECONDS
    while not matcher.is_stopped():
        mask = _next_mask(matcher, vocabulary)
        bits = int.from_bytes(mask, "little") if mask.count(0) == len(mask) - 1 else 0
        if (
            bits.bit_count() != 1
            or len(forced) == MOST_FORCED_TOKENS
            or time.monotonic() > deadline
        ):
            return forced, mask
        forced.append(bits.bit_length() - 1)
        matcher.consume_token(forced[-1])
    return forced, b""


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


def _serve_replies(vocabulary: _Index) -> None:
    """Requests and answers are pickles on the standard streams. The first answer is the process id.

    A request is a grammar with the text to begin with, or a token for the latest grammar.
    """
    reply = b"%d" % os.getpid()
    while True:
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        match pickle.load(sys.stdin.buffer):  # EOFError ends the process once the engine has gone
            case grammar, written:
                answers = _answers(grammar, written, vocabulary)
                reply = next(answers)
            case token:
                reply = answers.send(token)


if sys.platform == "linux":
    import resource

    def _serve_forks(requests: socket.socket, vocabulary: _Index) -> None:
        """Each request is one byte, a matcher's niceness, and carries two descriptors.

        They are the matcher's socket, and a file with its grammar and the text to begin with.
        """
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
                _match(socket.socket(fileno=descriptors[0]), _answers(grammar, written, vocabulary))
            for descriptor in descriptors:
                os.close(descriptor)

    def _match(engine: socket.socket, answers: Generator[bytes, int, None]) -> NoReturn:
        try:
            threading.Thread(target=_exit_on_hang_up, args=(engine,), daemon=True).start()
            _restrict()
            signal.setitimer(signal.ITIMER_PROF, COMPILE_SECONDS)  # its signal ends the process
            engine.send(reply := next(answers))
            while reply.startswith(MASK):
                token = int(engine.recv(16))
                signal.setitimer(signal.ITIMER_PROF, TOKEN_SECONDS)
                engine.send(reply := answers.send(token))
        finally:
            os._exit(0)

    def _restrict() -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        mapped = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
        inherited, hard = resource.getrlimit(resource.RLIMIT_AS)
        if inherited == resource.RLIM_INFINITY or mapped + MEMORY_BYTES < inherited:
            resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY_BYTES, hard))

    def _exit_on_hang_up(engine: socket.socket) -> None:
        """Stops the work when the reply is cancelled, even in the middle of a long call."""
        hang_up = select.poll()
        hang_up.register(engine, select.POLLRDHUP)
        hang_up.poll()
        os._exit(0)


def main() -> None:
    """Standard input starts with the pickled vocabulary. An argument is a fork server's socket."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C lets a server's open requests finish
    if sys.platform == "win32":  # a crash must end the process, not wait on a dialog box
        import msvcrt

        msvcrt.SetErrorMode(msvcrt.SEM_NOGPFAULTERRORBOX)
    vocabulary = _index(*pickle.load(sys.stdin.buffer))
    if sys.platform == "linux" and sys.argv[1:]:
        _serve_forks(socket.socket(fileno=int(sys.argv[1])), vocabulary)
    else:
        threading.stack_size(_STACK_BYTES)
        threading.Thread(target=_serve_replies, args=(vocabulary,)).start()


if __name__ == "__main__":
    main()
