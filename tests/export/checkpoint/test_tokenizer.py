"""The exported tokenizer, held to transformers' AutoTokenizer and to SentencePiece."""

import dataclasses
import io
import json
import shutil

import pytest
import tokenizers
import torch

from ssmrt.export import ExportError, export_checkpoint
from ssmrt.export.checkpoint.description import describe
from ssmrt.export.checkpoint.tokenizer import named_tokenizer, own_tokenizer
from ssmrt.export.checkpoint.tokenizer_check import check_fit, prove_tokenizer
from ssmrt.models import create, load, read_json
from ssmrt.models.checkpoint.location import Location
from ssmrt.models.checkpoint.settings import Settings
from ssmrt.runtime import Chat, Generator, Sampling
from ssmrt.runtime.text.encoding import PromptEncoder
from tests.models import tiny_transformers
from tests.runtime.text.test_tokenizer import byte_level, sentencepiece

WORDS = ["<unk>", "<s>", "</s>", "user", "hello", "world"]
TEMPLATE = "{{ bos_token }}{% for m in messages %} {{ m.role }} {{ m.content }}{% endfor %}"
TEXT = "the cat</s> the <s>mat , isn't it ?"
MESSAGES = [{"role": "user", "content": "hello <turn> world"}]


def save_json(path, value):
    """As Notepad would."""
    path.write_text(json.dumps(value, indent=1), encoding="utf-8-sig", newline="\r\n")


def save_word_level(folder, words=WORDS, **settings):
    folder.mkdir(exist_ok=True)
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.enable_truncation(2)
    save_json(folder / "tokenizer.json", json.loads(backend.to_str()))
    save_json(folder / "tokenizer_config.json", settings)
    return folder


def tiny_model(vocab_size):
    torch.manual_seed(0)
    return create({"d_model": 16, "n_layer": 1, "vocab_size": vocab_size}).eval()


def exported_from(folder):
    """The tokenizer in `folder` and the runtime's encoder for it, after export's own check."""
    tokenizer = own_tokenizer([Location(folder)], 0)
    metadata = describe(tiny_model(tokenizer.runtime.size), "fp32", Settings({}), tokenizer)
    prove_tokenizer(tokenizer, metadata)
    return tokenizer, PromptEncoder(metadata, tokenizer.runtime, tokenizer.runtime.size)


def assert_equals_transformers(folder):
    from transformers import AutoTokenizer

    ours, theirs = exported_from(folder)[0].runtime, AutoTokenizer.from_pretrained(folder)
    ids = theirs.encode(TEXT)
    assert ours.encode(TEXT) == ids
    assert ours.decode(ids, skip_special_tokens=False) == theirs.decode(ids)


@pytest.fixture
def source(tmp_path):
    tiny_transformers.save("llama", tmp_path / "in")
    return tmp_path / "in"


