"""Each format of tool calls: found from its template, read back from it, and held to a schema."""

import json
import random

import jsonschema
import llguidance
import numpy as np
import pytest

from ssmrt.runtime import Chat, Chunk, InputError
from ssmrt.runtime.chat.dialect import Dialect
from ssmrt.runtime.chat.formats import FORMATS
from ssmrt.runtime.chat.parser import Entry, ReplyParser
from ssmrt.runtime.chat.rendering import render, render_to_save, unwritten
from ssmrt.runtime.chat.shaping import reply_constraints, reply_shape, starting_after
from ssmrt.runtime.text.reply_text import ReplyText
from ssmrt.runtime.text.tokenizer import FileTokenizer
from ssmrt.runtime.types.results import join_chunks
from tests.runtime.chat.puppet import CLOCK, WEATHER, byte_tokenizer, call
from tests.runtime.chat.templates import FORMAT_OF, REAL, SPECIAL_TOKENS, own, source

ENDS = ("<|im_end|>", "</s>", "<|eot_id|>", "<|end_of_text|>", "<SPECIAL_12>")
QUESTION = {"role": "user", "content": "Go on."}
PROPERTIES = {
    "text": {"type": "string"},
    "digits": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "sizes": {"type": "array", "items": {"type": "integer"}},
    "from": {"type": "object"},
}
WRITE = {
    "type": "function",
    "function": {
        "name": "write-file",
        "description": "Writes.",
        "parameters": {"type": "object", "properties": PROPERTIES},
    },
}
ARGUMENTS = {
    "text": '  赋值 😀 "quoted" it\'s {a: [1, (2)]}\n\nb < c </parameter> </tool_call> x\n',
    "digits": "007",
    "count": -12,
    "ratio": 0.5,
    "flag": True,
    "note": None,
    "sizes": [1, 2],
    "from": {"deep": [None, False, "}\\"]},
}


def dialect_of(name):
    return Dialect(source(name), SPECIAL_TOKENS)


def past_calls(*calls):
    return [
        {
            "id": f"call_{at}",
            "type": "function",
            "function": {"name": n, "arguments": json.dumps(a)},
        }
        for at, (n, a) in enumerate(calls)
    ]


def as_written(dialect, message, tools):
    """The prompt, and the reply that the template makes of `message` after it."""
    results = [
        {"role": "tool", "content": "RESULT", "tool_call_id": each["id"]}
        for each in message["tool_calls"]
    ]
    prompt = render(dialect, Chat([QUESTION], tools=tools))
    whole = render(dialect, Chat([QUESTION, message, *results], tools=tools))
    assert whole.count("RESULT") - whole.count("_RESULT") == len(results)
    if not whole.startswith(prompt):  # the history lacks the prompt's opening of the reasoning
        prompt = prompt[: prompt.rindex("<think>")]
    assert whole.startswith(prompt)
    reply = whole[len(prompt) :]
    return prompt, reply[: min(reply.find(end) for end in ENDS if end in reply)]


def parse(shape, pieces):
    parser, chunks = ReplyParser(shape), []
    for piece in pieces:
        parser.push(piece)
        if parser.entry is not None:
            parser.resume(len(parser.unread))
        chunks.append(Chunk(**parser.drain()._asdict()))
    parser.finish()
    reply = join_chunks([*chunks, Chunk(**parser.drain()._asdict())])
    assert len({each.id for each in reply.tool_calls}) == len(reply.tool_calls)
    calls = [(each.name, json.loads(each.arguments)) for each in reply.tool_calls]
    return reply.reasoning, reply.content, calls


def byte_by_byte(text):
    reply = ReplyText(FileTokenizer(byte_tokenizer(added=(), special=()).to_str()))
    return [*map(reply.push, text.encode()), reply.flush()]


def shape_for(dialect, prompt="", **options):
    chat = Chat([QUESTION], **{"tools": [WEATHER, CLOCK, WRITE], "tool_choice": "auto"} | options)
    return starting_after(prompt, chat, reply_shape(dialect, chat, constrains_content=False))


