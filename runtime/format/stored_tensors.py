"""Where the bytes of an ONNX model's tensors lie: in the model's own file, or in side files."""

from collections.abc import Iterator
from dataclasses import dataclass

from ssmrt.runtime.format import checksums
from ssmrt.runtime.format.protobuf import Message, Span, bytes_field, number_field

# From onnx.proto: the fields of each kind of message that can lead to a tensor.
_NESTING = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_NAME, _RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION, _METADATA = 8, 9, 13, 14, 16
_INLINE, _EXTERNAL = 0, 1
_MAX_DEPTH = 100  # protobuf's own limit
# A node or function that holds neither word has no tensor of interest, and is not decoded.
_MARKERS = (b"location", checksums.TENSOR_KEY.encode())


@dataclass(frozen=True)
class StoredTensor:
    name: str
    side_file: str | None
    """None if the bytes are in the model's own file."""
    start: int
    end: int | None
    """None if they run to the end of the side file."""
    checksum: str | None
    message: Span
    is_nested: bool
    """Whether it is anything but an initializer of the main graph."""


def stored_tensors(model: bytes) -> Iterator[StoredTensor]:
    """The tensors that are in a side file or have a checksum. Raises `ValueError` on damage."""
    for span, depth in _find(model, (0, len(model)), "model", 0):
        tensor = Message(model, [span])
        checksum = tensor.entries(_METADATA).get(checksums.TENSOR_KEY)
        end: int | None
        if tensor.number(_DATA_LOCATION) == _EXTERNAL:
            place = tensor.entries(_EXTERNAL_DATA)
            side_file, start = place.get("location", ""), _byte_count(place.get("offset", "0"))
            end = start + _byte_count(place["length"]) if "length" in place else None
        else:
            side_file, (start, end) = None, tensor.span(_RAW_DATA)
            if checksum is None or start == end:
                continue
        yield StoredTensor(tensor.text(_NAME), side_file, start, end, checksum, span, depth > 2)


def inline_fields(data: memoryview) -> bytes:
    """The fields that, added to a tensor in a side file, put `data` in the tensor itself."""
    return bytes_field(_RAW_DATA, data) + number_field(_DATA_LOCATION, _INLINE)


def _find(model: bytes, span: Span, kind: str, depth: int) -> Iterator[tuple[Span, int]]:
    if depth > _MAX_DEPTH:
        raise ValueError("nested too deeply")
    if kind == "tensor":
        yield span, depth
    elif kind not in ("node", "function") or any(model.find(m, *span) >= 0 for m in _MARKERS):
        message = Message(model, [span])
        for field, inner_kind in _NESTING[kind].items():
            for inner in message.spans(field):
                yield from _find(model, inner, inner_kind, depth + 1)


def _byte_count(text: str) -> int:
    if not 0 <= (count := int(text)) < 1 << 63:
        raise ValueError("malformed offset or length")
    return count
