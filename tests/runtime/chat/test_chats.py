"""Tools, reasoning, constraints and saved chats, through `Generator`."""

import dataclasses
import json
import re
import shutil

import jsonschema
import onnx
import pytest

from ssmrt.runtime import Chat, Generator, InputError, Limits, Sampling, State
from ssmrt.runtime.format.metadata import read_metadata, write_metadata
from tests.runtime.chat.puppet import CLOCK, WEATHER, Puppet, byte_tokenizer, call, thinking
from tests.runtime.chat.templates import own, source

STRICT = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
SCRIPT = {
    "Hello": "Hi there.",
    "Weather?": thinking("I need tools.", f"Looking.\n{call(city='Oslo')}\n{call('get_time')}"),
    "sunny": thinking("Now I know.", "It is fine."),
    "Think": thinking("One. Two. " * 5, "Three. Four."),
    "Misfit": f"Well. {call(city=12345)}",
    "Unfinished": "<think>\nNo end",
    "Quoting": thinking("Hm.", '{"a": "<think> <tool_call>"}'),
}
GREEDY = Sampling(temperature=0, max_tokens=400)
OBJECT = {
    "type": "object",
    "properties": {"a": {"type": "string"}},
    "required": ["a"],
    "additionalProperties": False,
}


def user(text):
    return {"role": "user", "content": text}


def greedy(**options):
    return dataclasses.replace(GREEDY, **options)


def calls_of(result):
    return [(each.name, json.loads(each.arguments)) for each in result.tool_calls]


@pytest.fixture(scope="module", params=["marker tokens", "markers as text"])
def generator(request, tmp_path_factory):
    """The first opens the reasoning in its prompt, and in the second the model does."""
    options = {"template": own(reasoning="opened")}
    script = {cue: r if "<think>" in r else thinking("", r) for cue, r in SCRIPT.items()}
    if request.param == "markers as text":
        options, script = {"added": (), "pieces": (">\n", ">\n\n")}, SCRIPT
    with Puppet(tmp_path_factory.mktemp("puppet"), script, **options).open() as opened:
        yield opened


def test_a_reply_comes_in_its_parts_and_as_the_whole_text(generator):
    chat = Chat([user("Weather?")], tools=[WEATHER, CLOCK])
    result = generator.generate(chat, GREEDY)
    assert (result.reasoning, result.content) == ("I need tools.", "Looking.")
    assert calls_of(result) == [("get_weather", {"city": "Oslo"}), ("get_time", {})]
    assert SCRIPT["Weather?"].endswith(result.text) and "</think>" in result.text
    assert len("I need tools.") < result.usage.reasoning_tokens < 30
    one = generator.generate(dataclasses.replace(chat, parallel_tool_calls=False), GREEDY)
    assert calls_of(one) == calls_of(result)[:1] and one.text.rstrip().endswith("</tool_call>")


@pytest.mark.parametrize("cue", ["Hello", "Unfinished", "Misfit"])
def test_a_forced_call_fits_whatever_the_model_meant_to_say(generator, cue):
    options = {"tool_choice": "required", "allowed_tools": ["get_weather"]}
    chat = Chat([user(cue)], tools=[CLOCK, WEATHER], parallel_tool_calls=False, **options)
    chunks = list(generator.stream(chat, greedy(max_reasoning_tokens=40)))
    pieces = [piece for chunk in chunks for piece in chunk.tool_calls]
    assert len(pieces) > 3 and {(p.index, p.name) for p in pieces} == {(0, "get_weather")}
    arguments = json.loads("".join(piece.arguments for piece in pieces))
    jsonschema.validate(arguments, WEATHER["function"]["parameters"])
    assert chunks[-1].finish_reason == "stop" and not any(chunk.content for chunk in chunks)


def test_a_strict_tool_leaves_the_text_free_and_holds_the_call(generator):
    def ask(cue, tool):
        return generator.generate(Chat([user(cue)], tools=[tool, CLOCK]), GREEDY)

    assert ask("Hello", STRICT).content == "Hi there."
    assert calls_of(ask("Weather?", STRICT)) == calls_of(ask("Weather?", WEATHER))
    assert calls_of(ask("Misfit", WEATHER)) == [("get_weather", {"city": 12345})]
    held = ask("Misfit", STRICT)
    assert held.content == "Well." and isinstance(calls_of(held)[0][1]["city"], str)


