import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ssmrt.runtime.text.reply_text import ReplyText


def stream(tokens, stop=(), **options):
    text, chunks = ReplyText(stop, **options), []
    for token in tokens:
        chunks.append(text.push(token))
        if text.stopped:
            break
    return [*chunks, text.flush()], text.stopped


def test_no_part_of_a_stop_string_that_spans_tokens_is_streamed():
    assert stream([b"ok", b" E", b"ND", b"!x"], ["END!"]) == (["ok", " ", "", "", ""], True)


def test_a_false_start_is_released():
    assert stream([b"EN", b"D?", b"EN"], ["END!"]) == (["", "END?", "", "EN"], False)


@pytest.mark.parametrize(
    ("tokens", "chunks"),
    [
        ([b"\xe8\xb5", b"\x8b"], ["", "赋", ""]),
        ([bytes([byte]) for byte in "😀".encode()], ["", "", "", "😀", ""]),
        ([b"a\xe8\xb5"], ["a", "\ufffd"]),
    ],
)
def test_a_character_that_spans_tokens_arrives_once_and_whole(tokens, chunks):
    assert stream(tokens)[0] == chunks


def test_only_the_first_space_of_a_reply_is_dropped():
    assert stream([b"", b"  a", b" b"], drop_leading_space=True)[0] == ["", " a", " b", ""]


@given(
    text=st.text("abé😀", max_size=12),
    stop=st.lists(st.text("abé😀", min_size=1, max_size=3), max_size=3),
    cuts=st.lists(st.integers(0, 48), max_size=8),
)
def test_token_boundaries_make_no_difference(text, stop, cuts):
    expected = text
    for end in range(len(text) + 1):
        if lengths := [len(s) for s in stop if text[:end].endswith(s)]:
            expected = text[: end - max(lengths)]
            break
    edges = itertools.pairwise([0, *sorted(cuts), 48])
    assert "".join(stream([text.encode()[a:b] for a, b in edges], stop)[0]) == expected
