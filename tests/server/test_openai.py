"""OpenAI's routes, through OpenAI's own client, against upstream's results."""

import json

import numpy as np
import openai
import pydantic
import pytest
import tokenizers

from tests.server.harness import serving
from tests.server.toy_models import write_scripted

# The client marks /v1/completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def connect(server):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=http
    )


@pytest.fixture(scope="module")
def client(trained_server):
    with connect(trained_server) as client:
        yield client


@pytest.fixture(scope="module")
def greedy(upstream):
    return [bytes(upstream[name].tolist()).decode() for name in ("prompt_ids", "greedy_ids")]


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def test_models_are_listed_and_retrieved(client):
    assert [model.id for model in client.models.list()] == ["mamba2"]
    assert client.models.retrieve("mamba2").object == "model"
    with pytest.raises(openai.NotFoundError, match="this server has mamba2") as caught:
        client.completions.create(model="gpt-4", prompt="x")
    assert caught.value.code == "model_not_found"


def test_a_completion_is_upstreams_greedy_text(client, greedy):
    reply = client.completions.create(
        model="mamba2", prompt=greedy[0], max_tokens=48, temperature=0
    )
    assert [(c.text, c.finish_reason) for c in reply.choices] == [(greedy[1], "length")]
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (24, 48, 72)


def test_a_stream_joins_to_the_same_text_and_ends_with_usage(client, greedy):
    *chunks, last = client.completions.create(
        model="mamba2",
        prompt=greedy[0],
        max_tokens=48,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == greedy[1]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 47 + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 48)
    assert len({chunk.id for chunk in chunks}) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("as_ids", [False, True])
def test_choices_are_numbered_prompt_by_prompt(client, trained_server, stream, as_ids):
    texts = ["def ", "import o", "class A("]
    prompts = [list(text.encode()) for text in texts] if as_ids else texts
    reply = client.completions.create(
        model="mamba2", prompt=prompts, n=2, max_tokens=6, temperature=0, echo=True, stream=stream
    )
    found = [""] * 6
    for chunk in reply if stream else [reply]:
        for choice in chunk.choices:
            found[choice.index] += choice.text
    assert found == [text + trained_server.text(text, max_tokens=6) for text in texts for _ in "12"]
    assert stream or (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (20, 36)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echoed_logprobs_are_upstreams(client, upstream, max_tokens):
    ids = upstream["input_ids"][:100].tolist()
    [choice] = client.completions.create(
        model="mamba2", prompt=ids, echo=True, logprobs=2, max_tokens=max_tokens, temperature=0
    ).choices
    expected, found = log_softmax(upstream["logits"][:100]), choice.logprobs
    assert found.token_logprobs[0] is None and found.top_logprobs[0] is None
    np.testing.assert_allclose(found.token_logprobs[1:100], expected[range(99), ids[1:]], atol=1e-3)
    best = [max(top.values()) for top in found.top_logprobs[1:]]
    np.testing.assert_allclose(best, expected.max(-1)[: 99 + max_tokens], atol=1e-3)
    assert "".join(found.tokens) == choice.text
    assert found.text_offset == list(range(100 + max_tokens))


def test_offsets_point_into_the_text_whatever_the_tokenizer_adds(tmp_path):
    path = str(write_scripted(tmp_path / "m") / "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<end> $A", special_tokens=[("<end>", 261)]
    )
    tokenizer.save(path)
    with serving({"m": tmp_path / "m"}) as server:

        def echo(prompt):
            asked = {"echo": True, "logprobs": 0, "max_tokens": 4, "ignore_eos": True}
            [choice] = server.complete(prompt, **asked).json()["choices"]
            return choice["text"], choice["logprobs"]["text_offset"]

        # Read as <end>, a space, x and n; the reply is the two bytes of U+0085, <end> and a.
        assert echo("xn") == ("xn\x85a", [0, 0, 0, 1, 2, 2, 3, 3])
        assert echo([261, 110]) == ("<end>n\x85a", [0, 5, 6, 6, 7, 7])


def test_chat_continues_the_rendered_template(client, trained_server):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "def f(x):"}]},
    ]
    expected = trained_server.text("<system>Be brief.\n<user>def f(x):\n<assistant>", max_tokens=12)
    asked = {"model": "mamba2", "messages": messages, "max_completion_tokens": 12, "temperature": 0}
    [choice] = client.chat.completions.create(**asked, logprobs=True, top_logprobs=3).choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected)
    assert bytes(b for token in choice.logprobs.content for b in token.bytes).decode() == expected
    assert all(token.top_logprobs[0].logprob == token.logprob for token in choice.logprobs.content)
    deltas = [
        chunk.choices[0].delta for chunk in client.chat.completions.create(**asked, stream=True)
    ]
    assert deltas[0].role == "assistant"
    assert "".join(delta.content for delta in deltas) == expected


