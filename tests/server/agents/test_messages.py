"""/v1/messages, through Anthropic's own client."""

import re

import anthropic
import pydantic
import pytest

from tests.server.agents.scene import ANSWER, FUNCTION, PARAMETERS, QUESTION, TOOL, user

pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer")
TOOLS = [
    {"name": "get_weather", "description": FUNCTION["description"], "input_schema": PARAMETERS}
]


@pytest.fixture(scope="module")
def client(server):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(
        base_url=server.url, api_key="none", max_retries=0, http_client=http
    ) as client:
        yield client


def create(client, stream, **asked):
    asked = {"model": "m", "max_tokens": 1000} | asked
    if not stream:
        message = client.messages.create(**asked)
        return anthropic.types.Message.model_validate(message.to_dict())
    with client.messages.stream(**asked) as events:
        return events.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
def test_an_agent_calls_tools_in_parallel_and_gets_its_answer(client, server, stream):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    common = {"tools": TOOLS, "system": system, "extra_body": {"cache_salt": str(stream)}}
    first = create(client, stream, messages=[user(QUESTION)], **common)
    thought, text, *uses = first.content
    assert (thought.thinking, text.text) == ("I need the tool.", "Looking.") and thought.signature
    assert [use.input for use in uses] == [{"city": "Oslo"}, {"city": "Rome"}]
    assert first.stop_reason == "tool_use"

    results = [
        {"type": "tool_result", "tool_use_id": uses[0].id, "content": "none", "is_error": True},
        {
            "type": "tool_result",
            "tool_use_id": uses[1].id,
            "content": [{"type": "text", "text": "sunny in Rome"}],
        },
    ]
    messages = [user(QUESTION), {"role": "assistant", "content": first.content}, user(results)]
    server.puppet.prompts.clear()
    second = create(client, stream, messages=messages, **common)
    assert (second.content[-1].text, second.stop_reason) == (ANSWER, "end_turn")
    assert (
        "I need the tool." in server.puppet.prompts[0] and "Error: none" in server.puppet.prompts[0]
    )
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens > 0


def test_the_prompt_is_that_of_a_chat_completion(client, server):
    body = {"messages": [{"role": "system", "content": "S"}, user("Hello")], "tools": [TOOL]}
    usage = server.post("/v1/chat/completions", json=body).json()["usage"]
    asked = {"messages": [user("Hello")], "system": "S", "tools": TOOLS}
    assert client.messages.count_tokens(model="m", **asked).input_tokens == usage["prompt_tokens"]
    assert create(client, False, **asked).usage.cache_read_input_tokens == usage["prompt_tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_each_way_to_stop(client, stream):
    def ending(**asked):
        message = create(client, stream, **{"messages": [user("Hello")]} | asked)
        return message.content[-1].text, message.stop_reason, message.stop_sequence

    assert ending(max_tokens=2) == ("Hi", "max_tokens", None)
    assert ending(stop_sequences=["x", "her"]) == ("Hi t", "stop_sequence", "her")
    prefilled = [user("Hello"), {"role": "assistant", "content": "Hi"}]
    assert ending(messages=prefilled) == (" there.", "end_turn", None)


@pytest.mark.parametrize("stream", [False, True])
def test_every_tool_choice(client, stream):
    def uses(text, max_tokens=1000, **choice):
        asked = {"messages": [user(text)], "tools": TOOLS, "tool_choice": choice}
        content = create(client, stream, **asked, max_tokens=max_tokens).content
        return [block.input for block in content if block.type == "tool_use"]

    assert uses(QUESTION, type="none") == uses("Hello", type="auto") == []
    assert uses(QUESTION, type="auto", disable_parallel_tool_use=True) == [{"city": "Oslo"}]
    assert [each.keys() for each in uses("Hello", type="tool", name="get_weather")] == [{"city"}]
    assert uses("Hello", type="any")[0].keys() == {"city"}


def test_thinking_and_a_schema(client):
    class Place(pydantic.BaseModel):
        city: str

    def kinds(**thinking):
        asked = {"messages": [user("Think")], "thinking": thinking}
        return [len(getattr(b, "thinking", "")) for b in create(client, False, **asked).content]

    assert kinds(type="adaptive") == [399, 0]
    assert kinds(type="enabled", budget_tokens=6)[0] == 4
    assert kinds(type="disabled") == kinds(type="adaptive", display="omitted") == [0]
    asked = {"model": "m", "max_tokens": 99, "messages": [user("Name a city")]}
    assert client.messages.parse(**asked, output_format=Place).parsed_output == Place(city="Bern")


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("asked", "kind", "words"),
    [
        ({"model": "claude"}, "not_found_error", "this server has m"),
        ({"messages": [user("a" * 9000)]}, "invalid_request_error", "prompt is too long"),
        ({"messages": [user([IMAGE])]}, "invalid_request_error", "messages.0.content.0: .*'image'"),
        (
            {"tools": [{"type": "bash_20250124", "name": "bash"}]},
            "invalid_request_error",
            "tools.0",
        ),
    ],
    ids=range(4),
)
def test_errors_have_anthropics_form(client, asked, kind, words):
    with pytest.raises(anthropic.APIStatusError) as caught:
        create(client, False, **{"messages": [user("Hello")]} | asked)
    body = caught.value.body
    assert (body["type"], body["error"]["type"]) == ("error", kind)
    assert re.search(words, body["error"]["message"])
