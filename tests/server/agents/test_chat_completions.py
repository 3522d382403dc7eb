"""Tools, reasoning, constraints and hints on /v1/chat/completions, through OpenAI's own client."""

import json
import re

import openai
import pydantic
import pytest

from ssmrt.runtime import Chat, Generator, Sampling
from ssmrt.server.http import events
from tests.server.agents.scene import ANSWER, PARAMETERS, QUESTION, TOOL, user
from tests.server.test_openai import connect

pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer")
CLOCK = {"type": "function", "function": {"name": "get_time"}}


@pytest.fixture(scope="module")
def client(server):
    with connect(server) as client:
        yield client


def complete(client, stream, **asked):
    if not stream:
        return client.chat.completions.create(model="m", **asked)
    with client.chat.completions.stream(
        model="m", stream_options={"include_usage": True}, **asked
    ) as chunks:
        return chunks.get_final_completion()


def calls_of(choice):
    calls = choice.message.tool_calls or ()
    return [(each.function.name, json.loads(each.function.arguments)) for each in calls]


@pytest.mark.parametrize("stream", [False, True])
def test_an_agent_calls_tools_in_parallel_and_gets_its_answer(client, server, stream):
    messages = [user(QUESTION)]
    first = complete(client, stream, messages=messages, tools=[TOOL])
    [choice] = first.choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Looking.")
    assert choice.message.reasoning_content == "I need the tool."
    assert calls_of(choice) == [("get_weather", {"city": city}) for city in ("Oslo", "Rome")]
    assert first.usage.completion_tokens_details.reasoning_tokens == 20

    messages.append(choice.message.model_dump())
    for each in choice.message.tool_calls:
        messages.append({"role": "tool", "tool_call_id": each.id, "content": "sunny in there"})
    second = complete(client, stream, messages=messages, tools=[TOOL])
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == (ANSWER, "stop")
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    assert "<think>\nI need the tool.\n</think>\n\nLooking.<tool_call>" in server.puppet.prompts[-1]


@pytest.mark.parametrize("stream", [False, True])
def test_every_tool_choice(client, stream):
    def choose(text, tool_choice, **more):
        asked = {"messages": [user(text)], "tools": [TOOL, CLOCK], "tool_choice": tool_choice}
        return complete(client, stream, **asked, **more, seed=0).choices

    clock = {"type": "function", "function": {"name": "get_time"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [clock]}}
    assert calls_of(*choose("Hello", "auto")) == calls_of(*choose(QUESTION, "none")) == []
    assert calls_of(*choose(QUESTION, clock)) == [("get_time", {})]
    assert {name for name, _ in calls_of(*choose("Hello", allowed))} == {"get_time"}
    assert len(calls_of(*choose(QUESTION, "auto", parallel_tool_calls=False))) == 1
    for choice in choose(QUESTION, "required", n=2):
        assert choice.finish_reason == "tool_calls" and len(calls_of(choice)) >= 1


def test_a_call_that_is_cut_off_is_not_reported_as_made(client):
    asked = {"messages": [user(QUESTION)], "tools": [TOOL], "max_tokens": 70}
    [choice] = complete(client, False, **asked).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert choice.message.content.startswith('Looking.\n<tool_call>\n{"name"')


def test_a_schema_applies_after_the_reasoning(client):
    class Place(pydantic.BaseModel):
        city: str

    asked = {"model": "m", "messages": [user("Name a city")], "response_format": Place}
    message = client.chat.completions.parse(**asked).choices[0].message
    assert (message.parsed, message.reasoning_content) == (Place(city="Bern"), "Any will do.")


@pytest.mark.parametrize(
    ("fields", "thought"),
    [
        ({"reasoning_effort": "none"}, 0),
        ({"reasoning_effort": "minimal"}, 254),
        ({"reasoning_effort": "high"}, 399),
        ({"thinking_token_budget": 6}, 4),
        ({"chat_template_kwargs": {"enable_thinking": False}}, 0),
    ],
)
def test_the_reasoning_can_be_bounded_or_turned_off(server, fields, thought):
    body = {"messages": [user("Think")], "guided_choice": ["Three. Four."], **fields}
    message = server.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
    assert (len(message.get("reasoning_content", "")), message["content"]) == (
        thought,
        "Three. Four.",
    )


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": "[0-9]{4}"}, "[0-9]{4}"),
        ({"structured_outputs": {"regex": "H. x"}}, "Hi x"),
        ({"structured_outputs": {"choice": ["Ho", "no"]}}, "Ho"),
        ({"structured_outputs": {"grammar": 'root ::= "Hi" "!"'}}, "Hi!"),
        ({"guided_grammar": 'start: "Hi" "?"'}, r"Hi\?"),
        ({"structured_outputs": {"json": PARAMETERS}}, r'\{"city":.*\}'),
        ({"guided_json": json.dumps(PARAMETERS)}, r'\{"city":.*\}'),
        ({"stop_token_ids": [32]}, "Hi"),
        ({"min_tokens": 11, "max_tokens": 11}, r"Hi there\..+"),
    ],
    ids=range(9),
)
def test_vllms_fields_work_on_both_routes(server, fields, pattern):
    asked = {"temperature": 0, "max_tokens": 60} | fields
    prompt = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert re.fullmatch(pattern, server.text(prompt, **asked), re.S)
    body = {"messages": [user("Hello")], "logit_bias": {"256": -100}, **asked}
    [choice] = server.post("/v1/chat/completions", json=body).json()["choices"]
    assert re.fullmatch(pattern, choice["message"]["content"], re.S)


