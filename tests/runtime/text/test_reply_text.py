import itertools

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers

from ssmrt.runtime.format.metadata import TokenizerOptions
from ssmrt.runtime.text.reply_text import ReplyText
from ssmrt.runtime.text.tokenizer import ByteTokenizer, FileTokenizer
from tests.runtime.text.test_tokenizer import TEXT, byte_level, sentencepiece

END = "<|end|>"


def stream_ids(tokenizer, ids, stop=(), **options):
    text, chunks = ReplyText(tokenizer, stop, **options), []
    for token in ids:
        chunks.append(text.push(token))
        if text.stopped:
            break
    return [*chunks, text.flush()], text.stopped


def over(entries, decoder, **options):
    """A tokenizer with just these entries and END, and the id of each entry."""
    vocabulary = {entry: index for index, entry in enumerate(dict.fromkeys(["a", END, *entries]))}
    backend = tokenizers.Tokenizer(models.WordLevel(vocabulary, "a"))
    backend.decoder = decoder
    backend.add_special_tokens([END])
    tokenizer = FileTokenizer(backend.to_str(), TokenizerOptions(**options))
    return tokenizer, [vocabulary[entry] for entry in entries]


def stream(text, cuts, stop=()):
    """Streams `text` in byte-level tokens that end at the byte offsets `cuts`."""
    spaces = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelled = "".join(part for part, _ in spaces.pre_tokenize_str(text))
    entries = [spelled[a:b] for a, b in itertools.pairwise([0, *cuts]) if spelled[a:b]]
    return stream_ids(*over(entries, decoders.ByteLevel()), stop)


def test_no_part_of_a_stop_string_that_spans_tokens_is_streamed():
    assert stream("ok END!x", [2, 4, 6, 8], ["END!"]) == (["ok", " ", "", "", ""], True)


def test_a_false_start_is_released():
    assert stream("END?EN", [2, 4, 6], ["END!"]) == (["", "END?", "", "EN"], False)


@pytest.mark.parametrize(
    ("text", "cuts", "chunks"),
    [
        ("赋", [2, 3], ["", "赋", ""]),
        ("😀", [1, 2, 3, 4], ["", "", "", "😀", ""]),
        ("a赋", [1, 3], ["a", "", "\ufffd"]),
    ],
)
def test_a_character_that_spans_tokens_arrives_once_and_whole(text, cuts, chunks):
    assert stream(text, cuts)[0] == chunks


@pytest.mark.parametrize(
    ("entries", "stop", "text", "stopped"),
    [
        (["x", END, "y"], [END], "x", True),
        (["x", END, "y", "z"], [END + "y"], "x", True),
        (["x", "y", END], ["y" + END], "x", True),
        (["x", END, "z"], [END + "y"], "xz", False),
        (["x", END], [END + "y"], "x", False),
        (["x", "<|", "end|>"], [END], "x", True),
        (["x", END, "y"], ["end", ">"], "xy", False),
        (["x", END, "y"], ["xy"], "", True),
    ],
)
def test_a_special_token_counts_for_a_stop_string_that_spells_it(entries, stop, text, stopped):
    chunks, has_stopped = stream_ids(*over(entries, decoders.ByteLevel()), stop)
    assert ("".join(chunks), has_stopped) == (text, stopped)


@pytest.mark.parametrize("build", [byte_level, sentencepiece, None])
def test_a_streamed_text_is_the_text_that_was_encoded(build):
    tokenizer = FileTokenizer(build().to_str()) if build else ByteTokenizer()
    ids = [*tokenizer.encode(TEXT), tokenizer.size]
    assert "".join(stream_ids(tokenizer, ids, starts_text=True)[0]) == TEXT


def test_a_reply_keeps_its_first_space_only_where_it_continues_a_text():
    tokenizer = FileTokenizer(sentencepiece().to_str())
    ids = tokenizer.encode("the the")
    assert stream_ids(tokenizer, ids)[0] == [" the", " the", ""]
    assert stream_ids(tokenizer, ids, starts_text=True)[0] == ["the", " the", ""]


def test_a_stray_byte_leaves_the_text_around_it_whole():
    backend = sentencepiece()
    ids = map(backend.token_to_id, ["<0x0A>", "<0xE8>", "▁the", "▁the"])
    assert "".join(stream_ids(FileTokenizer(backend.to_str()), ids)[0]) == "\n\ufffd the the"


def test_a_reply_that_never_completes_a_character_is_not_held_back_for_ever():
    backend = byte_level()
    chunks, _ = stream_ids(FileTokenizer(backend.to_str()), [backend.token_to_id("è")] * 600)
    assert "".join(chunks) == "\ufffd" * 600
    assert len(chunks[-1]) < 300


@given(st.lists(st.sampled_from([*" .,?'nts", "ve", "word", " '", "n't"]), max_size=12))
def test_spaces_are_cleaned_up_as_in_transformers_whatever_the_tokens(entries):
    from transformers import PreTrainedTokenizerBase

    expected = PreTrainedTokenizerBase.clean_up_tokenization(None, "".join(entries))
    tokenizer, ids = over(entries, decoders.Fuse(), clean_up_spaces=True)
    assert "".join(stream_ids(tokenizer, ids)[0]) == tokenizer.decode(ids) == expected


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
    assert "".join(stream(text, [*sorted(cuts), 48], stop)[0]) == expected
