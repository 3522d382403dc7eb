"""A saved chat and the messages that follow it give the prompt of the whole chat."""

import pytest

from ssmrt.runtime import Chat, Sampling
from tests.runtime.chat.puppet import CLOCK, WEATHER, Puppet
from tests.runtime.chat.templates import REAL, SPECIAL_TOKENS, source

# As in Qwen's, the tools follow the system message, and system messages and results share a turn.
MERGING = (
    "{{ tools | tojson if messages[0].role != 'system' }}"
    "{% for m in messages %}"
    "{% if loop.first or loop.previtem.role != m.role or m.role == 'user' %}"
    "<|im_start|>{{ m.role + '\\n' }}{% endif %}<text>{{ m.content }}</text>"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{% if loop.last or loop.nextitem.role != m.role or m.role == 'user' %}"
    "{{ tools | tojson if m.role == 'system' }}<|im_end|>\n{% endif %}"
    "{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
SYSTEM = {"role": "system", "content": "A document."}
USER = {"role": "user", "content": "Who?"}
ANSWER = {"role": "assistant", "content": "Ada."}
CALLS = [
    {"id": name, "type": "function", "function": {"name": "get_time", "arguments": "{}"}}
    for name in ("first1234", "second123")
]
CALLED = [USER, {"role": "assistant", "content": "", "tool_calls": CALLS}]
RESULTS = [{"role": "tool", "tool_call_id": call["id"], "content": "Noon."} for call in CALLS]
TOOLS = [WEATHER, CLOCK]


@pytest.fixture(scope="module", params=["merging", *REAL])
def template(request):
    return request.param


@pytest.fixture(scope="module")
def generator(template, tmp_path_factory):
    text = MERGING if template == "merging" else source(template)
    folder = tmp_path_factory.mktemp("puppet")
    with Puppet(folder, {}, text, special_tokens=SPECIAL_TOKENS).open() as opened:
        yield opened


def resumed(generator, saved, new):
    state = generator.prefill(Chat(saved, tools=TOOLS, add_generation_prompt=False))
    with generator.submit(Chat(new), Sampling(max_tokens=1), state=state) as request:
        return as_text(generator, request.prompt_ids)


def whole(generator, messages):
    return as_text(generator, generator.encode(Chat(messages, tools=TOOLS)))


def as_text(generator, tokens):
    return generator.tokenizer.decode(tokens, skip_special_tokens=False)


@pytest.mark.parametrize(
    ("saved", "new"),
    [
        ([SYSTEM], [USER]),
        ([SYSTEM], [{"role": "system", "content": "Be brief."}, USER]),
        ([*CALLED, *RESULTS], []),
        ([*CALLED, RESULTS[0]], RESULTS[1:]),
    ],
    ids=["system", "second system", "results", "second result"],
)
def test_nothing_is_written_twice_or_left_out(generator, saved, new):
    assert resumed(generator, saved, new) == whole(generator, [*saved, *new])


@pytest.mark.parametrize("template", ["merging"], indirect=True)
def test_new_turns_that_equal_the_last_saved_ones_are_kept(generator):
    for saved, new in (([SYSTEM, USER], [USER]), ([USER, ANSWER], [USER, ANSWER, USER])):
        assert resumed(generator, saved, new) == whole(generator, [*saved, *new])


@pytest.mark.parametrize("template", ["merging", "Qwen3.5-4B"], indirect=True)
@pytest.mark.parametrize("saved", [[SYSTEM], [SYSTEM, USER]])
def test_a_system_prompt_that_is_sent_with_every_request_is_read_once(generator, saved):
    assert resumed(generator, saved, [SYSTEM, USER]) == whole(generator, [*saved, USER])
