"""/v1/responses, through OpenAI's own client and against its types."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from ssmrt.server.responses_api import archive
from tests.server.agents.scene import ANSWER, FUNCTION, QUESTION, TOOL, serving_puppet, user
from tests.server.test_openai import connect

pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer")
TOOLS = [{"type": "function", **FUNCTION}]


@pytest.fixture(scope="module")
def client(server):
    with connect(server) as client:
        yield client


def respond(client, stream, **asked):
    if not stream:
        return client.responses.create(model="m", **asked)
    with client.responses.stream(model="m", **asked) as events:
        return events.get_final_response()


def results_for(response):
    return [
        {"type": "function_call_output", "call_id": item.call_id, "output": "sunny in there"}
        for item in response.output
        if item.type == "function_call"
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_every_way_to_carry_on_gives_the_prompt_of_a_chat_completion(client, server, stream):
    common = {"tools": TOOLS, "instructions": "Be brief."}
    first = respond(client, stream, input=QUESTION, **common)
    reasoning, _, *calls = first.output
    assert (reasoning.content[0].text, first.output_text) == ("I need the tool.", "Looking.")
    assert [json.loads(call.arguments)["city"] for call in calls] == ["Oslo", "Rome"]

    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    prompts = set()
    for at, way in enumerate(
        [
            {"input": [user(QUESTION), *first.output, *results_for(first)], "store": False},
            {"input": [user(QUESTION), *references, *results_for(first)]},
            {"input": results_for(first), "previous_response_id": first.id},
        ]
    ):
        server.puppet.prompts.clear()
        salt = f"{stream} {at}"
        assert respond(client, stream, **way, **common, prompt_cache_key=salt).output_text == ANSWER
        prompts.add(server.puppet.prompts[0])

    messages = [{"role": "system", "content": "Be brief."}, user(QUESTION)]
    reply = client.chat.completions.create(model="m", messages=messages, tools=[TOOL])
    messages += [reply.choices[0].message, *[{"role": "tool", "content": "sunny in there"}] * 2]
    server.puppet.prompts.clear()
    client.chat.completions.create(
        model="m", messages=messages, tools=[TOOL], prompt_cache_key=str(stream)
    )
    assert prompts == {server.puppet.prompts[0]}


@pytest.mark.parametrize("more", [{}, {"reasoning": {"summary": "auto"}}, {"max_output_tokens": 9}])
def test_events_fit_the_clients_types_and_add_up_to_the_response(server, more):
    body = {"input": QUESTION, "tools": TOOLS, "tool_choice": "auto", "stream": True, **more}
    frames = server.post("/v1/responses", json=body).text.strip().split("\n\n")
    events = [json.loads(frame.partition("data: ")[2]) for frame in frames]
    assert [frame.split()[1] for frame in frames] == [event["type"] for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    final = events[-1]["response"]
    assert final["status"] == ("incomplete" if "max_output_tokens" in more else "completed")
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == final["output"]
    for item in final["output"]:
        deltas = [e["delta"] for e in events if "delta" in e and e["item_id"] == item["id"]]
        parts = item.get("content") or item.get("summary") or [{"text": item["arguments"]}]
        assert "".join(deltas) == parts[0]["text"]
    assert Response.model_validate(server.get(f"/v1/responses/{final['id']}").json()).output


def test_a_schema_and_a_forced_tool(client):
    class Place(pydantic.BaseModel):
        city: str

    parsed = client.responses.parse(model="m", input="Name a city", text_format=Place)
    assert parsed.output_parsed == Place(city="Bern")
    again = [user("Name a city"), *parsed.output, user("Hello")]
    assert respond(client, False, input=again).output_text == "Hi there."
    forced = {"type": "function", "name": "get_weather"}
    [*_, call] = respond(client, True, input="Hello", tools=TOOLS, tool_choice=forced).output
    assert Place.model_validate_json(call.arguments) and call.status == "completed"


def test_responses_belong_to_their_key_and_the_oldest_are_forgotten(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_RESPONSES", 2)
    with serving_puppet(tmp_path, api_key=["none", "other"]) as server, connect(server) as client:
        oldest, kept, deleted = (respond(client, False, input="Hello").id for _ in range(3))
        unstored = respond(client, False, input="Hello", store=False).id
        client.responses.delete(deleted)
        assert client.responses.retrieve(kept).output_text == "Hi there."
        for asker, name in [(client, n) for n in (oldest, deleted, unstored, "../x")] + [
            (client.with_options(api_key="other"), kept)
        ]:
            with pytest.raises(openai.NotFoundError) as caught:
                respond(asker, False, input="Hello", previous_response_id=name)
            assert caught.value.code == "previous_response_not_found"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "web_search", "name": "a"}]}, "tools.0.type"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input.0.content.0.type",
        ),
        ({"input": [{"type": "computer_call"}]}, "input.0"),
        ({"input": []}, "input"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, param):
    response = server.post("/v1/responses", json={"input": "Hello", **fields})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_failure_in_a_stream_reaches_the_client(tmp_path):
    with serving_puppet(tmp_path, state_quota_bytes=10) as server, connect(server) as client:
        events = []
        with pytest.raises(openai.APIError, match="quota"):
            asked = {"input": "Hello", "stream": True, "extra_body": {"save_state": "a"}}
            events.extend(client.responses.create(model="m", **asked))
    assert (events[-1].type, events[-1].response.status) == ("response.failed", "failed")
