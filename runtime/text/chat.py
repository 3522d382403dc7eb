"""Rendering a conversation with the model's chat template, as transformers does, in a sandbox."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ssmrt.runtime.errors import InputError, ModelError
from ssmrt.runtime.types.prompts import Chat


class ChatTemplate:
    """A compiled template. It came with a checkpoint, so it is not trusted."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[jinja2.ext.loopcontrols, _GenerationTag],
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise ModelError(
                f"the model's chat template does not compile ({error}); send a plain prompt"
            ) from None
        self._source, self._special_tokens = source, special_tokens

    def syntax_tree(self) -> jinja2.nodes.Template:
        return self._template.environment.parse(self._source)

    def render(self, chat: Chat) -> str:
        check_messages(chat.messages)
        variables = {
            "documents": None,
            **self._special_tokens,
            **chat.variables,
            "messages": chat.messages,
            "tools": chat.tools,
            "add_generation_prompt": chat.add_generation_prompt,
        }
        try:
            return self._template.render(variables)
        except Exception as error:  # noqa: BLE001 (a template is a program, and may raise anything)
            reason = " ".join(str(error).split())
            raise InputError(f"the chat template refused these messages: {reason:.300}") from None


def check_messages(messages: object) -> None:
    if not isinstance(messages, Sequence) or not messages:
        raise InputError("a chat needs a list of at least one message")
    if not all(isinstance(message, Mapping) and "role" in message for message in messages):
        raise InputError('each message must be a dict with a "role" and a "content"')


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training; here it only shows its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it an instance variable)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)