@pytest.mark.parametrize("name", FORMAT_OF)
def test_calls_come_back_from_the_template_wherever_the_text_is_cut(name):
    dialect = dialect_of(name)
    assert dialect.call_format is FORMATS[FORMAT_OF[name]]
    calls = [("write-file", ARGUMENTS), ("get_time", {}), ("get_weather", {"city": "Zürich"})]
    calls = calls if dialect.takes_parallel_calls else calls[:1]
    message = {"role": "assistant", "content": "Let me see.", "reasoning_content": "Hm, 2 < 3."}
    if FORMAT_OF[name] == "llama-3":
        message["content"] = None
    message["tool_calls"] = past_calls(*calls)
    prompt, text = as_written(dialect, message, [WEATHER, CLOCK, WRITE])
    shape = shape_for(dialect, prompt)
    expected = (*(each * (each in text) for each in ("Hm, 2 < 3.", "Let me see.")), calls)
    assert parse(shape, byte_by_byte(text)) == expected
    for cut in range(len(text) + 1):
        assert parse(shape, [text[:cut], text[cut:]]) == expected


@pytest.mark.parametrize(
    "name",
    [
        *("Qwen-Qwen3-0.6B", "Qwen3.5-4B", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "LFM2.5-8B-A1B"),
        *("LFM2.5-Instruct", "mistralai-Ministral-3-14B-Reasoning-2512"),
    ],
)
def test_reasoning_in_the_history_reaches_each_template_where_it_looks(name):
    message = {"role": "assistant", "reasoning_content": "A thought."}
    message["tool_calls"] = past_calls(("get_time", {}))
    assert "A thought." in as_written(dialect_of(name), message, [CLOCK])[1]


@pytest.mark.parametrize("name", ["llama-3", "meta-llama-Llama-3.1-8B-Instruct"])
def test_parallel_calls_become_turns_for_a_template_that_takes_one(name):
    calls = past_calls(("get_time", {}), ("get_weather", {"city": "Oslo"}))
    results = [
        {"role": "tool", "content": f"got {at}", "tool_call_id": f"call_{at}"} for at in "10"
    ]
    messages = [QUESTION, {"role": "assistant", "tool_calls": calls}, *results]
    text = render(dialect_of(name), Chat(messages, tools=[WEATHER, CLOCK]))
    places = [text.rindex(part) for part in ('"get_time"', "got 0", "Oslo", "got 1")]
    assert places == sorted(places)


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "mistralai-Ministral-3-14B-Reasoning-2512"])
def test_two_system_messages_are_joined_for_a_template_that_takes_one(name):
    systems = [{"role": "system", "content": text} for text in ("One.", "Two.")]
    assert "One.\n\nTwo." in render(dialect_of(name), Chat([*systems, QUESTION]))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("google-gemma-2-2b-it", "has no tools"),
        ("microsoft-Phi-3.5-mini-instruct", "has no tools"),
        ("GLM-4.6", "format that ssmrt does not know"),
    ],
)
def test_a_real_template_without_usable_tools_refuses_them(name, message):
    with pytest.raises(InputError, match=message):
        shape_for(dialect_of(name))


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", "Write <tool_call> to call a tool."),
        ("hermes", '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Par'),
        ("hermes", '<tool_call>{"name": "get_weather", "arguments": {"city": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "get_weather", "arguments": {"a": "\\ud83d"}}</tool_call>'),
        (
            "hermes",
            '<tool_call>{"name": "get_weather", "arguments": ' + "[" * 5000 + "]" * 5000 + "}",
        ),
        ("hermes", call("not_offered")),
        ("hermes", "a <tool_ca"),
        ("qwen3.5", "<tool_call>\n<function=get_weather>\n<parameter=city>\nPar"),
        ("lfm2", "<|tool_call_start|>[get_weather('Paris')]<|tool_call_end|> Done."),
        ("lfm2", "<|tool_call_start|>[get_weather(city=__import__('os'))]<|tool_call_end|>"),
        ("llama-3", '{"name": "Ada", "parameters": {}}'),
        ("llama-3", 'Send {"name": "get_time", "parameters": {}}'),
        ("mistral", "[TOOL_CALLS]get_time"),
    ],
    ids=range(13),
)
def test_what_is_not_a_usable_call_stays_in_the_content(form, text):
    shape = shape_for(dialect_of(form))
    assert parse(shape, [text]) == parse(shape, text) == ("", text, [])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", '<tool_call>{"arguments": {"city": "Rome"}, "name": "get_weather"}</tool_call>'),
        (
            "hermes",
            '<tool_call>\n[{"name": "get_weather", "arguments": {"city": "Rome"}}]\n</tool_c',
        ),
        (
            "hermes",
            """<tool_call>{"name": "get_weather", "arguments": "{\\"city\\": \\"Rome\\"}"}""",
        ),
        ("hermes", """<tool_call>{"name": "get_weather", "arguments": {'city': 'Rome',}}"""),
        ("qwen3.5", "<tool_call><function=get_weather><parameter=city>Rome</parameter></function>"),
        ("lfm2", "<|tool_call_start|> get_weather( city = 'Rome', )"),
        ("llama-3", '<|python_tag|>{\n "name": "get_weather",\n "parameters": {"city": "Rome"}\n}'),
        ("llama-3", '{"type": "function", "name": "get_weather", "parameters": {"city": "Rome"}}'),
    ],
    ids=range(8),
)
def test_the_liberties_that_models_take_are_read(form, text):
    shape = shape_for(dialect_of(form))
    assert (
        parse(shape, [text]) == parse(shape, text) == ("", "", [("get_weather", {"city": "Rome"})])
    )


