"""Keeping a reply inside a JSON schema, with llguidance in processes of its own.

The engine never waits for a matcher. A reply sits out the steps that start before its next mask has
arrived, so an expensive schema slows only its own request. `matcher_process.py` is the other side.
"""

import contextlib
import hashlib
import json
import os
import pickle
import select
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import BinaryIO

import llguidance
import numpy as np
from numpy.typing import NDArray

from ssmrt.runtime.engine.sampling import matcher_process
from ssmrt.runtime.engine.sampling.schema_limits import check_patterns_and_refs, schema_text
from ssmrt.runtime.errors import InferenceError, InputError
from ssmrt.runtime.format.metadata import LanguageMetadata
from ssmrt.runtime.text.encoding import PromptEncoder
from ssmrt.runtime.text.tokenizer import FileTokenizer, Tokenizer

_CONCURRENT_CHECKS = 4
# Every running reply may have a matcher, so these get the CPU time that the model leaves. Checks
# are few, and keep the usual priority so that a refusal is quick on a busy machine.
_REPLY_NICENESS = 10
_REMEMBERED_SCHEMAS = 1024
_CANCEL_POLL_SECONDS = 0.02
_LONGEST_ERROR_BYTES = 2048
# Given free whitespace, a weak model writes nothing else.
_ONE_LINE: "llguidance._lib.JsonCompileOptions" = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
}


