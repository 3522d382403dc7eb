"""Protobuf's wire format, read in place so that the weights inside a message are never copied."""

from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

MAX_MESSAGE_BYTES = (1 << 31) - 1

Span = tuple[int, int]
"""Where some bytes start and end in the whole message."""

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


class Message:
    """One message. Its nested messages and strings are decoded only when asked for.

    Malformed data raises `ValueError`.
    """

    def __init__(self, data: bytes, parts: Iterable[Span] | None = None) -> None:
        self._data = data
        self._numbers: dict[int, int] = {}
        self._edges: dict[int, array[int]] = defaultdict(lambda: array("q"))
        self._parts = [(0, len(data))] if parts is None else list(parts)
        for part in self._parts:
            for key, value, end in _fields(data, part):
                if key & 7 == _VARINT:
                    self._numbers[key >> 3] = value
                elif key & 7 == _DELIMITED:
                    self._edges[key >> 3].extend((end - value, end))

    def number(self, field: int, default: int = 0) -> int:
        return self._numbers.get(field, default)

    def numbers(self, field: int) -> list[int]:
        """A repeated number that is not packed."""
        found = (each for part in self._parts for each in _fields(self._data, part))
        return [value for key, value, _ in found if key == field << 3 | _VARINT]

    def span(self, field: int) -> Span:
        """The value of a string or bytes field, which is empty if the field is absent."""
        start, end = self._edges[field][-2:] or (0, 0)
        return start, end

    def spans(self, field: int) -> Iterator[Span]:
        return zip(self._edges[field][::2], self._edges[field][1::2], strict=True)

    def text(self, field: int) -> str:
        return self._data[slice(*self.span(field))].decode(errors="replace")

    def values(self, field: int) -> list[bytes]:
        return [self._data[start:end] for start, end in self.spans(field)]

    def one(self, field: int) -> "Message | None":
        """A field that is not repeated. Protobuf merges the parts of one that comes twice."""
        return Message(self._data, self.spans(field)) if self._edges[field] else None

    def each(self, field: int) -> Iterator["Message"]:
        return (Message(self._data, [span]) for span in self.spans(field))

    def entries(self, field: int) -> dict[str, str]:
        """A repeated pair of strings, the key in field 1 and the value in field 2."""
        return {entry.text(1): entry.text(2) for entry in self.each(field)}

    def without(self, *fields: int) -> bytes:
        """A copy of the encoded message that lacks these fields."""
        kept = []
        for part in self._parts:
            at = part[0]
            for key, _, end in _fields(self._data, part):
                if key >> 3 not in fields:
                    kept.append(self._data[at:end])
                at = end
        return b"".join(kept)


def number_field(field: int, value: int) -> bytes:
    return _encode_varint(field << 3 | _VARINT) + _encode_varint(value)


def bytes_field(field: int, value: bytes | memoryview) -> bytes:
    return _encode_varint(field << 3 | _DELIMITED) + _encode_varint(len(value)) + value


def append_fields(data: bytes, additions: Mapping[Span, bytes]) -> bytes:
    """`data` with encoded fields added to the nested messages at the given spans."""
    starts = sorted(start for start, _ in additions)

    def rewrite(span: Span) -> bytes:
        parts, at = [], span[0]
        for key, length, end in _fields(data, span):
            if bisect_right(starts, at) < bisect_right(starts, end):
                parts.append(bytes_field(key >> 3, rewrite((end - length, end))))
            else:
                parts.append(data[at:end])
            at = end
        return b"".join([*parts, additions.get(span, b"")])

    return rewrite((0, len(data))) if additions else data


def _fields(data: bytes, span: Span) -> Iterator[tuple[int, int, int]]:
    """Each field's key, its value (the length, if it is delimited) and where it ends."""
    at, end = span
    while at < end:
        key, at = _decode_varint(data, at)
        kind, value = key & 7, 0
        if kind in (_VARINT, _DELIMITED):
            value, at = _decode_varint(data, at)
            at += value if kind == _DELIMITED else 0
        elif kind in (_FIXED32, _FIXED64):
            at += 4 if kind == _FIXED32 else 8
        else:
            raise ValueError("unknown wire type")
        if key < 8 or at > end:
            raise ValueError("malformed field")
        yield key, value, at


def _decode_varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, at + index + 1
    raise ValueError("malformed number")


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 128:
        encoded.append(value & 127 | 128)
        value >>= 7
    return bytes([*encoded, value])