def test_text_around_calls_is_kept_and_one_call_can_end_the_reply():
    text = f"First.\n\n{call('get_time')}\nThen.\n{call(city='Rome')}\n"
    calls = [("get_time", {}), ("get_weather", {"city": "Rome"})]
    assert parse(shape_for(dialect_of("hermes")), text) == ("", "First.\nThen.", calls)
    single = shape_for(dialect_of("hermes"), parallel_tool_calls=False)
    assert parse(single, text) == ("", "First.", calls[:1])


def test_a_run_of_whitespace_is_not_held_back_for_ever():
    shape, text = shape_for(dialect_of("hermes")), "a" + " " * 100
    parser = ReplyParser(shape)
    parser.push(text)
    assert parser.drain().content == text[:-16]
    assert parse(shape, text + call("get_time")) == ("", text[:-16], [("get_time", {})])


STRICT = {
    "type": "object",
    "$defs": {
        "unit": {"enum": ["C", "it's F"]},
        "tree": {
            "type": "object",
            "properties": {
                "kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}
            },
            "additionalProperties": False,
        },
    },
    "properties": {
        "first": {"type": "boolean"},
        "unit": {"$ref": "#/$defs/unit"},
        "code": {"type": "string", "pattern": "^[A-Z]{2}\\d/$"},
        "short": {"type": ["string", "null"], "minLength": 2, "maxLength": 3},
        "free": {"type": "string"},
        "either": {
            "anyOf": [{"type": "string", "maxLength": 1}, {"type": "integer", "minimum": 200}]
        },
        "day": {"type": "string", "format": "uuid"},
        "level": {"type": "integer", "minimum": 3, "maximum": 5},
        "tree": {"$ref": "#/$defs/tree"},
        "same": {"$ref": "#/properties/level"},
    },
    "required": ["unit", "level"],
}
SCHEMAS = {
    "set": STRICT,
    "set_all": {"type": "object", "additionalProperties": {"type": "integer", "maximum": 9}},
    "get_time": {"type": "object", "properties": {}, "additionalProperties": False},
}


def grammar_for(form, schemas, *, markers_are_tokens):
    tools = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
    shape = shape_for(Dialect(own(form), {}), tools=tools, tool_choice="required")
    markers = [each for each in shape.markers if each.endswith(("]", "call>", "|>"))]
    pieces = ['">', '{"', "\n<", "</", '")', "True"]
    backend = byte_tokenizer(pieces, (), ["<end>", *markers * markers_are_tokens])
    tokenizer = FileTokenizer(backend.to_str())
    vocabulary = llguidance.LLTokenizer(tokenizer.source, eos_token=tokenizer.added_tokens["<end>"])
    grammar = str(reply_constraints(shape, None, tokenizer.added_tokens)[Entry.ANSWER])
    matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return shape, tokenizer, matcher