class SchemaMatcher:
    """How far one reply has come through its schema. Closing it ends its process."""

    def __init__(self, connection: socket.socket, token_count: int, host: "_Host") -> None:
        self._connection, self._token_count, self._host = connection, token_count, host
        self._mask = b""
        self._is_compiled = False
        self.asked_at: float | None = time.monotonic()
        """When the answer that is awaited was asked for; None once it has been received."""
        self.is_complete = False
        """Whether the tokens so far are a whole value, which nothing can follow."""

    def fileno(self) -> int:
        return self._connection.fileno()

    def receive(self) -> None:
        """Waits for the answer, unless `wait_for_any` saw it. Raises `SsmrtError` on an error."""
        answer = b""
        with contextlib.suppress(ConnectionError):
            answer = self._connection.recv(_LONGEST_ERROR_BYTES + self._token_count // 8)
        if not answer:
            self._host.require_running()
            raise InputError(_over_limits(self._is_compiled))
        kind, content = answer[:1], answer[1:]
        if kind == matcher_process.ERROR:
            raise InputError(content.decode())
        self._mask, self.is_complete = content, kind == matcher_process.COMPLETE
        self._is_compiled, self.asked_at = True, None

    def forbidden(self) -> NDArray[np.bool_]:
        """Which tokens cannot come next."""
        assert self.asked_at is None
        bits = np.frombuffer(self._mask, np.uint8)
        return np.logical_not(np.unpackbits(bits, count=self._token_count, bitorder="little"))

    def accept(self, token: int) -> None:
        """Sends the token that was sampled, which asks for the next answer."""
        self.asked_at = time.monotonic()
        with contextlib.suppress(ConnectionError):  # `receive` will report it
            self._connection.send(b"%d" % token, socket.MSG_NOSIGNAL)

    def close(self) -> None:
        _hang_up(self._connection)


def wait_for_any(matchers: Iterable[SchemaMatcher], seconds: float) -> list[SchemaMatcher]:
    """The matchers whose answers have arrived, as soon as there is one or the time is up."""
    by_descriptor, readable = {matcher.fileno(): matcher for matcher in matchers}, select.poll()
    for descriptor in by_descriptor:
        readable.register(descriptor, select.POLLIN)
    return [by_descriptor[descriptor] for descriptor, _ in readable.poll(max(seconds, 0) * 1000)]


class SchemaCompiler:
    """Checks schemas and starts their matchers, for one model. Safe across threads."""

    def __init__(self, encoder: PromptEncoder, metadata: LanguageMetadata) -> None:
        self._encoder, self._metadata = encoder, metadata
        self._host: _Host | None = None
        self._lock = threading.Lock()
        self._checks = threading.Semaphore(_CONCURRENT_CHECKS)
        self._passed: OrderedDict[bytes, None] = OrderedDict()

    def compile(
        self, schema: Mapping[str, object], scope: bytes, cancelled: threading.Event | None = None
    ) -> Callable[[], SchemaMatcher]:
        """A function that starts a matcher. Raises `InputError` if the schema cannot be used.

        A schema that passed is not checked again within its `scope`, which is the prefix cache's.
        Setting `cancelled` stops the check with an `InferenceError`.
        """
        text = schema_text(schema)
        digest = scope + hashlib.sha256(text.encode()).digest()
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(text, overrides=_ONE_LINE)
        except ValueError as error:
            raise InputError(f"json_schema cannot be used: {error!s:.200}") from None
        if digest not in self._passed:
            check_patterns_and_refs(json.loads(text))
            self._try(grammar, cancelled or threading.Event())
            with self._lock:
                self._passed[digest] = None
                if len(self._passed) > _REMEMBERED_SCHEMAS:
                    self._passed.popitem(last=False)
        return lambda: self._start(grammar, _REPLY_NICENESS)

    def close(self) -> None:
        if self._host is not None:
            self._host.stop()

    def _try(self, grammar: str, cancelled: threading.Event) -> None:
        """Compiles the grammar and computes its first mask, in a matcher that is then dropped."""

        def wait_until(happened: Callable[[float], object]) -> None:
            while not cancelled.is_set():
                if happened(_CANCEL_POLL_SECONDS):
                    return
            raise InferenceError("the check of json_schema was cancelled")

        wait_until(lambda seconds: self._checks.acquire(timeout=seconds))
        try:
            with contextlib.closing(self._start(grammar, niceness=0)) as matcher:
                wait_until(lambda seconds: wait_for_any([matcher], seconds))
                matcher.receive()
        finally:
            self._checks.release()

    def _start(self, grammar: str, niceness: int) -> SchemaMatcher:
        try:
            with self._lock:
                if self._host is None or not self._host.is_running:
                    tokenizer = self._encoder.require_tokenizer("json_schema")
                    self._host = _Host(tokenizer, self._metadata)
                host = self._host
            return SchemaMatcher(host.fork(grammar, niceness), self._metadata.token_count, host)
        except OSError as error:
            raise InferenceError(
                f"no process could be started to follow json_schema ({error.strerror}); "
                "check the limits on processes and open files"
            ) from None


class _Host:
    """The process that has indexed the vocabulary, which takes a moment, and forks the matchers."""

    def __init__(self, tokenizer: Tokenizer, metadata: LanguageMetadata) -> None:
        size = max(metadata.token_count, getattr(tokenizer, "size", 0))
        ends = list(metadata.end_tokens) or [size]  # llguidance needs one, even if never sampled
        size = max(size, max(ends) + 1)
        source: str | list[bytes]
        if isinstance(tokenizer, FileTokenizer):
            source = tokenizer.source
        else:
            source = [tokenizer.token_bytes(token) for token in range(size)]
        with _socket_pair() as (ours, theirs), _in_file(pickle.dumps((source, size, ends))) as file:
            self._process = subprocess.Popen(
                [sys.executable, "-P", matcher_process.__file__, str(theirs.fileno())],
                stdin=file,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # llguidance's panics quote the schema
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
                process_group=0,  # Ctrl-C lets a server's open requests finish
            )
        self._requests = ours
        self.stop = weakref.finalize(self, _stop, self._process, ours, os.getpid())

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def require_running(self) -> None:
        if not self.is_running:
            raise InferenceError(
                f"the process that follows JSON schemas ended with status "
                f"{self._process.returncode}; send the request again"
            )

    def fork(self, grammar: str, niceness: int) -> socket.socket:
        """The connection to a new matcher. The grammar goes in a file, so this does not block."""
        with _socket_pair() as (ours, theirs), _in_file(grammar.encode()) as file:
            socket.send_fds(self._requests, [bytes([niceness])], [theirs.fileno(), file.fileno()])
        return ours


@contextlib.contextmanager
def _socket_pair() -> Iterator[tuple[socket.socket, socket.socket]]:
    """Our end, which stays open unless the block fails, and the end to hand over in the block."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with theirs, contextlib.ExitStack() as on_failure:
        yield on_failure.enter_context(ours), theirs
        on_failure.pop_all()


@contextlib.contextmanager
def _in_file(content: bytes) -> Iterator[BinaryIO]:
    with os.fdopen(os.memfd_create("ssmrt-schema"), "w+b") as file:
        file.write(content)
        file.seek(0)
        yield file


def _hang_up(connection: socket.socket) -> None:
    with connection, contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)  # a fork of this process may hold a copy


def _stop(process: "subprocess.Popen[bytes]", requests: socket.socket, owner: int) -> None:
    requests.close()
    if os.getpid() == owner:  # and not a fork of it that is exiting
        process.kill()
        process.wait()


def _over_limits(is_compiled: bool) -> str:
    work = f"{matcher_process.COMPILE_SECONDS:g} s of CPU time to compile"
    if is_compiled:
        work = f"{matcher_process.TOKEN_SECONDS:g} s of CPU time for one token"
    memory = f"{matcher_process.MEMORY_BYTES >> 20} MiB"
    return f"json_schema needs over {work}, needs over {memory}, or nests too deeply; simplify it"
