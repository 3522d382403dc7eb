"""Ways to damage bytes and JSON, and what must hold of any reader that is given the result."""

import contextlib
import copy
import tracemalloc

import pytest
from hypothesis import Phase, event, settings
from hypothesis import strategies as st

EXTREMES = [0, 1, -1, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 1, 2**63, 2**64, 10**400, 10**4000]
ODD_TEXTS = ["", "0", "NaN", "a\nb", "\0", "é" * 3000, "../x", "/"]
ODD_VALUES = st.sampled_from(
    [*EXTREMES, *ODD_TEXTS, None, True, 0.5, -1e308, float("nan"), float("inf"), [], [[]], {}]
)


def cases(share):
    """So many times the cases of the Hypothesis profile in use.

    A case has three edits at most, so shrinking one would take minutes and gain nothing.
    """
    return settings(max_examples=int(share * settings().max_examples), phases=[Phase.generate])


def damaged_bytes(draw, data):
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        # Hypothesis favours small integers, which would spare all but the first bytes.
        at = draw(st.integers(0, 2**16)) * 40503 % (len(data) + 1)
        length = draw(st.sampled_from([1, 1, 1, 0, 2, 8, len(data)]))
        same_size = st.binary(min_size=min(length, 8), max_size=min(length, 8))
        data[at : at + length] = draw(same_size | st.sampled_from([b"", b"\xff" * 9 + b"\1"]))
    return bytes(data)


def _places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from _places(node[key])


def damaged_json(draw, document):
    """A copy with one or two values changed, removed or repeated."""
    document = copy.deepcopy(document)
    for _ in range(draw(st.integers(1, 2))):
        if not (places := list(_places(document))):
            break
        parent, key = places[draw(st.integers(0, 2**16)) % len(places)]
        value, kind = parent[key], draw(st.sampled_from(["alike"] * 3 + ["other", "removed"]))
        if kind == "removed":
            del parent[key]
        elif kind == "alike" and isinstance(value, int):
            parent[key] = draw(st.sampled_from([value - 1, value + 1, *EXTREMES]))
        elif kind == "alike" and isinstance(value, str):
            parent[key] = draw(st.sampled_from(ODD_TEXTS))
        elif kind == "alike" and isinstance(value, list):
            longer = [value * 2, [*value, 1], [*value, 0, 2**62], [*value[:1] * 200]]
            parent[key] = copy.deepcopy(draw(st.sampled_from(longer)))
        else:
            parent[key] = copy.deepcopy(draw(ODD_VALUES))
    return document


@contextlib.contextmanager
def works_or_raises(errors):
    """The body may raise only `errors`, and then with one line of modest length."""
    try:
        yield
    except errors as error:
        event("refused")
        if not str(error).isprintable() or not 0 < len(str(error)) < 1000:
            pytest.fail(f"the message is not one short line: {str(error)!r:.300}")


@contextlib.contextmanager
def within_memory(most_bytes):
    tracemalloc.start()
    try:
        yield
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < most_bytes
