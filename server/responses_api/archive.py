"""One API key's latest responses, for the requests that refer to them by id."""

import contextlib
import functools
import zlib
from typing import Literal

import pydantic
from pydantic import BaseModel, TypeAdapter

from ssmrt.runtime import State
from ssmrt.server.http.errors import HttpError
from ssmrt.server.responses_api.items import InputItem, Item, Reference
from ssmrt.server.responses_api.output import ResponseObject, response_id_of
from ssmrt.server.storage.owners import needs_folder
from ssmrt.server.storage.shelves import Shelf, is_name

MAX_RESPONSES = 1024
MAX_BYTES = 64 << 20

_ITEMS = TypeAdapter(list[Item])


class Record(BaseModel):
    version: Literal[1] = 1
    response: ResponseObject
    state: str | None = None
    """The named state that the conversation begins with."""
    state_checksum: int | None = None
    """Of that state's tokens, as its name may be given to another."""
    input: list[Item]
    """All that came between that state and the response."""
    is_in_state: bool = False
    """The state was saved after the response, and so holds the input and the output too."""

    @property
    def output(self) -> list[Item]:
        return _ITEMS.validate_python(self.response.output)

    @property
    def history(self) -> list[Item]:
        return [] if self.is_in_state else [*self.input, *self.output]

    def require_state(self, state: State | None) -> None:
        """Refuses to go on from a state that is not the one that the response knew."""
        if self.state_checksum not in (None, checksum_of(state)):
            message = (
                f"the state {self.state!r} has been replaced since that response; follow the "
                "latest response, or save each turn under a name of its own"
            )
            raise HttpError(400, message, param="previous_response_id", code="state_replaced")


def checksum_of(state: State | None) -> int | None:
    return None if state is None else zlib.crc32(state.token_array)


class Archive:
    """Past its limits, the oldest responses are forgotten."""

    def __init__(self, shelf: Shelf | None) -> None:
        self._shelf = shelf

    @property
    def can_store(self) -> bool:
        return self._shelf is not None

    def get(self, response_id: str, param: str | None = None) -> Record:
        if self._shelf is None:
            raise needs_folder("stored responses", "send the whole input with store: false, or ")
        if is_name(response_id) and (data := self._shelf.read(response_id)) is not None:
            with contextlib.suppress(pydantic.ValidationError):
                return Record.model_validate_json(data)
        raise _not_found(response_id, param)

    def add(self, record: Record) -> None:
        assert self._shelf is not None
        data = record.model_dump_json(exclude_none=True).encode()
        with self._shelf.locked():
            self._shelf.write(record.response.id, data)
            newest_first = sorted(self._shelf.stamps().items(), key=lambda e: e[1], reverse=True)
            size = 0
            for count, (name, stamp) in enumerate(newest_first):
                size += stamp.size
                if count >= MAX_RESPONSES or (count and size > MAX_BYTES):
                    self._shelf.remove(name)

    def remove(self, response_id: str) -> None:
        self.get(response_id)
        assert self._shelf is not None
        with self._shelf.locked():
            self._shelf.remove(response_id)

    def resolve(self, items: list[InputItem], most_bytes: int) -> list[Item]:
        """The items, with each reference replaced by the item that it names."""

        @functools.cache
        def outputs(response_id: str) -> dict[str | None, Item]:
            return {item.id: item for item in self.get(response_id, "input").output}

        resolved, size = [], 0
        for item in items:
            if isinstance(item, Reference):
                if (found := outputs(response_id_of(item.id)).get(item.id)) is None:
                    raise _not_found(item.id, "input")
                item, size = found, size + len(found.model_dump_json())
            if size > most_bytes:
                message = f"the items that input refers to are over the limit of {most_bytes} bytes"
                raise HttpError(413, message, param="input")
            resolved.append(item)
        return resolved


def _not_found(name: str, param: str | None) -> HttpError:
    message = (
        f"{name!r:.80} is not among the stored responses; send the whole conversation as input"
    )
    code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
    return HttpError(404, message, param=param, code=code)
