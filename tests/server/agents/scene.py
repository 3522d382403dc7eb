"""One small agent's conversation, which every API and client is taken through."""

import contextlib

from tests.runtime.chat.puppet import Puppet, call, thinking
from tests.server.harness import serving

QUESTION = "What is the weather in Oslo and Rome?"
ANSWER = "Sunny in both."
SCRIPT = {
    "Hello": "Hi there.",
    QUESTION: thinking("I need the tool.", f"Looking.\n{call(city='Oslo')}\n{call(city='Rome')}"),
    "sunny in": thinking("Now I know.", ANSWER),
    "Name a city": thinking("Any will do.", '{"city": "Bern"}'),
    "Think": thinking("One. Two. " * 40, "Three. Four."),
}
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "get_weather", "description": "The weather.", "parameters": PARAMETERS}
TOOL = {"type": "function", "function": FUNCTION}


def user(text):
    return {"role": "user", "content": text}


@contextlib.contextmanager
def serving_puppet(folder, puppet=None, **settings):
    puppet = puppet or Puppet(folder / "puppet", SCRIPT, context_limit=8000)
    with contextlib.ExitStack() as running:
        with puppet.in_place_of_the_model():
            client = running.enter_context(serving({"m": puppet.folder}, **settings))
        client.puppet = puppet
        yield client
