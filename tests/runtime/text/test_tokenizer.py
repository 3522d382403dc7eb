import contextlib
import json

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from ssmrt.runtime import InputError, ModelError
from ssmrt.runtime.engine.sampling.constraints import Constraint
from ssmrt.runtime.engine.sampling.grammar import Matchers
from ssmrt.runtime.format.metadata import LanguageMetadata, write_metadata
from ssmrt.runtime.format.model_file import read_model_file
from ssmrt.runtime.text.encoding import PromptEncoder
from ssmrt.runtime.text.tokenizer import load_tokenizer
from tests.runtime.variants import save_graph

CORPUS = ['the cat sat on the mat {"name": "tom", "age": 12, "ok": true}'] * 4
TEXT = "the cat  said: naïve 赋 😀\n\tok"
WITH_A_FILE = LanguageMetadata(
    family="toy", dtype="fp32", token_count=1, fingerprint="", tokenizer="file"
)


def load_from(folder):
    graph = "empty (float x) => (float y) { y = Neg(x) }"
    path = save_graph(folder / "model.onnx", graph, write_metadata(WITH_A_FILE))
    return load_tokenizer(read_model_file(path))


def byte_level():
    """As GPT-NeoX and Llama 3 have."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def sentencepiece():
    """As Jamba and Mistral have: marked spaces, and bytes for what the vocabulary lacks."""
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁thecas", "▁t", "▁th", "▁the", "at"]
    merges = [("▁", "t"), ("▁t", "h"), ("▁th", "e"), ("a", "t")]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return tokenizer


@pytest.fixture(params=[byte_level, sentencepiece], scope="module")
def pair(request, tmp_path_factory):
    """The library's tokenizer, and ours over a file saved with a BOM and with truncation on."""
    theirs = request.param()
    theirs.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    theirs.enable_truncation(4)
    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "tokenizer.json").write_text(theirs.to_str(), encoding="utf-8-sig")
    theirs.no_truncation()
    return theirs, load_from(folder)


def test_it_encodes_and_decodes_as_the_library_does(pair):
    theirs, ours = pair
    ids = ours.encode(TEXT)
    assert ids == theirs.encode(TEXT).ids
    assert ours.encode(TEXT, add_special_tokens=False) == ids[1:]
    assert ours.decode([*ids, ours.size]) == TEXT
    assert ours.decode(ids, skip_special_tokens=False) == theirs.decode(ids, False)
    assert (ours.token_bytes(0), ours.token_bytes(ours.size)) == (b"<s>", b"")


def test_a_token_has_its_own_bytes_even_if_they_are_part_of_a_character(pair):
    ours = pair[1]
    text = "".join(map(chr, range(0x300))) + "赋\ufffd😀"
    spelled = b"".join(map(ours.token_bytes, ours.encode(text, add_special_tokens=False)))
    assert spelled.removeprefix(b" ") == text.encode()
    assert set(map(ours.token_bytes, range(ours.size))) >= {bytes([b]) for b in range(256)}


def test_a_lone_surrogate_is_refused(pair):
    with pytest.raises(InputError, match="not valid Unicode"):
        pair[1].encode("a\ud800")


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ModelError, match=r"tokenizer\.json of .* cannot be read"):
        load_from(tmp_path)


@pytest.mark.parametrize("seed", range(3))
def test_any_path_that_a_schema_allows_spells_a_value_that_fits_it(pair, seed):
    ours, random = pair[1], np.random.default_rng(seed)
    metadata = LanguageMetadata(
        family="toy", dtype="fp32", token_count=ours.size + 3, fingerprint="", end_tokens=(1,)
    )
    fields = {"name": {"type": "string", "maxLength": 5}, "age": {"enum": [12, 130]}}
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    matchers = Matchers(PromptEncoder(metadata, ours, metadata.token_count), metadata)
    constraint, ids = Constraint.of_schema(schema | {"additionalProperties": False}), []
    with contextlib.closing(matchers), contextlib.closing(matchers.start(constraint)) as matcher:
        matcher.receive()
        while not matcher.is_complete:
            mask = np.unpackbits(np.frombuffer(matcher.allowed(), np.uint8), bitorder="little")
            ids.append(int(random.choice(np.flatnonzero(mask))))
            matcher.accept(ids[-1])
            if matcher.asked_at is not None:
                matcher.receive()
    value = json.loads(ours.decode(ids))
    assert value.keys() == {"name", "age"}
    assert len(value["name"]) <= 5
    assert value["age"] in (12, 130)
