"""Keeping a reply inside a constraint, with llguidance in processes of its own.

The engine waits only briefly for a matcher. A reply whose next mask is late sits out the steps
until it arrives, so an expensive grammar slows only its own request. `matcher_process.py` is the
other side, which `matcher_forks.py` starts on Linux and `matcher_pool.py` elsewhere.
"""

import contextlib
import hashlib
import selectors
import socket
import sys
import threading
import time
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable

import tokenizers

from ssmrt.runtime.engine.sampling import matcher_process
from ssmrt.runtime.engine.sampling.constraints import Constraint
from ssmrt.runtime.engine.sampling.params import only
from ssmrt.runtime.errors import InferenceError, InputError
from ssmrt.runtime.format.metadata import LanguageMetadata
from ssmrt.runtime.text.encoding import PromptEncoder
from ssmrt.runtime.text.tokenizer import FileTokenizer, Tokenizer

if sys.platform == "linux":
    from ssmrt.runtime.engine.sampling.matcher_forks import ForkServer as _Host
else:
    from ssmrt.runtime.engine.sampling.matcher_pool import WorkerPool as _Host

if sys.platform == "win32":
    _Selector, _SEND_FLAGS = selectors.SelectSelector, 0
else:
    _Selector, _SEND_FLAGS = selectors.PollSelector, socket.MSG_NOSIGNAL

_CONCURRENT_CHECKS = 4
# Every running reply may have a matcher, so these get the CPU time that the model leaves. Checks
# are few, and keep the usual priority so that a refusal is quick on a busy machine.
_REPLY_NICENESS = 10
_REMEMBERED_CONSTRAINTS = 1024
_CANCEL_POLL_SECONDS = 0.02
_ANSWER_BYTES_BESIDE_MASK = 2048 + 4 * matcher_process.MOST_FORCED_TOKENS
_SPARE_END = "<|end of the constraint|>"


class Matcher:
    """How far one reply has come through its constraint. Closing it stops its work."""

    def __init__(
        self, connection: socket.socket, token_count: int, host: _Host, subject: str
    ) -> None:
        self._subject = subject
        self._connection, self._token_count, self._host = connection, token_count, host
        self._mask = b""
        self._is_compiled = False
        self.asked_at: float | None = time.monotonic()
        """When the answer that is awaited was asked for; None once it has been received."""
        self.forced: deque[int] = deque()
        """The next tokens, for as long as the constraint leaves no choice."""
        self.has_forced = False
        """Whether it has forced any so far."""
        self.accepted = 0
        """How many characters it took of the text that it was started with."""

    @property
    def is_complete(self) -> bool:
        """Whether the tokens so far are a whole value, which nothing can follow."""
        return self._is_compiled and not (self._mask or self.forced)

    def fileno(self) -> int:
        return self._connection.fileno()

    def receive(self) -> None:
        """Waits for the answer, unless `wait_for_any` saw it. Raises `SsmrtError` on an error."""
        answer, longest = b"", _ANSWER_BYTES_BESIDE_MASK + self._token_count // 8
        with contextlib.suppress(ConnectionError):
            while not _is_whole(answer) and (part := self._connection.recv(longest)):
                answer += part
        if not _is_whole(answer):
            self._host.require_running()
            raise InputError(_over_limits(self._subject, self._is_compiled))
        kind, self.accepted, _, count = matcher_process.HEADER.unpack_from(answer)
        content = answer[matcher_process.HEADER.size :]
        if kind == matcher_process.NOT_STARTED:
            raise _not_started(self._subject, content.decode())
        if kind == matcher_process.ERROR:
            raise InputError(f"{self._subject} {content.decode()}")
        if count:
            self.forced.extend(array("i", content[: 4 * count]))
            self.has_forced = True
        self._mask, self._is_compiled, self.asked_at = content[4 * count :], True, None

    def allowed(self) -> bytes:
        """A bit for each token, which is set if the token may come next."""
        assert self.asked_at is None
        return only(self.forced[0], self._token_count) if self.forced else self._mask

    def accept(self, token: int) -> None:
        """Takes the next token. Unless that was forced, this asks for the next answer."""
        if self.forced:
            self.forced.popleft()
            return
        self.asked_at = time.monotonic()
        with contextlib.suppress(ConnectionError):  # `receive` will report it
            self._connection.send(b"%d" % token, _SEND_FLAGS)

    def close(self) -> None:
        with self._connection, contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)  # a fork of this process may hold a copy


