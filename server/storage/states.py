"""One API key's named states."""

import threading
from collections import OrderedDict

from ssmrt.runtime import State
from ssmrt.server.http.errors import HttpError
from ssmrt.server.settings import Settings
from ssmrt.server.storage.shelves import Shelf, Stamp, is_name

_OPEN_BYTES = 1 << 30
_BYTES_PER_TOKEN = 44  # in a tuple and in an array


class OpenStates:
    """The states that were used last, already parsed, since a question must not wait for that."""

    def __init__(self) -> None:
        self._states: OrderedDict[tuple[Shelf, str], tuple[Stamp, State]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, shelf: Shelf, name: str, stamp: Stamp) -> State | None:
        with self._lock:
            known, state = self._states.get((shelf, name), (None, None))
            if known != stamp:
                return None
            self._states.move_to_end((shelf, name))
            return state

    def add(self, shelf: Shelf, name: str, stamp: Stamp, state: State) -> None:
        with self._lock:
            self._states[shelf, name] = stamp, state
            self._states.move_to_end((shelf, name))
            while len(self._states) > 1 and self._nbytes() > _OPEN_BYTES:
                self._states.popitem(last=False)

    def drop(self, shelf: Shelf, name: str) -> None:
        with self._lock:
            self._states.pop((shelf, name), None)

    def _nbytes(self) -> int:
        entries = self._states.values()
        return sum(stamp.size + _BYTES_PER_TOKEN * len(state.token_ids) for stamp, state in entries)


class NamedStates:
    """Safe across threads. A state stays until it is deleted or replaced; none is ever evicted."""

    def __init__(self, shelf: Shelf, opened: OpenStates, settings: Settings) -> None:
        self._shelf, self._opened, self._settings = shelf, opened, settings

    def stamps(self) -> dict[str, Stamp]:
        return self._shelf.stamps()

    def stamp(self, name: str) -> Stamp:
        if not is_name(name) or (stamp := self._shelf.stamp(name)) is None:
            raise _no_such_state(name)
        return stamp

    def get(self, name: str) -> State:
        stamp = self.stamp(name)
        if (state := self._opened.get(self._shelf, name, stamp)) is None:
            state = State.from_bytes(self.read(name), f"the state {name!r}")
            self._opened.add(self._shelf, name, stamp, state)
        return state

    def read(self, name: str) -> bytes:
        if not is_name(name) or (data := self._shelf.read(name)) is None:
            raise _no_such_state(name)
        return data

    def write(self, name: str, data: bytes, parsed: State | None = None) -> Stamp:
        """Replaces any state of this name, unless the new one is over the quota."""
        state = parsed or State.from_bytes(data, "the state")
        with self._shelf.locked():
            self.require_room(name, len(data))
            self._shelf.write(name, data)
            stamp = self.stamp(name)
        self._opened.add(self._shelf, name, stamp, state)
        return stamp

    def remove(self, name: str) -> None:
        self.stamp(name)
        with self._shelf.locked():
            self._shelf.remove(name)
        self._opened.drop(self._shelf, name)

    def require_room(self, name: str, size: int = 1) -> None:
        others = [stamp.size for other, stamp in self.stamps().items() if other != name]
        most, quota = self._settings.max_named_states, self._settings.state_quota_bytes
        if len(others) >= most:
            message = f"this API key has {len(others)} states and the limit is {most}"
        elif (total := sum(others) + size) > quota:
            message = f"this API key's states would take {total} bytes and its quota is {quota}"
        else:
            return
        raise HttpError(413, f"{message}; delete a state", code="state_quota_exceeded")


def _no_such_state(name: str) -> HttpError:
    message = f"there is no state {name!r:.140}; GET /v1/states lists this API key's"
    return HttpError(404, message, param="state", code="state_not_found")
