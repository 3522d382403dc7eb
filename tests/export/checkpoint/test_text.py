"""The tokenizer, chat template, end tokens and generation defaults that travel with an export."""

import json
import shutil

import pytest
import tokenizers

from ssmrt.export import ExportError, export_checkpoint
from ssmrt.export.checkpoint.description import describe, tokenizer_notes
from ssmrt.export.checkpoint.tokenizer import find_tokenizer
from ssmrt.models import load, read_json
from ssmrt.runtime import Chat, Generator, Sampling
from tests.models import tiny_transformers

WORDS = ["<unk>", "<s>", "</s>", "user", "hello", "world"]
TEMPLATE = "{{ bos_token }}{% for m in messages %} {{ m.role }} {{ m.content }}{% endfor %}"


def save_json(path, value):
    """As Notepad would."""
    path.write_text(json.dumps(value, indent=1), encoding="utf-8-sig", newline="\r\n")


def save_tokenizer(folder, words=WORDS, **settings):
    folder.mkdir(exist_ok=True)
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.enable_truncation(2)
    save_json(folder / "tokenizer.json", json.loads(backend.to_str()))
    save_json(folder / "tokenizer_config.json", settings)
    return folder


@pytest.fixture
def source(tmp_path):
    tiny_transformers.save("llama", tmp_path / "in")
    return tmp_path / "in"


def test_everything_about_text_travels_with_the_export(source, tmp_path):
    added = {"6": {"content": "<turn>", "special": True}}
    save_tokenizer(
        source,
        bos_token="<s>",
        eos_token={"content": "</s>"},
        chat_template=TEMPLATE,
        added_tokens_decoder=added,
    )
    save_json(source / "generation_config.json", {"eos_token_id": [6], "top_p": 0.9})
    export_checkpoint(source, tmp_path / "out")
    with Generator(tmp_path / "out", device="cpu") as generator:
        assert generator.metadata.end_tokens == (2, 6)
        assert generator.metadata.defaults.top_p == 0.9
        chat = Chat([{"role": "user", "content": "hello <turn> world"}])
        assert generator.encode(chat) == [1, 3, 4, 6, 5]
        replies = generator.generate(["hello"] * 20, Sampling(max_tokens=8, temperature=2))
    assert max(max(reply.token_ids, default=0) for reply in replies) <= 6  # the rest is padding


def test_a_checkpoint_without_a_tokenizer_names_the_option(source, tmp_path):
    assert "--tokenizer" in str(export_checkpoint(source, tmp_path / "out"))


def test_a_vocabulary_of_256_is_bytes(checkpoint):
    folder = checkpoint("mamba2")
    assert find_tokenizer(None, folder, load(folder).config).backend is None


@pytest.mark.parametrize("where", ["chat_template.jinja", "chat_template.json", "a list"])
def test_the_chat_template_is_found_wherever_it_was_saved(source, tmp_path, where):
    listed = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}]
    folder = save_tokenizer(tmp_path / "text", chat_template=listed if where == "a list" else "no")
    if where.endswith(".jinja"):
        (folder / where).write_text(TEMPLATE, encoding="utf-8-sig")
    elif where.endswith(".json"):
        save_json(folder / where, {"chat_template": TEMPLATE})
    assert find_tokenizer(folder, source, load(source).config).chat_template == TEMPLATE


def test_a_tokenizer_that_cannot_serve_is_refused(source, tmp_path):
    config = load(source).config
    large = save_tokenizer(tmp_path / "large", [*WORDS, *map(str, range(config.vocab_size))])
    with pytest.raises(ExportError, match=f"the model only {config.vocab_size}"):
        find_tokenizer(large, source, config)
    (note,) = tokenizer_notes(find_tokenizer(None, large, config), config)  # its own is kept
    assert f"the model only {config.vocab_size}" in note
    with pytest.raises(ExportError, match=r"has no tokenizer\.json"):
        find_tokenizer(tmp_path, source, config)
    (large / "tokenizer.json").write_text('{"version": ')
    with pytest.raises(ExportError, match="is not a tokenizer"):
        find_tokenizer(large, source, config)


def test_generation_defaults_are_checked_and_greedy_is_kept(source):
    save_json(source / "generation_config.json", {"do_sample": False, "temperature": 0.7})
    assert describe(load(source), "fp32", source, None).defaults.temperature == 0
    save_json(source / "generation_config.json", {"top_p": "most"})
    with pytest.raises(ExportError, match=r"generation_config\.json.*top_p"):
        describe(load(source), "fp32", source, None)


def test_tokens_that_older_releases_saved_elsewhere_are_found(source, tmp_path):
    folder = save_tokenizer(tmp_path / "text")
    save_json(folder / "added_tokens.json", {"<end>": 7, "<turn>": 6})
    save_json(folder / "config.json", {"bos_token_id": 4, "eos_token_id": 7})
    tokenizer = find_tokenizer(folder, source, load(source).config)
    assert tokenizer.backend.encode("hello<turn>world<end>").ids == [4, 6, 5, 7]
    assert tokenizer.special_tokens == {"eos_token": "<end>"}  # 4 is an ordinary word


def test_padding_stays_padding_under_a_tokenizer_that_reaches_into_it(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("mamba2"), tmp_path / "in", copy_function=shutil.copyfile)
    save_json(source / "config.json", read_json(source / "config.json") | {"vocab_size": 250})
    model = load(source)
    tokenizer = find_tokenizer("bytes", source, model.config)
    assert describe(model, "fp32", source, tokenizer).token_count == 250
