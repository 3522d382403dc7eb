"""The chat template for genai, which renders it with minja, a subset of Jinja."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ssmrt.export.checkpoint.tokenizer_check import PROBE_CHATS
from ssmrt.export.genai.minja import UntranslatableError, literal, translate
from ssmrt.export.genai.process import Difference, ask_tokenizer
from ssmrt.runtime import Chat, InputError
from ssmrt.runtime.format.metadata import LanguageMetadata
from ssmrt.runtime.text.chat import ChatTemplate

TEMPLATE_FILE = "chat_template.jinja"

_ASK = {"role": "user", "content": " Add 'a' and \"b\".\n"}
_CALL = {"type": "function", "id": "call00001", "function": {"name": "add", "arguments": {"a": 2}}}
_CHATS = (
    *PROBE_CHATS,
    Chat([_ASK, {"role": "assistant", "content": "<think>\nEasy.\n</think>\n\nab"}, _ASK]),
    Chat([{"role": "system", "content": "/no_think"}, _ASK]),
    Chat(
        [
            _ASK,
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": "call00001", "name": "add", "content": "4"},
        ],
        tools=PROBE_CHATS[-1].tools,
    ),
)
# genai flattens the schemas of tools, unless the template holds these words.
_KEEP_TOOLS = "{# tool.function #}"
_REFUSE_TOOLS = (
    "{% if tools %}"
    "{{ raise_exception('onnxruntime-genai renders the tools of this chat template wrongly') }}"
    "{% endif %}"
)


@dataclass(frozen=True)
class GenaiTemplate:
    source: str
    problem: str | None = None
    """The first difference that remains."""
    note: str | None = None


def genai_template(metadata: LanguageMetadata, tokenizer: Mapping[str, bytes]) -> GenaiTemplate:
    """The template or its translation, whichever genai renders better. `tokenizer` has the files.

    Where only chats with tools still differ, the template refuses those when it is rendered.
    """
    plain, with_tools = metadata.chat_template, metadata.tool_chat_template
    assert plain is not None
    templates = [ChatTemplate(s, metadata.special_tokens) for s in (plain, with_tools or plain)]
    expected = []
    for chat in _CHATS:
        try:
            expected.append((chat, templates[chat.tools is not None].render(chat)))
        except InputError:  # a template may refuse a system message, for example
            continue
    sources = [plain]
    with contextlib.suppress(UntranslatableError):  # it also cures cases that no probe reaches
        sources.insert(0, _translated(templates[0], templates[1], metadata.special_tokens))
    source, differences = min(
        zip(sources, _compare(sources, expected, tokenizer), strict=True),
        key=lambda pair: (any(not chat.tools for chat, _ in pair[1]), len(pair[1])),
    )
    if plain_difference := next((each for chat, each in differences if not chat.tools), None):
        return GenaiTemplate(source, plain_difference.describe("chat template"))
    if differences:
        cause = differences[0][1].describe("chat template")
        return GenaiTemplate(_REFUSE_TOOLS + source, note=f"{cause}, so there it refuses tools")
    return GenaiTemplate(source)


def _translated(
    plain: ChatTemplate, with_tools: ChatTemplate, special_tokens: Mapping[str, str]
) -> str:
    """genai has one template, and gives it no special tokens but bos_token and eos_token."""
    body, tool_body = (translate(template.syntax_tree().body) for template in (plain, with_tools))
    if tool_body != body:
        body = f"{{% if tools %}}{tool_body}{{% else %}}{body}{{% endif %}}"
    tokens = (f"{{% set {name} = {literal(text)} %}}" for name, text in special_tokens.items())
    return _KEEP_TOOLS + "".join(tokens) + body


def _compare(
    sources: Sequence[str], expected: Sequence[tuple[Chat, str]], tokenizer: Mapping[str, bytes]
) -> list[list[tuple[Chat, Difference]]]:
    """For each source, the chats that genai renders differently."""
    requests = [
        {
            "template_str": source,
            "messages": json.dumps(chat.messages),
            "add_generation_prompt": chat.add_generation_prompt,
            **({"tools": json.dumps(chat.tools)} if chat.tools else {}),
        }
        for source in sources
        for chat, _ in expected
    ]
    answers = iter(ask_tokenizer("render", tokenizer, chats=requests))
    return [
        [
            (chat, Difference(_name_of(chat), actual, text))
            for chat, text in expected
            if (actual := next(answers)) != text
        ]
        for _ in sources
    ]


def _name_of(chat: Chat) -> str:
    return "a chat with tools" if chat.tools else f"the chat {json.dumps(chat.messages):.200}"