def test_tools_that_are_not_allowed_are_not_called(generator):
    chat = Chat([user("Weather?")], tools=[WEATHER, CLOCK])
    only = generator.generate(dataclasses.replace(chat, allowed_tools=["get_time"]), GREEDY)
    assert {name for name, _ in calls_of(only)} == {"get_time"}
    assert not generator.generate(dataclasses.replace(chat, tool_choice="none"), GREEDY).tool_calls


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"json_schema": OBJECT}, r'\{"a": ?"[^"]*"\}'),
        ({"regex": r"^\d{3}/[a-c]$"}, r"\d{3}/[a-c]"),
        ({"choice": ["<no>", " 是 "]}, "<no>| 是 "),
        ({"grammar": 'root ::= "(" [x-z]{2} ")"'}, r"\([x-z]{2}\)"),
        ({"grammar": 'start: "[" /[0-9]/ "]"'}, r"\[\d\]"),
    ],
    ids=range(5),
)
def test_a_constraint_holds_after_the_reasoning_and_on_plain_text(generator, constraint, pattern):
    thought = generator.generate(Chat([user("Think")]), greedy(**constraint))
    assert thought.reasoning == ("One. Two. " * 5).strip()
    direct = Chat([user("Think")], variables={"enable_thinking": False})
    texts = [generator.generate(direct, greedy(**constraint)).content, thought.content]
    texts.append(generator.generate("x", greedy(**constraint)).text)
    assert all(re.fullmatch(pattern, text) for text in texts), texts


@pytest.mark.parametrize("text", ["<think>a</think>b", "é<tool_call>", "<|im_start|>"])
def test_a_constraint_may_spell_out_an_added_token(generator, text):
    assert generator.generate("x", greedy(choice=[text])).text == text
    assert json.loads(generator.generate("x", greedy(json_schema={"const": text})).text) == text


def test_with_a_schema_and_tools_the_reply_is_one_or_the_other(tmp_path):
    script = {"Quoting": SCRIPT["Quoting"], "Time?": call("get_time")}
    with Puppet(tmp_path, script, added=()).open() as generator:
        chats = [Chat([user(cue)], tools=[CLOCK]) for cue in script]
        answered, called = generator.generate(chats, greedy(json_schema=OBJECT))
    assert (json.loads(answered.content), answered.tool_calls) == ({"a": "<think> <tool_call>"}, ())
    assert (called.content, calls_of(called)) == ("", [("get_time", {})])


@pytest.mark.parametrize(("piece", "rest"), [('>{"a', '": "b"}'), (">junk", ""), ('>{"x', "")])
def test_a_token_that_runs_past_the_reasoning_cannot_break_the_schema(tmp_path, piece, rest):
    script = {"Go": f"<think>Hm.</think{piece}{rest}"}
    with Puppet(tmp_path, script, added=(), pieces=[piece]).open() as generator:
        result = generator.generate(Chat([user("Go")]), greedy(json_schema=OBJECT))
    assert 256 in result.token_ids and result.reasoning == "Hm."
    assert json.loads(result.content).keys() == {"a"} and ('"b"' in result.content) == bool(rest)


def test_a_budget_closes_the_reasoning(generator):
    result = generator.generate(Chat([user("Think")]), greedy(max_reasoning_tokens=12, regex="ok"))
    assert 8 <= len(result.reasoning) <= 12 and result.content == "ok"


def test_stop_strings_count_only_in_the_content(generator):
    result = generator.generate(Chat([user("Think")]), greedy(stop=". "))
    assert (result.content, result.replies[0].stop_string) == ("Three", ". ")
    assert result.reasoning.count("Two") == 5


def test_min_tokens_and_stop_token_ids(tmp_path):
    with Puppet(tmp_path, {"Go": "ab.cd.ef"}, own()).open() as generator:

        def ask(**options):
            return generator.generate(Chat([user("Go")]), greedy(**options))

        assert ask(stop_token_ids=[ord(".")], ignore_end_tokens=True).text == "ab"
        assert ask(stop=".", min_tokens=2).text == "ab"
        assert ask(stop=".", min_tokens=3).text == "ab.cd"
        assert len(ask(min_tokens=8).token_ids) == 9
        assert len(ask(min_tokens=12).token_ids) > 12
        assert "." not in ask(stop_token_ids=[ord(".")], min_tokens=8, max_tokens=8).text


def test_the_last_message_is_continued(tmp_path):
    with Puppet(tmp_path, SCRIPT).open() as generator:

        def carry_on(cue, begun):
            messages = [user(cue), {"role": "assistant", "content": begun}]
            result = generator.generate(Chat(messages, continue_final_message=True), GREEDY)
            return result.reasoning, result.content

        assert carry_on("Hello", "Hi") == ("", " there.")
        assert carry_on("sunny", "<think>\nNow") == (" I know.", "It is fine.")


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        (Chat([user("a")], tools=[WEATHER]), "has no tools"),
        (Chat([user("a"), {"role": "tool", "content": "b"}]), "no place for tool results"),
        (Chat([user("a")], tool_choice="required"), "the chat has none"),
    ],
)
def test_a_template_that_has_no_tools_refuses_them(tmp_path, chat, message):
    puppet = Puppet(tmp_path, {}, "{{ messages[0].content }}")
    with puppet.open() as generator, pytest.raises(InputError, match=message):
        generator.generate(chat)