@pytest.mark.parametrize("markers_are_tokens", [False, True])
@pytest.mark.parametrize("form", FORMATS)
def test_any_reply_that_the_grammar_allows_is_calls_that_fit(form, markers_are_tokens):
    shape, tokenizer, fresh = grammar_for(form, SCHEMAS, markers_are_tokens=markers_are_tokens)
    draw, seen = random.Random(0), set()
    endings = ["\n</parameter>", '"', "'"]
    for _ in range(20):
        matcher, text, pieces = fresh.deep_copy(), ReplyText(tokenizer, markers=shape.markers), []
        while not matcher.is_stopped():
            bias = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
            tokens = [int(draw.choice(np.flatnonzero(bias)))]
            ending = tokenizer.encode(draw.choice(endings))
            if draw.random() < 0.3 and matcher.validate_tokens(ending) == len(ending):
                tokens = ending
            assert matcher.consume_tokens(tokens), matcher.get_error()
            pieces += map(text.push, tokens)
        reasoning, content, calls = parse(shape, [*pieces, text.flush()])
        assert calls and not (reasoning or content), "".join(pieces)
        for name, arguments in calls:
            jsonschema.validate(arguments, SCHEMAS[name], jsonschema.Draft202012Validator)
            seen |= {name, *arguments}
    assert seen >= {*SCHEMAS, "unit", "level"}


@pytest.mark.parametrize("name", FORMAT_OF)
def test_the_grammar_allows_the_calls_as_the_template_writes_them(name):
    dialect, schemas = dialect_of(name), {"set": STRICT, "get_time": SCHEMAS["get_time"]}
    arguments = {"first": True, "unit": "C", "code": "AB1/", "short": None, "free": "a b"}
    calls = [("set", arguments | {"level": 4, "tree": {"kids": [{}]}}), ("get_time", {})]
    calls = calls if dialect.takes_parallel_calls else calls[:1]
    message = {"role": "assistant", "tool_calls": past_calls(*calls)}
    text = as_written(dialect, message, [CLOCK])[1].rpartition("</think>")[2].strip()
    _, tokenizer, matcher = grammar_for(FORMAT_OF[name], schemas, markers_are_tokens=True)
    tokens = tokenizer.encode(f"{text}<end>")
    assert tokenizer.decode(tokens[matcher.try_consume_tokens(tokens[:-1]) :]) == ""
    assert matcher.is_accepting()


def test_a_schema_that_a_format_cannot_enforce_is_refused_by_name():
    with pytest.raises(InputError, match="minProperties at the top of the parameters of 'f'"):
        grammar_for("qwen3.5", {"f": {"minProperties": 1}}, markers_are_tokens=False)


@pytest.mark.parametrize("name", ["hermes", *REAL])
@pytest.mark.parametrize("saved", [1, 2, 3])
def test_a_chat_in_two_parts_is_the_text_of_the_whole(name, saved):
    dialect = dialect_of(name)
    turns = [("system", "A document."), ("user", "Who?"), ("assistant", "Ada."), ("user", "Why?")]
    messages = [{"role": role, "content": content} for role, content in turns]
    if name == "mistralai-Mistral-Nemo-Instruct-2407":  # which moves the system message
        with pytest.raises(InputError, match="one message at a time"):
            render(dialect, Chat(messages), read=1)
        messages, saved = (messages[:2], 1) if saved == 1 else (messages[1:], saved - 1)
    first = render_to_save(dialect, Chat(messages[:saved], add_generation_prompt=False))
    second = unwritten(
        dialect, Chat(messages), saved, render(dialect, Chat(messages), saved), first
    )
    assert messages[saved - 1]["content"] in first
    assert first + second == render(dialect, Chat(messages))
