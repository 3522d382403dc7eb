import pytest

from ssmrt.runtime import Chat, InputError, ModelError
from ssmrt.runtime.text.chat import ChatTemplate

TEMPLATE = """{{ bos_token }}
{% set seen = namespace(turns=0) %}
{% if tools %}
    {{ tools | tojson }} {{ tools[0] | tojson(indent=2) }}
{% endif %}
{% for message in messages %}
    {% if message.role == 'note' %}{% continue %}{% endif %}
    {% set seen.turns = seen.turns + 1 %}
    {% if message['role'] == 'assistant' %}
        {% generation %}
{{ message.content | trim }}{{ eos_token }}
        {% endgeneration %}
    {% else %}
<{{ message.role }} {{ seen.turns }}>{{ message.content }}
    {% endif %}
{% endfor %}
{%- if add_generation_prompt %}<assistant {{ strftime_now('%Y') }}>{{ mood }}{% endif %}
{{ documents is none }}
"""
MESSAGES = [
    {"role": "system", "content": "Be <brief> & {{ 7 * 7 }}"},
    {"role": "note", "content": "skipped"},
    {"role": "user", "content": "héllo"},
    {"role": "assistant", "content": " hi "},
]
TOOLS = [{"name": "z<é>", "description": "it's first", "parameters": {"b": 1, "a": None}}]


@pytest.mark.parametrize(("tools", "generation_prompt"), [(None, True), (TOOLS, False)])
def test_it_renders_as_transformers_does(tools, generation_prompt):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    special = {"bos_token": "<s>", "eos_token": "</s>"}
    options = {"tools": tools, "add_generation_prompt": generation_prompt}
    theirs = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE()), chat_template=TEMPLATE, **special
    )
    expected = theirs.apply_chat_template(MESSAGES, tokenize=False, mood="calm", **options)
    chat = Chat(MESSAGES, variables={"mood": "calm"}, **options)
    assert ChatTemplate(TEMPLATE, special).render(chat) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other.txt' %}", "no loader"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
    ],
)
def test_a_template_that_objects_or_leaves_the_sandbox_is_an_input_error(template, message):
    with pytest.raises(InputError, match=message):
        ChatTemplate(template, {}).render(Chat(MESSAGES))


@pytest.mark.parametrize("messages", [[], "hello", [{"content": "no role"}], None])
def test_malformed_messages_are_refused(messages):
    with pytest.raises(InputError, match="message"):
        ChatTemplate("", {}).render(Chat(messages))


def test_a_template_that_does_not_compile_is_the_models_fault():
    with pytest.raises(ModelError, match="does not compile"):
        ChatTemplate("{% for %}", {})
