"""Matchers on Windows, which cannot fork, and on macOS, where that is unsafe.

Each reply has a worker process to itself. Every worker indexes the vocabulary, which takes a
moment, so a few are kept for later replies. A thread for each reply relays between the engine and
the worker, and kills a worker that is past a limit.
"""

import contextlib
import multiprocessing.connection
import pickle
import queue
import socket
import subprocess
import threading
import weakref

import psutil

from ssmrt.runtime.engine.sampling import matcher_process

_MOST_IDLE_WORKERS = 4
_CHECK_SECONDS = 0.02
# A worker does not give memory back, so one that has grown by this much is not kept.
_MOST_KEPT_BYTES = 64 << 20


class _Worker:
    def __init__(self, vocabulary: matcher_process.Vocabulary) -> None:
        self._child = subprocess.Popen(
            matcher_process.COMMAND,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # llguidance's panics quote the schema
            env=matcher_process.environment(),
        )
        self._answers = queue.SimpleQueue[bytes]()
        threading.Thread(target=self._read, name="ssmrt-matcher-output", daemon=True).start()
        self._send(vocabulary)
        if not (pid := self._answers.get()):
            raise OSError(f"it ended with status {self._child.wait()}")
        # In a virtual environment on Windows, the child is only a launcher of this process.
        self._process = psutil.Process(int(pid))
        self._first_bytes = self._resident_bytes()

    @property
    def is_reusable(self) -> bool:
        with contextlib.suppress(psutil.Error):
            grown = self._resident_bytes() - self._first_bytes
            return self._child.poll() is None and grown < _MOST_KEPT_BYTES
        return False

    def follow(self, engine: socket.socket, grammar: str, written: str) -> bool:
        """Relays one reply. Returns whether the worker answered all that it was asked."""
        most_bytes = self._resident_bytes() + matcher_process.MEMORY_BYTES
        request: object = (grammar, written)
        seconds = matcher_process.COMPILE_SECONDS
        while answer := self._ask(request, seconds, most_bytes, engine):
            token = b""
            with contextlib.suppress(OSError):  # the engine has hung up
                engine.sendall(answer)
                token = engine.recv(16)
            if not token:
                return True
            request, seconds = int(token), matcher_process.TOKEN_SECONDS
        return False

    def kill(self) -> None:
        with contextlib.suppress(psutil.Error):
            self._process.kill()

    def _ask(
        self, request: object, seconds: float, most_bytes: int, engine: socket.socket
    ) -> bytes:
        """Empty if the worker crashes or passes a limit, or the engine hangs up in the meantime."""
        deadline = self._cpu_seconds() + seconds
        self._send(request)
        while True:
            with contextlib.suppress(queue.Empty):
                return self._answers.get(timeout=_CHECK_SECONDS)
            is_past_limit = self._cpu_seconds() > deadline or self._resident_bytes() > most_bytes
            if is_past_limit or _has_hung_up(engine):
                return b""

    def _send(self, request: object) -> None:
        assert self._child.stdin is not None
        with contextlib.suppress(OSError):  # `_read` reports a worker that has ended
            pickle.dump(request, self._child.stdin)
            self._child.stdin.flush()

    def _read(self) -> None:
        assert self._child.stdout is not None
        with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError), self._child:
            while True:
                self._answers.put(pickle.load(self._child.stdout))
        self._answers.put(b"")

    def _cpu_seconds(self) -> float:
        times = self._process.cpu_times()
        return times.user + times.system

    def _resident_bytes(self) -> int:
        return self._process.memory_info().rss


class WorkerPool:
    """Has the interface of `ForkServer`."""

    def __init__(self, vocabulary: matcher_process.Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._idle: list[_Worker] = []
        self._lock = threading.Lock()
        self.stop = weakref.finalize(self, _kill_all, self._idle)

    @property
    def is_running(self) -> bool:
        return self.stop.alive

    def require_running(self) -> None:
        """No worker depends on another process."""

    def start(self, grammar: str, written: str, niceness: int) -> socket.socket:
        """The connection to a new matcher. Workers are reused, so they keep the usual priority."""
        ours, theirs = socket.socketpair()
        task = (theirs, grammar, written)
        threading.Thread(target=self._relay, args=task, name="ssmrt-matcher", daemon=True).start()
        return ours

    def _relay(self, engine: socket.socket, grammar: str, written: str) -> None:
        with engine:
            try:
                worker = self._take()
            except (OSError, psutil.Error) as error:
                with contextlib.suppress(OSError):
                    cause = f"{error!s:.200}".encode(errors="replace")
                    engine.sendall(matcher_process.answer(matcher_process.NOT_STARTED, 0, cause))
                return
            with contextlib.suppress(psutil.Error):  # the worker has ended
                if worker.follow(engine, grammar, written) and self._keep(worker):
                    return
            worker.kill()

    def _take(self) -> _Worker:
        with self._lock:
            while self._idle:
                if (worker := self._idle.pop()).is_reusable:
                    return worker
        return _Worker(self._vocabulary)

    def _keep(self, worker: _Worker) -> bool:
        with self._lock:
            is_kept = len(self._idle) < _MOST_IDLE_WORKERS and worker.is_reusable
            if is_kept:
                self._idle.append(worker)
        return is_kept and self.is_running


def _has_hung_up(engine: socket.socket) -> bool:
    """The engine sends nothing while it waits for an answer."""
    return bool(multiprocessing.connection.wait([engine], timeout=0))


def _kill_all(workers: list[_Worker]) -> None:
    for worker in tuple(workers):
        worker.kill()
