"""SIGHUP: the models are located again, and those whose files have changed are reloaded."""

import asyncio
import logging
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

from ssmrt.runtime import SsmrtError
from ssmrt.server.reloading.models import Change

_log = logging.getLogger("ssmrt.server")
_POLL_SECONDS = 0.1


@contextmanager
def noting_hangups() -> Iterator[list[int]]:
    """Yields a list that grows with each SIGHUP, even while the server is still starting.

    Windows has no such signal.
    """
    asked: list[int] = []  # a handler may interrupt the holder of any lock, so it takes none
    if threading.current_thread() is not threading.main_thread() or sys.platform == "win32":
        yield asked
        return
    before = signal.signal(signal.SIGHUP, lambda number, _: asked.append(number))
    try:
        yield asked
    finally:
        signal.signal(signal.SIGHUP, before)


class Reloader:
    """A listener's companion. Signals that arrive during a reload make one more after it."""

    def __init__(
        self,
        asked: list[int],
        locators: Mapping[str, Callable[[], Path]],
        reload: Callable[[Mapping[str, Path]], Awaitable[Change]],
    ) -> None:
        self._asked, self._locators, self._reload = asked, locators, reload

    async def start(self) -> None:
        self._task = asyncio.create_task(self._watch())

    async def stop(self, grace_seconds: float) -> None:
        self._task.cancel()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if self._asked:
                self._asked.clear()
                try:
                    await self._reload_all()
                except SsmrtError as error:
                    _log.error("nothing was reloaded: %s", error)
                except Exception:  # noqa: BLE001 - the next signal must still be answered
                    _log.exception("the reload failed")

    async def _reload_all(self) -> None:
        _log.info("reloading the models")
        paths, failures = {}, {}
        for name, locate in self._locators.items():
            try:
                paths[name] = await _on_daemon_thread(locate)
            except (SsmrtError, OSError) as error:
                failures[name] = str(error)
        change = await self._reload(paths)
        failures |= change.failures
        for name in self._locators:
            if name in failures:
                _log.error(
                    "model=%s was not reloaded, and the old one serves on: %s", name, failures[name]
                )
            else:
                _log.info(
                    "model=%s %s",
                    name,
                    "was reloaded" if name in change.replaced else "is unchanged",
                )


def _on_daemon_thread(locate: Callable[[], Path]) -> Awaitable[Path]:
    """Locating a checkpoint can mean minutes of exporting, which must not delay a shutdown."""
    found = Future[Path]()
    found.set_running_or_notify_cancel()

    def run() -> None:
        try:
            found.set_result(locate())
        except Exception as error:  # noqa: BLE001 - handed to the caller
            found.set_exception(error)

    threading.Thread(target=run, name="ssmrt-locate", daemon=True).start()
    return asyncio.wrap_future(found)
