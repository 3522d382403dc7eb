"""genai's tokenizer and chat template, as export rewrites or refuses them."""

import json
from dataclasses import replace

import onnxruntime_genai as genai
import pytest
from tokenizers import Regex, normalizers, pre_tokenizers, processors

from ssmrt.export.checkpoint.tokenizer import named_tokenizer
from ssmrt.export.genai.chat_template import genai_template
from ssmrt.export.genai.tokenizer import genai_tokenizer
from ssmrt.runtime import Chat
from ssmrt.runtime.format.metadata import LanguageMetadata
from ssmrt.runtime.text.chat import ChatTemplate
from tests.export.genai.tiny import SPECIAL_TOKENS, save_tokenizer, train
from tests.runtime.chat import templates

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
STEPS = {
    "digits": [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)],
    "qwen": [
        pre_tokenizers.Split(Regex(QWEN_PATTERN), "isolated"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    ],
}
TEXT = "x =  22 and\n    \n    y = 333\u00a0\u00a0\n é"
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"required": ["é"]}}}]
METADATA = LanguageMetadata(
    family="llama",
    dtype="fp32",
    token_count=400,
    fingerprint="",
    special_tokens=SPECIAL_TOKENS | {"pad_token": "<pad>"},
)


def converted(tokenizer, folder):
    return genai_tokenizer(named_tokenizer(save_tokenizer(tokenizer, folder), None))


def in_genai(folder, files=None):
    config = {"model": {"type": "decoder", "context_length": 1}}
    for name, content in {
        "genai_config.json": json.dumps(config).encode(),
        **(files or {}),
    }.items():
        (folder / name).write_bytes(content)
    return genai.Tokenizer(str(folder))


@pytest.mark.parametrize("steps", STEPS)
def test_a_rewrite_cures_the_steps_that_genai_gets_wrong(steps, tmp_path):
    tokenizer = train()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(STEPS[steps])
    result, expected = converted(tokenizer, tmp_path), tokenizer.encode(TEXT).ids
    assert in_genai(tmp_path).encode(TEXT).tolist() != expected
    assert result.problem is None
    theirs = in_genai(tmp_path, result.files)
    assert theirs.encode(TEXT).tolist() == expected
    assert theirs.decode(theirs.encode(spaces := " " * 50_000 + "a")) == spaces


def test_the_opening_token_is_added_on_request(tmp_path):
    tokenizer = train()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    result = converted(tokenizer, tmp_path)
    theirs = in_genai(tmp_path, result.files)
    theirs.update_options(add_special_tokens="true")
    assert result.problem is None and theirs.encode(TEXT).tolist() == tokenizer.encode(TEXT).ids


@pytest.mark.parametrize(
    ("normalizer", "problem"),
    [
        (normalizers.NFC(), r"for 'cafe\u0301"),
        (normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()]), "for 'Hello world"),
    ],
)
def test_a_difference_without_a_cure_is_named(normalizer, problem, tmp_path):
    tokenizer = train()
    tokenizer.normalizer = normalizer
    found = converted(tokenizer, tmp_path).problem
    assert found.startswith(problem)
    assert ("normalises to NFC gets the right ids" in found) == ("cafe" in problem)


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    """Converts a template, and returns that with genai's rendering of a chat, and Jinja's."""
    folder = save_tokenizer(train(), tmp_path_factory.mktemp("tokenizer"))
    files, theirs = {path.name: path.read_bytes() for path in folder.iterdir()}, in_genai(folder)

    def convert(source, with_tools=None):
        metadata = replace(METADATA, chat_template=source, tool_chat_template=with_tools)
        template = genai_template(metadata, files)

        def both(content, tools=None):
            messages = [{"role": "user", "content": content}]
            options = {"tools": json.dumps(tools)} if tools else {}
            ours = ChatTemplate(with_tools if tools else source, METADATA.special_tokens)
            return (
                theirs.apply_chat_template(
                    json.dumps(messages), template_str=template.source, **options
                ),
                ours.render(Chat(messages, tools=tools)),
            )

        return template, both

    return convert


def test_a_template_is_translated_to_what_minja_has(render):
    source = r"""{% macro mark(text, end='\u2026') %}[{{ text }}{{ end }}]{% endmacro %}
    {% set seen = namespace(count=0) %}
    {% for message in messages if message.role != 'tool' %}
      {% if '/quiet' in message.content and 'loud' not in message.content %}
        {{ mark(message.content.replace('/quiet', '') | trim ~ '"\\') }}
      {% elif message.role in ('system', 'assistant') %}{% continue %}
      {% else %}
        {{ pad_token + message.content[1:] | replace('a', 'b') + messages | first | tojson }}
      {% endif %}
      {% set seen.count = seen.count + 2 * 3 - 1 %}
    {% endfor %}
    {% set tail %}{{ 1 < seen.count < 9 }}{% raw %}{{ }}{% endraw %}{% endset %}{{ tail }}"""
    template, both = render(source, "{{ tools | tojson(ensure_ascii=False) }}")
    assert template.problem is None and template.note is None
    for chat in [(" a /quiet b",), ("a /quiet loud",), ("plain",), ("", TOOLS)]:
        actual, expected = both(*chat)
        assert actual == expected


def test_a_template_that_genai_cannot_render_is_named(render):
    template, _ = render("{{ messages[0].content | wordwrap(5) }}")
    assert template.problem.startswith("onnxruntime-genai's chat template fails on the chat [{\"")


def test_a_template_that_differs_only_with_tools_refuses_them(render):
    template, both = render("{{ messages[0].content }}", "{{ tools[0].x | default(none) }}")
    assert template.problem is None and template.note.endswith("refuses tools")
    assert both("Hi") == ("Hi", "Hi")
    with pytest.raises(RuntimeError, match="renders the tools of this chat template wrongly"):
        both("Hi", TOOLS)


@pytest.mark.slow
@pytest.mark.parametrize("name", templates.REAL)
def test_published_templates_are_rendered_as_in_transformers(render, name):
    assert render(templates.source(name))[0].problem is None
