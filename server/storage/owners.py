"""Which shelves belong to a request.

In a state folder, the layout is `v1/<SHA-256 of the API key>/{states,responses}/`, with `open` in
place of the digest on a server that has no key.
"""

import hashlib
import tempfile
from dataclasses import dataclass
from pathlib import Path

from starlette.requests import Request

from ssmrt.runtime import InputError
from ssmrt.server.http.errors import HttpError
from ssmrt.server.http.exchange import CLIENT_KEY, exchange_of
from ssmrt.server.settings import Settings
from ssmrt.server.storage.shelves import FolderShelf, MemoryShelf, Shelf
from ssmrt.server.storage.states import NamedStates, OpenStates

_LAYOUT = "v1"


@dataclass(frozen=True)
class Holdings:
    """All that is kept for one API key."""

    states: NamedStates
    responses: Shelf


class Storage:
    """One app's. It outlives a reload of the models."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._opened = settings, OpenStates()
        self._holdings: dict[str, Holdings] = {}
        self._folder = None if settings.state_folder is None else _usable(settings.state_folder)

    def holdings(self, request: Request) -> Holdings | None:
        """None on a replica with no folder, whose memory the next request may never reach."""
        is_replica, keys = CLIENT_KEY in request.scope, self._settings.api_keys
        if is_replica and self._folder is None:
            return None
        owner = keys[exchange_of(request.scope).client] if keys else "open"
        if keys and not is_replica:  # which is given the digests in place of the keys
            owner = key_digest(owner)
        if owner not in self._holdings:
            states = NamedStates(
                self._shelf(owner, "states", ".state"), self._opened, self._settings
            )
            self._holdings[owner] = Holdings(states, self._shelf(owner, "responses", ".json"))
        return self._holdings[owner]

    def _shelf(self, owner: str, kind: str, suffix: str) -> Shelf:
        if self._folder is None:
            return MemoryShelf()
        return FolderShelf(self._folder / owner / kind, suffix)


def key_digest(key: str) -> str:
    """Names a key's folder, so that what it holds follows the key and not its place in the list."""
    return hashlib.sha256(key.encode()).hexdigest()


def holdings_of(request: Request) -> Holdings | None:
    storage: Storage = request.app.state.storage
    return storage.holdings(request)


def states_of(request: Request) -> NamedStates:
    if (holdings := holdings_of(request)) is None:
        raise needs_folder("named states")
    return holdings.states


def needs_folder(feature: str, otherwise: str = "") -> HttpError:
    message = f"with replicas, {feature} need a folder that they share; "
    message += f"{otherwise}start the server with --state-folder"
    return HttpError(400, message, code="state_folder_required")


def _usable(folder: str | Path) -> Path:
    root = Path(folder).expanduser().absolute() / _LAYOUT
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        raise InputError(
            f"the state folder {folder} cannot be written ({error.strerror})"
        ) from None
    return root