@pytest.mark.parametrize("keeps_reasoning", [False, True])
@pytest.mark.parametrize("template", ["opened", "optional", "Qwen3.5-4B", "Qwen-Qwen3-0.6B"])
def test_an_agents_turns_hit_the_cache_although_reasoning_is_dropped(
    tmp_path, template, keeps_reasoning
):
    template = source(template) if "Qwen" in template else own(reasoning=template)
    script = {"Task": thinking("A plan.", "Done."), "result": thinking("More.", "Fine.")}
    with Puppet(tmp_path, script, template).open() as generator:
        messages, prompts = [user("Task " + "x" * 100)], []
        for turn in range(4):
            chat = Chat(messages, tools=[CLOCK])
            result, prompt = generator.generate(chat, GREEDY), generator.encode(chat)
            assert result.reasoning
            shared = max((shared_start(prompt, earlier) for earlier in prompts), default=0)
            assert result.usage.cached_tokens >= shared - 2
            assert turn == 0 or shared > 100
            prompts.append(prompt)
            reply = result.message | ({} if keeps_reasoning else {"reasoning_content": None})
            if turn == 2:
                messages = [*messages, reply, user("Task again")]
            else:
                calls = [{"id": "a", "function": {"name": "get_time", "arguments": "{}"}}]
                answer = {"role": "tool", "tool_call_id": "a", "content": "result " + "y" * 50}
                messages = [*messages, reply | {"tool_calls": calls}, answer]


def shared_start(a, b):
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(b))


def test_a_saved_chat_goes_on_as_the_whole_chat_would(tmp_path):
    script = {"Weather?": call(city="Oslo"), "sunny": "It is fine.", "Hello": "Hi there."}
    system, tools = {"role": "system", "content": "A document."}, [WEATHER]
    with Puppet(tmp_path / "model", script, own()).open() as generator:
        generator.prefill(Chat([system], tools=tools, add_generation_prompt=False)).save(
            tmp_path / "state"
        )
        state, history = State.load(tmp_path / "state"), [system]
        for message in (user("Weather?"), {"role": "tool", "content": "sunny"}, user("Hello")):
            with generator.submit(Chat([message]), GREEDY, state=state, keep_state=True) as request:
                result = request.result()
            assert list(request.prompt_ids) == generator.encode(
                Chat([*history, message], tools=tools)
            )
            assert result.usage.cached_tokens == len(state.token_ids) - 1
            state, history = result.state, [*history, message, result.message]
        assert history[2]["tool_calls"] and state.chat.messages == history
        with pytest.raises(InputError, match="saved with other tools"):
            generator.generate(Chat([user("a")], tools=[CLOCK]), state=state)
        document = generator.prefill("A text. ")
        after_text = generator.submit(Chat([user("Hello")]), GREEDY, state=document)
        assert after_text.result().content == "Hi there."
        assert list(after_text.prompt_ids) == [
            *b"A text. ",
            *generator.encode(Chat([user("Hello")])),
        ]


def test_turns_on_top_of_a_state_are_cached_apart_from_all_others(tmp_path):
    with Puppet(tmp_path, SCRIPT, own()).open(limits=Limits(max_prompt_tokens=100)) as generator:
        text, chat = "d" * 90, Chat([user("Hello " * 10)])
        state = generator.prefill(text)
        first, again = (generator.submit(chat, GREEDY, state=state).result() for _ in "12")
        assert (first.usage.cached_tokens, again.usage.cached_tokens) == (
            89,
            first.usage.prompt_tokens,
        )
        twin = generator.generate(chat, GREEDY, state=dataclasses.replace(state))
        assert twin.usage.cached_tokens == 89


def test_a_grammar_takes_over_from_a_step_that_ran_ahead(exported, tmp_path):
    """The trained model's line break is renamed, so it ends the reasoning."""
    folder = shutil.copytree(exported("mamba2"), tmp_path / "model")
    tokenizer = json.loads(byte_tokenizer(added=(), special=()).to_str())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["</think>"] = vocabulary.pop("Ċ")
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    language = read_metadata({entry.key: entry.value for entry in model.metadata_props})
    template = "{{ messages[0].content }} <think>{# </think> #}"
    language = dataclasses.replace(language, tokenizer="file", chat_template=template)
    onnx.helper.set_model_props(model, write_metadata(language))
    (folder / "model.onnx").write_bytes(model.SerializeToString())

    chats = [Chat([user(text)]) for text in ("import os", "x = 1", "def f(self, a")]
    sampling, results = greedy(regex="[A-Z]{5}", temperature=1, seed=1, logit_bias={10: 1}), {}
    for device in ("cpu", "ssmrt:mock"):  # only the second runs ahead
        with Generator(folder, device, 1, limits=Limits(cache_bytes=0)) as generator:
            replies = generator.generate(chats, sampling)
            replies += (generator.generate(chat, sampling) for chat in chats)
        assert all(re.fullmatch("[A-Z]{5}", reply.content) for reply in replies)
        assert any(reply.reasoning for reply in replies)
        results[device] = [reply.token_ids for reply in replies]
    assert results["cpu"] == results["ssmrt:mock"]
