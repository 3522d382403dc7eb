"""From messages and tools in OpenAI's form to the form that one template expects."""

import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ssmrt.runtime.chat.dialect import Dialect, Message
from ssmrt.runtime.chat.formats.base import Call
from ssmrt.runtime.chat.literals import to_json
from ssmrt.runtime.chat.reader import Malformed
from ssmrt.runtime.chat.tools import function_of
from ssmrt.runtime.errors import InputError
from ssmrt.runtime.types.prompts import Chat

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


def adapt(chat: Chat, dialect: Dialect) -> Chat:
    """Raises `InputError` where the template would silently leave a message's calls out."""
    messages = _with_one_system_message(list(chat.messages), dialect)
    if any(message.get("tool_calls") or message["role"] == "tool" for message in messages):
        messages = _with_calls(messages, dialect)
    tools = chat.tools and [_tool(definition, dialect) for definition in chat.tools]
    if tools is None and dialect.needs_tools and dialect.takes_tools:
        tools = []
    return replace(chat, messages=[_message(each, dialect) for each in messages], tools=tools)


def _tool(definition: Message, dialect: Dialect) -> Message:
    """`strict` is for the grammar. Without it, the prompt is the same with or without one."""
    given = function_of(definition)
    function = {key: value for key, value in given.items() if key != "strict"}
    if not ({"description", "parameters"} <= function.keys() or dialect.takes_bare_tools):
        function.setdefault("description", "")
        function.setdefault("parameters", {"type": "object", "properties": {}})
    return function if given is definition else {**definition, "function": function}


def _message(message: Message, dialect: Dialect) -> Message:
    """Templates test whether a key is there, so an empty one must not be."""
    reasoning = message.get("reasoning_content")
    kept = {k: v for k, v in message.items() if v or k not in ("reasoning_content", "tool_calls")}
    if kept.get("content") is None:
        kept["content"] = ""
    if not (reasoning and isinstance(reasoning, str)):
        return kept
    return dialect.with_reasoning(kept, reasoning, dialect.reasoning_place)


def _with_one_system_message(messages: list[Message], dialect: Dialect) -> list[Message]:
    """Agent frameworks often open with several, which many templates refuse or leave out."""
    leading = itertools.takewhile(lambda message: message["role"] == "system", messages)
    texts = [message.get("content") for message in leading]
    is_text = all(isinstance(text, str) for text in texts)
    if len(texts) < 2 or not is_text or dialect.takes_two_system_messages:
        return messages
    return [{"role": "system", "content": "\n\n".join(map(str, texts))}, *messages[len(texts) :]]


def _with_calls(messages: list[Message], dialect: Dialect) -> list[Message]:
    if not dialect.renders_results and any(message["role"] == "tool" for message in messages):
        raise InputError("this model's chat template has no place for tool results; leave them out")
    adapted: list[dict[str, Any]] = []
    names: dict[str, str] = {}
    for message in map(dict, messages):
        if message["role"] == "tool" and "tool_call_id" in message:
            call_id = message["tool_call_id"] = _id(message["tool_call_id"], dialect)
            if call_id in names:
                message.setdefault("name", names[call_id])
        elif given := message.get("tool_calls"):
            calls = [_call(each, dialect) for each in (given if type(given) is list else [given])]
            names |= {call["id"]: function_of(call)["name"] for call in calls if "id" in call}
            message["tool_calls"] = calls
            if not dialect.renders_calls:
                message["content"] = f"{message.get('content') or ''}{_written(calls, dialect)}"
                del message["tool_calls"]
        adapted.append(message)
    is_parallel = any(len(message.get("tool_calls") or ()) > 1 for message in adapted)
    if is_parallel and not dialect.takes_parallel_calls:
        return _one_call_to_a_turn(adapted)
    return list(adapted)


def _call(given: Any, dialect: Dialect) -> dict[str, Any]:
    """OpenAI's API has the arguments as JSON text, and templates have them as a dict."""
    function = function_of(given)
    name, arguments = function.get("name"), function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        to_json(arguments)
    except (ValueError, TypeError, RecursionError, Malformed):
        arguments = None
    if not (isinstance(name, str) and isinstance(arguments, Mapping)):
        raise InputError(
            f"the arguments of the call to {name!r:.80} in the messages are not a JSON object; "
            "if a reply was cut off inside that call, leave the call out"
        )
    parsed = {**function, "arguments": arguments}
    call = parsed if function is given else {**given, "function": parsed}
    return call | ({"id": _id(call["id"], dialect)} if "id" in call else {})


def _id(given: object, dialect: Dialect) -> str:
    """Mistral's templates take only nine letters or digits."""
    text = str(given)
    if _SHORT_ID.fullmatch(text) or dialect.takes_any_id:
        return text
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]


def _written(calls: Sequence[Message], dialect: Dialect) -> str:
    """For a template that expects the calls in the content, as the model wrote them."""
    if dialect.call_format is None:
        raise InputError("this model's chat template has no place for tool calls; leave them out")
    functions = map(function_of, calls)
    return dialect.call_format.write([Call(each["name"], each["arguments"]) for each in functions])


def _one_call_to_a_turn(messages: list[dict[str, Any]]) -> list[Message]:
    """Each call becomes a turn of its own, followed by its result."""
    turns: list[Message] = []
    pending = messages[::-1]
    while pending:
        message = pending.pop()
        if not (calls := message.get("tool_calls")):
            turns.append(message)
            continue
        results = []
        while pending and pending[-1]["role"] == "tool":
            results.append(pending.pop())
        order = {call.get("id"): at for at, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(result.get("tool_call_id"), len(calls)))
        for at, call in enumerate(calls):
            turn = {"role": "assistant"} if at else message
            turns += [{**turn, "tool_calls": [call]}, *results[at : at + 1]]
        turns += results[len(calls) :]
    return turns