def test_the_last_message_is_continued(client):
    messages = [user("Hello"), {"role": "assistant", "content": "Hi"}]
    options = {"continue_final_message": True, "add_generation_prompt": False}
    reply = complete(client, False, messages=messages, extra_body=options)
    assert reply.choices[0].message.content == " there."


def test_hints_and_nulls_change_nothing(server):
    cache = {"cache_control": {"type": "ephemeral"}}
    part = {"type": "text", "text": "Hello", **cache}
    message = {"role": "user", "content": [part], "id": "m1", "tool_calls": None, "new": None}
    hints = {"store": True, "service_tier": "flex", "metadata": {"a": 1}, "audio": None, "n": None}
    tool = {"type": "function", "function": TOOL["function"] | {"strict": None}, **cache}
    replies = [
        server.post("/v1/chat/completions", json=body).json()
        for body in (
            {"messages": [message], "tools": [tool], "tool_choice": None, **hints},
            {"messages": [user("Hello")], "tools": [TOOL]},
        )
    ]
    assert replies[0]["choices"] == replies[1]["choices"]
    assert replies[0]["usage"]["prompt_tokens"] == replies[1]["usage"]["prompt_tokens"]


BROKEN_CALL = {"id": "a", "function": {"name": "f", "arguments": '{"a": '}}


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"temprature": 0}, "unknown_parameter", "did you mean 'temperature'?"),
        ({"messages": [{"role": "user", "contents": "a"}]}, "unknown_parameter", "mean 'content'"),
        ({"web_search_options": {}}, "unsupported_parameter", "leave it out"),
        ({"messages": [user("a" * 9000)]}, "context_length_exceeded", "maximum context length is"),
        ({"messages": [user("a" * 99000)]}, "context_length_exceeded", "maximum context length is"),
        ({"messages": None}, "invalid_type", "messages"),
        ({"tools": [{"type": "function"}]}, "missing_required_parameter", "tools.0.function"),
        ({"tool_choice": "any"}, "invalid_value", "'required'"),
        ({"tools": [TOOL], "tool_choice": CLOCK}, None, "'get_time', which is not among"),
        ({"tools": [TOOL, TOOL]}, None, "both named"),
        ({"messages": [{"role": "assistant", "tool_calls": [BROKEN_CALL]}]}, None, "JSON object"),
        ({"guided_regex": "("}, None, "regex cannot be used"),
        ({"guided_grammar": "root ::= ("}, None, "grammar"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, None, "cannot be combined"),
        ({"min_tokens": 5, "max_tokens": 4}, None, "min_tokens"),
        ({"stop_token_ids": [10**6]}, None, "outside the vocabulary"),
    ],
    ids=range(16),
)
def test_a_refusal_has_openais_code_and_names_the_cause(server, fields, code, words):
    response = server.post("/v1/chat/completions", json={"messages": [user("a")], **fields})
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, code) and words in error["message"]


def test_a_schema_that_cannot_be_enforced_fails_only_a_call_that_must_fit(client):
    tags = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    odd = {"type": "function", "function": {"name": "tag", "parameters": tags}}
    strict = {"type": "function", "function": TOOL["function"] | {"strict": True}}
    asked = {"messages": [user(QUESTION)], "tools": [odd, strict]}
    assert len(calls_of(complete(client, False, **asked).choices[0])) == 2
    with pytest.raises(openai.BadRequestError, match=r"a tool's schema .*uniqueItems"):
        complete(client, False, **asked, tool_choice="required")


def test_a_stream_with_tools_is_kept_alive(client, server, monkeypatch):
    monkeypatch.setattr(events, "_KEEP_ALIVE_SECONDS", 0.001)
    asked = {"messages": [user("Think")], "tools": [TOOL]}
    assert (
        ": keep-alive\n\n"
        in server.post("/v1/chat/completions", json=asked | {"stream": True}).text
    )
    assert complete(client, True, **asked).choices[0].message.content == "Three. Four."


def test_a_remote_generator_gets_the_same_parts(server):
    chat = Chat([user(QUESTION)], tools=[TOOL], tool_choice="auto", parallel_tool_calls=False)
    with Generator(f"{server.url}/m") as remote:
        result = remote.generate(chat, Sampling(stop_token_ids=[0], max_reasoning_tokens=99))
    assert (result.reasoning, result.content) == ("I need the tool.", "Looking.")
    assert [each.arguments for each in result.tool_calls] == ['{"city": "Oslo"}']