def test_everything_about_text_travels_with_the_export(source, tmp_path):
    added = {"6": {"content": "<turn>", "special": True}}
    save_word_level(
        source,
        bos_token="<s>",
        eos_token={"content": "</s>", "__type": "AddedToken"},
        chat_template=TEMPLATE,
        added_tokens_decoder=added,
    )
    save_json(source / "generation_config.json", {"eos_token_id": [6], "top_p": 0.9})
    export_checkpoint(source, tmp_path / "out")
    with Generator(tmp_path / "out", device="cpu") as generator:
        assert generator.metadata.end_tokens == (2, 6)
        assert generator.metadata.defaults.top_p == 0.9
        assert generator.encode(Chat(MESSAGES)) == [1, 3, 4, 6, 5]
        replies = generator.generate(["hello"] * 20, Sampling(max_tokens=8, temperature=2))
        stopped = generator.generate("hello", Sampling(logit_bias={1: 100}, stop="<s>"))
    assert max(max(reply.token_ids, default=0) for reply in replies) <= 6  # the rest is padding
    assert (list(stopped.token_ids), stopped.text, stopped.finish_reason) == ([1], "", "stop")


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (byte_level, {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
        (byte_level, {"tokenizer_class": "GPTNeoXTokenizer", "add_bos_token": True}),
        (byte_level, {"tokenizer_class": "PreTrainedTokenizerFast", "split_special_tokens": True}),
        (byte_level, {"additional_special_tokens": ["cat"], "clean_up_tokenization_spaces": True}),
        (
            byte_level,
            {
                "clean_up_tokenization_spaces": True,
                "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True,
            },
        ),
        (sentencepiece, {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        (sentencepiece, {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
        (sentencepiece, {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
    ],
)
def test_the_settings_beside_tokenizer_json_act_as_in_transformers(build, settings, tmp_path):
    build().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text('{"model_type": "mamba2"}')
    assert_equals_transformers(tmp_path)


def test_vocab_json_and_merges_are_read_with_the_tokens_listed_beside_them(tmp_path):
    backend = byte_level()
    backend.model.save(str(tmp_path))
    for name, value in {
        "tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True},
        "special_tokens_map.json": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<s>"},
        "added_tokens.json": {"isn't": backend.get_vocab_size()},
    }.items():
        (tmp_path / name).write_text(json.dumps(value))
    assert_equals_transformers(tmp_path)
    assert exported_from(tmp_path)[0].runtime.encode("isn't") == [0, backend.get_vocab_size()]


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize("model_type", ["mamba2", "llama", None])
def test_a_bare_sentencepiece_model_keeps_its_own_rules(kind, model_type, tmp_path):
    import sentencepiece

    text, proto = "Hello world, this is a test", io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([text, TEXT] * 9),
        model_writer=proto,
        model_type=kind,
        vocab_size=300,
        hard_vocab_limit=False,
        byte_fallback=True,
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(proto.getvalue())
    save_json(tmp_path / "config.json", {"model_type": model_type} if model_type else {})
    ours = exported_from(tmp_path)[0].runtime
    ids = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue()).encode(text + " 赋")
    assert ours.encode(text + " 赋", add_special_tokens=False) == ids
    assert ours.decode(ids) == text + " 赋"


def test_a_tokenizer_json_is_not_rebuilt_as_a_class_that_garbles_it(tmp_path):
    backend = sentencepiece()
    backend.save(str(tmp_path / "tokenizer.json"))
    save_json(tmp_path / "config.json", {"model_type": "mamba"})
    tokenizer, _ = exported_from(tmp_path)
    assert tokenizer.runtime.encode(TEXT) == backend.encode(TEXT).ids
    assert "GPTNeoXTokenizer" in tokenizer.notes[0]


def test_a_vocabulary_that_is_not_for_english_keeps_its_own_rules(tmp_path):
    save_word_level(tmp_path, ["<unk>", "ACG", "TTA"], unk_token="<unk>")
    save_json(tmp_path / "config.json", {"model_type": "mamba"})
    assert exported_from(tmp_path)[0].runtime.encode("TTA ACG") == [2, 1]


def test_a_guessed_class_that_changes_the_ids_is_followed_and_reported(tmp_path):
    backend = byte_level()
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    assert_equals_transformers(tmp_path)
    assert "pass --tokenizer" in exported_from(tmp_path)[0].notes[0]
    as_it_is = named_tokenizer(tmp_path / "tokenizer.json", None).runtime
    assert as_it_is.encode("The Cat") == backend.encode("the cat").ids


@pytest.mark.parametrize("where", ["chat_template.jinja", "chat_template.json", "a list"])
def test_chat_templates_are_found_wherever_they_were_saved(tmp_path, where):
    named = [{"name": "tool_use", "template": "world"}, {"name": "default", "template": TEMPLATE}]
    save_word_level(tmp_path, chat_template=named if where == "a list" else None)
    if where.endswith(".jinja"):
        (tmp_path / where).write_text(TEMPLATE, encoding="utf-8-sig")
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("world")
    elif where.endswith(".json"):
        save_json(tmp_path / where, {"chat_template": TEMPLATE})
    _, encoder = exported_from(tmp_path)
    assert encoder.encode(Chat(MESSAGES)).tolist() == [3, 4, 0, 5]
    if where != "chat_template.json":
        assert encoder.encode(Chat(MESSAGES, tools=[])).tolist() == [5]


def test_an_adapters_chat_template_goes_with_its_bases_tokenizer(tmp_path):
    base, adapter = save_word_level(tmp_path / "base", chat_template="user"), tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer = own_tokenizer([Location(adapter), Location(base)], 6)
    assert tokenizer.chat_templates == {"default": TEMPLATE}


@pytest.mark.parametrize("lost", ["ids of", "ids of a chat"])
def test_the_check_refuses_a_tokenizer_that_differs_from_transformers(tmp_path, lost):
    tokenizer, _ = exported_from(save_word_level(tmp_path, chat_template=TEMPLATE))
    metadata = describe(tiny_model(6), "fp32", Settings({}), tokenizer)
    if lost == "ids of a chat":
        metadata = dataclasses.replace(metadata, chat_template="hello")
    else:
        tokenizer.reference.add_tokens(["test."])
    with pytest.raises(ExportError, match=lost):
        prove_tokenizer(tokenizer, metadata)


def test_a_tokenizer_that_cannot_be_read_is_refused(tmp_path):
    with pytest.raises(ExportError, match=r"has no tokenizer\.json"):
        named_tokenizer(tmp_path, None)
    save_word_level(tmp_path, auto_map={"AutoTokenizer": ["mine.MyTokenizer", None]})
    with pytest.raises(ExportError, match=r"auto_map.*--tokenizer"):
        named_tokenizer(tmp_path, None)
    assert named_tokenizer(tmp_path / "tokenizer.json", None).runtime.encode("world") == [5]
    for damaged in ('{"version": ', '{"version": "1.0"}'):
        (save_word_level(tmp_path) / "tokenizer.json").write_text(damaged)
        with pytest.raises((ExportError, ValueError), match=r"tokenizer\.json is not"):
            named_tokenizer(tmp_path, None)


def test_a_tokenizer_with_more_tokens_than_the_model_is_kept_only_if_it_is_its_own(tmp_path):
    tokenizer = named_tokenizer(save_word_level(tmp_path, [*WORDS, *"abcdef"]), None)
    with pytest.raises(ExportError, match="12 tokens and the model only 8"):
        check_fit(tokenizer, tiny_model(8), is_own=False)
    assert "the model only 8" in check_fit(tokenizer, tiny_model(8), is_own=True)[0]


def test_a_far_smaller_tokenizer_is_refused_unless_the_model_shuns_the_other_ids(tmp_path):
    words = [*WORDS, *map(str, range(50_000 - len(WORDS)))]
    tokenizer, model = named_tokenizer(save_word_level(tmp_path, words), None), tiny_model(128_256)
    with pytest.raises(ExportError, match=r"50000 tokens and the model 128256.*Llama-3\.1"):
        check_fit(tokenizer, model, is_own=True)
    assert check_fit(tokenizer, tiny_model(50_432), is_own=False) == ()
    with torch.no_grad():  # as training leaves the rows of ids that never occur
        model.embedding[:50_000] += 2
        model.embedding[50_000:] -= 2
    assert check_fit(tokenizer, model, is_own=False) == ()


def test_without_a_tokenizer_a_vocabulary_of_256_is_bytes_and_any_other_gets_a_note(tmp_path):
    assert own_tokenizer([Location(tmp_path)], 256).runtime.encode("é") == [0xC3, 0xA9]
    assert own_tokenizer([Location(tmp_path)], 50277) is None
    (note,) = check_fit(None, tiny_model(50277), is_own=True)
    assert "--tokenizer" in note and "gpt-neox-20b" in note


def test_padding_stays_padding_under_a_tokenizer_that_reaches_into_it(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("mamba2"), tmp_path / "in", copy_function=shutil.copyfile)
    save_json(source / "config.json", read_json(source / "config.json") | {"vocab_size": 250})
    tokenizer = named_tokenizer("bytes", None)
    assert describe(load(source), "fp32", Settings({}), tokenizer).token_count == 250


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai-community/gpt2",
        "google-t5/t5-small",
        "FacebookAI/xlm-roberta-base",
        "google-bert/bert-base-uncased",
    ],
)
def test_a_published_tokenizer_equals_transformers(name):
    from transformers import AutoTokenizer

    tokenizer, theirs = named_tokenizer(name, None), AutoTokenizer.from_pretrained(name)
    prove_tokenizer(tokenizer, describe(tiny_model(8), "fp32", Settings({}), tokenizer))
    assert tokenizer.runtime.encode(TEXT) == theirs.encode(TEXT)
    assert tokenizer.notes == ()