def test_a_reply_can_be_sent_back_as_the_client_dumps_it(client):
    asked = {"model": "mamba2", "max_tokens": 3}
    messages = [{"role": "user", "content": "x"}]
    messages.append(
        client.chat.completions.create(messages=messages, **asked).choices[0].message.model_dump()
    )
    assert client.chat.completions.create(messages=messages, **asked).usage.completion_tokens == 3


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # the client, dumping its own `parsed`
def test_a_schema_is_followed(client):
    class Verdict(pydantic.BaseModel):
        passed: bool

    asked = {"model": "mamba2", "messages": [{"role": "user", "content": "?"}], "seed": 1}
    reply = client.chat.completions.parse(**asked, response_format=Verdict, max_tokens=200)
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    history = [*asked["messages"], reply.choices[0].message]
    assert client.chat.completions.create(model="mamba2", messages=history, max_tokens=1).choices
    free = client.chat.completions.create(
        **asked, response_format={"type": "json_object"}, max_tokens=1
    )
    assert free.choices[0].message.content == "{"


def test_sampling_fields_reach_the_engine(trained_server):
    def text(**fields):
        return trained_server.text(
            "def ", **{"max_tokens": 24, "temperature": 1.5, "seed": 3, **fields}
        )

    greedy = text(temperature=0)
    assert text() == text() != text(seed=4)
    assert text(top_k=1) == text(top_p=0) == text(min_p=1) == greedy != text(top_k=-1)
    assert text(logit_bias={"90": 100}) == "Z" * 24
    for penalty in ({"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 5}):
        assert text(temperature=0, **penalty) != greedy
    assert len(trained_server.text("def ")) == 16


def test_an_end_token_stops_unless_ignored(toy_server):
    [choice] = toy_server.complete("s", return_token_ids=True).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("ok END!x", "stop")
    assert choice["token_ids"] == [256, 257, 258, 259, 261]
    assert toy_server.text("s", ignore_eos=True, max_tokens=7) == "ok END!xaa"


def test_defaults_that_clients_send_by_habit_are_accepted(toy_server):
    habits = {"suffix": None, "best_of": 1, "logit_bias": {}, "stop": [], "user": "u", "n": None}
    assert toy_server.text("s", **habits, stream=False, stream_options=None) == "ok END!x"
    assert toy_server.text("a", max_completion_tokens=2, min_tokens=0) == "aa"
    message = {"role": "user", "content": "s", "type": "text"}
    chat = {"messages": [message], "tools": [], "tool_choice": "auto", "echo": False}
    chat |= {"store": False, "parallel_tool_calls": True, "response_format": {"type": "text"}}
    reply = toy_server.post("/v1/chat/completions", json=chat).json()
    assert reply["choices"][0]["message"]["content"] == "ok END!x"


USER = {"role": "user", "content": "s"}
UNSATISFIABLE = {"type": "json_schema", "json_schema": {"schema": {"$ref": "#"}}}
IMAGE = {"type": "image_url", "image_url": {"url": "file:///picture.png"}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": "s", "suffix": "end"}, "suffix"),
        ({"prompt": "s", "best_of": 3}, "best_of"),
        ({"prompt": "s", "temprature": 0}, "temprature"),
        ({"prompt": "s", "temperature": -1}, "temperature"),
        ({"prompt": "s", "max_tokens": "5"}, "max_tokens"),
        ({"prompt": "s", "max_tokens": 10**30}, "max_tokens"),
        ({"prompt": "s", "logprobs": 21}, "logprobs"),
        ({"prompt": "s", "logprobs": 20, "max_tokens": 100_000}, "max_tokens"),
        ({"prompt": "s" * 800, "logprobs": 20, "echo": True, "n": 128}, "logprobs"),
        ({"prompt": "s", "n": 129}, "n"),
        ({"prompt": ["s"] * 65, "n": 2}, "n"),
        ({"prompt": "s", "stop": ["x"] * 17}, "stop"),
        ({"prompt": ["s", 1]}, "prompt.1"),
        ({"prompt": ""}, None),
        ({"prompt": []}, None),
        ({"prompt": [262]}, None),
        ({"prompt": ["s", ""]}, None),
        ({"prompt": "s", "logit_bias": {"999": 1}}, None),
        ({}, "prompt"),
        ({"prompt": "s", "model": "affine"}, "model"),
        ({"messages": []}, "messages"),
        ({"messages": [USER], "tools": [{"type": "function"}]}, "tools.0.function"),
        ({"messages": [USER], "tool_choice": "required"}, None),
        ({"messages": [USER], "modalities": ["audio"]}, "modalities"),
        ({"messages": [USER], "reasoning_effort": "high"}, "reasoning_effort"),
        ({"messages": [{"role": "user"}]}, "messages"),
        ({"messages": [USER], "top_logprobs": 2}, "top_logprobs"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages.0.content.0.type"),
        ({"messages": [USER], "response_format": {"type": "json_schema"}}, "response_format"),
        ({"messages": [USER], "response_format": UNSATISFIABLE}, None),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_honoured_is_refused_by_name(toy_server, fields, param, stream):
    route = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    response = toy_server.post(route, json={**fields, "stream": stream})
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (
        400,
        "invalid_request_error",
        param,
    )
    assert "\n" not in error["message"]


def test_several_language_models_must_be_told_apart(toys, tmp_path):
    plain = write_scripted(tmp_path / "plain", chat_template=None, context_limit=8)
    mute = write_scripted(tmp_path / "mute", tokenizer=None)
    with serving({"one": toys["scripted"], "plain": plain, "mute": mute}) as server:
        assert "one, plain, mute" in server.complete("s").json()["error"]["message"]
        assert server.text("a", model="plain") == "a" * 7
        assert server.text("a", model="one") == "a" * 16
        chat = server.post("/v1/chat/completions", json={"model": "plain", "messages": [USER]})
        assert chat.status_code == 400 and "chat template" in chat.text
        assert "return_token_ids" in server.complete([115], model="mute").text
        ids = server.complete([115], model="mute", return_token_ids=True).json()
        assert ids["choices"][0]["token_ids"] == [256, 257, 258, 259, 261]


def test_a_chat_template_cannot_leave_its_sandbox(tmp_path):
    template = "{{ messages.__class__.__mro__[1].__subclasses__() }}"
    with serving({"m": write_scripted(tmp_path / "m", chat_template=template)}) as server:
        response = server.post("/v1/chat/completions", json={"messages": [USER]})
    assert response.status_code == 400 and "unsafe" in response.text


def test_the_tokenizer_routes_round_trip(toy_server):
    tokens = toy_server.post("/tokenize", json={"prompt": "é<end>"}).json()
    assert tokens == {"count": 3, "tokens": [0xC3, 0xA9, 261]}
    assert toy_server.post("/detokenize", json={"tokens": tokens["tokens"]}).json() == {
        "prompt": "é<end>"
    }
    assert toy_server.post("/detokenize", json={"tokens": [262]}).status_code == 400
    assert toy_server.get("/tokenizer_info").json()["eos_token"] == "<end>"


def test_a_body_saved_with_a_byte_order_mark_and_no_content_type_is_read(toy_server):
    body = json.dumps({"prompt": "s"}, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    assert (
        toy_server.post("/v1/completions", content=body).json()["choices"][0]["text"] == "ok END!x"
    )
