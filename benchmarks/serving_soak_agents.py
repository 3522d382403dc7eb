"""The soak's requests for agents: the three chat APIs, forced calls and named states."""

import json

from benchmarks.serving_process import WEATHER, events
from ssmrt.runtime import Chat

STATE_NAMES = 32
_FUNCTION = WEATHER["function"]


def chat_of(text):
    return Chat([{"role": "user", "content": text}], tools=[WEATHER])


def _bodies(text, max_tokens, is_forced):
    common = {"temperature": 0, "messages": chat_of(text).messages, "max_tokens": max_tokens}
    named = {"name": _FUNCTION["name"]}
    choices = [
        {"tool_choice": choice} if is_forced else {}
        for choice in (
            {"type": "function", "function": named},
            {"type": "tool", **named},
            {"type": "function", **named},
        )
    ]
    return {
        "/v1/chat/completions": common | choices[0] | {"tools": [WEATHER]},
        "/v1/messages": common
        | choices[1]
        | {"tools": [named | {"input_schema": _FUNCTION["parameters"]}]},
        "/v1/responses": choices[2]
        | {"tools": [{"type": "function", **_FUNCTION}], "input": text}
        | {"temperature": 0, "max_output_tokens": max_tokens},
    }


def _written(event):
    """The text or the arguments in one event of any of the three APIs."""
    if "choices" in event:
        delta = event["choices"][0]["delta"]
        calls = delta.get("tool_calls", ())
        return delta.get("content", "") + "".join(c["function"]["arguments"] for c in calls)
    delta = event.get("delta", "")
    return delta if isinstance(delta, str) else delta.get("text", delta.get("partial_json", ""))


def _stream(server, path, body):
    with server.send(body | {"stream": True}, path) as connection:
        return "".join(map(_written, events(connection.getresponse())))


def dropped_request(text, draw):
    """A path and a body that would run for long."""
    path, body = draw.choice(list(_bodies(text, 100_000, is_forced=False).items()))
    return path, body | {"ignore_eos": True, "stream": draw.random() < 0.5, "save_state": "never"}


def chat_reply(server, text, max_tokens, draw):
    path, body = draw.choice(list(_bodies(text, max_tokens, is_forced=False).items()))
    return _stream(server, path, body | {"ignore_eos": True})


def forced_call(server, text, draw):
    path, body = draw.choice(list(_bodies(text, 200, is_forced=True).items()))
    arguments = json.loads(_stream(server, path, body))
    cities = _FUNCTION["parameters"]["properties"]["city"]["enum"]
    return "call" if arguments in ({"city": city} for city in cities) else "WRONG"


def through_states(server, text, max_tokens, number):
    """The tokens that follow `text`, most of which is saved, copied and then deleted."""
    saved, copy, cut = f"saved-{number}", f"copy-{number}", max(len(text) * 2 // 3, 1)
    server.call("/v1/states", {"name": saved, "prompt": text[:cut]})
    server.call(f"/v1/states/{copy}/content", server.call(f"/v1/states/{saved}/content"))
    asked = {"prompt": text[cut:], "state": copy, "save_state": f"kept-{number % STATE_NAMES}"}
    asked |= {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    reply = server.call("/v1/completions", asked | {"return_token_ids": True})
    for name in (saved, copy):
        server.call(f"/v1/states/{name}", method="DELETE")
    return reply["choices"][0]["token_ids"]
