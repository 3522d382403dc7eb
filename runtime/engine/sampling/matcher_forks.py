"""Matchers on Linux: each is a fork of one process, and the kernel enforces its limits."""

import contextlib
import ctypes
import os
import pickle
import socket
import subprocess
import sys
import weakref
from collections.abc import Iterator
from typing import BinaryIO

from ssmrt.runtime.engine.sampling import matcher_process
from ssmrt.runtime.errors import InferenceError

assert sys.platform == "linux"

_MFD_CLOEXEC = 1


class ForkServer:
    """The process that has indexed the vocabulary, which takes a moment, and forks the matchers."""

    def __init__(self, vocabulary: matcher_process.Vocabulary) -> None:
        with _socket_pair() as (ours, theirs), _in_file(pickle.dumps(vocabulary)) as file:
            self._process = subprocess.Popen(
                [*matcher_process.COMMAND, str(theirs.fileno())],
                stdin=file,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # llguidance's panics quote the schema
                pass_fds=[theirs.fileno()],
                env=matcher_process.environment(),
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
                f"the process that follows constraints ended with status "
                f"{self._process.returncode}; send the request again"
            )

    def start(self, grammar: str, written: str, niceness: int) -> socket.socket:
        """The connection to a new matcher. The grammar goes in a file, so this does not block."""
        task = pickle.dumps((grammar, written))
        with _socket_pair() as (ours, theirs), _in_file(task) as file:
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
    """conda-forge builds Python for a glibc so old that it has no `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"ssmrt-schema", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    with os.fdopen(descriptor, "w+b") as file:
        file.write(content)
        file.seek(0)
        yield file


def _stop(process: "subprocess.Popen[bytes]", requests: socket.socket, owner: int) -> None:
    requests.close()
    if os.getpid() == owner:  # and not a fork of it that is exiting
        process.kill()
        process.wait()