def wait_for_any(matchers: Iterable[Matcher], seconds: float) -> list[Matcher]:
    """The matchers whose answers have arrived, as soon as there is one or the time is up."""
    with _Selector() as readable:
        for matcher in matchers:
            readable.register(matcher, selectors.EVENT_READ, matcher)
        return [key.data for key, _ in readable.select(seconds)]


class Matchers:
    """Checks constraints and starts their matchers, for one model. Safe across threads."""

    def __init__(self, encoder: PromptEncoder, metadata: LanguageMetadata) -> None:
        self._encoder, self._metadata = encoder, metadata
        self._host: _Host | None = None
        self._lock = threading.Lock()
        self._checks = threading.Semaphore(_CONCURRENT_CHECKS)
        self._passed: OrderedDict[bytes, None] = OrderedDict()

    def check(
        self, constraint: Constraint, scope: bytes, cancelled: threading.Event | None = None
    ) -> None:
        """Raises `InputError` if the constraint cannot be used.

        One that passed is not checked again within its `scope`, which is the prefix cache's.
        Setting `cancelled` stops the check with an `InferenceError`.
        """
        digest = scope + hashlib.sha256(str(constraint).encode()).digest()
        if digest not in self._passed:
            self._try(constraint, cancelled or threading.Event())
            with self._lock:
                self._passed[digest] = None
                if len(self._passed) > _REMEMBERED_CONSTRAINTS:
                    self._passed.popitem(last=False)

    def start(self, constraint: Constraint, written: str = "") -> Matcher:
        """A matcher for a reply, which first takes as much of `written` as fits."""
        return self._start(constraint, written, _REPLY_NICENESS)

    def close(self) -> None:
        if self._host is not None:
            self._host.stop()

    def _try(self, constraint: Constraint, cancelled: threading.Event) -> None:
        """Compiles the grammar and computes its first mask, in a matcher that is then dropped."""

        def wait_until(happened: Callable[[float], object]) -> None:
            while not cancelled.is_set():
                if happened(_CANCEL_POLL_SECONDS):
                    return
            raise InferenceError(f"the check of {constraint.subject} was cancelled")

        wait_until(lambda seconds: self._checks.acquire(timeout=seconds))
        try:
            with contextlib.closing(self._start(constraint, "", niceness=0)) as matcher:
                wait_until(lambda seconds: wait_for_any([matcher], seconds))
                matcher.receive()
        finally:
            self._checks.release()

    def _start(self, constraint: Constraint, written: str, niceness: int) -> Matcher:
        try:
            with self._lock:
                if self._host is None or not self._host.is_running:
                    tokenizer = self._encoder.require_tokenizer(constraint.subject)
                    self._host = _Host(_vocabulary(tokenizer, self._metadata))
                host = self._host
            connection = host.start(str(constraint), written, niceness)
            return Matcher(connection, self._metadata.token_count, host, constraint.subject)
        except OSError as error:
            raise _not_started(constraint.subject, error.strerror) from None


def _vocabulary(tokenizer: Tokenizer, metadata: LanguageMetadata) -> matcher_process.Vocabulary:
    size = max(metadata.token_count, getattr(tokenizer, "size", 0))
    ends = list(metadata.end_tokens) or [size]  # llguidance needs one, even if never sampled
    size = max(size, max(ends) + 1)
    if not isinstance(tokenizer, FileTokenizer):
        return [tokenizer.token_bytes(token) for token in range(size)], size, ends
    if metadata.end_tokens:
        return tokenizer.source, size, ends
    extended = tokenizers.Tokenizer.from_str(tokenizer.source)  # here it must be in the vocabulary
    extended.add_special_tokens([_SPARE_END])
    return extended.to_str(), size, [extended.get_vocab()[_SPARE_END]]


def _is_whole(answer: bytes) -> bool:
    header = matcher_process.HEADER
    return len(answer) >= header.size and len(answer) == header.size + header.unpack_from(answer)[2]


def _not_started(subject: str, cause: str | None) -> InferenceError:
    return InferenceError(
        f"no process could be started to follow {subject} ({cause}); check the limits on "
        "processes and open files"
    )


def _over_limits(subject: str, is_compiled: bool) -> str:
    work = f"{matcher_process.COMPILE_SECONDS:g} s of CPU time to compile"
    if is_compiled:
        work = f"{matcher_process.TOKEN_SECONDS:g} s of CPU time for one token"
    memory = f"{matcher_process.MEMORY_BYTES >> 20} MiB"
    return f"{subject} needs over {work}, needs over {memory}, or nests too deeply; simplify it"
