"""A conversation as text: all of it, or the part that follows what a saved state has read.

A template is a program, so the way to find a place in its output is to put a mark in its input.
"""

import contextlib
import itertools
import os
import secrets
from dataclasses import replace

from ssmrt.runtime.chat.dialect import Dialect, Message
from ssmrt.runtime.chat.history import adapt
from ssmrt.runtime.errors import InputError
from ssmrt.runtime.types.prompts import Chat

_RESUME, _STOP = (f"mark{secrets.token_hex(12)}" for _ in range(2))
_ANSWER: Message = {"role": "assistant", "content": "Yes."}
_QUESTION: Message = {"role": "user", "content": "Why?"}
_COMPARED_CHARACTERS = 48  # no more, since decoding need not give a long text back exactly


def joined(earlier: Chat | None, chat: Chat) -> Chat:
    """The whole conversation, where `chat` holds the messages that follow `earlier`.

    It may repeat the tools and the opening system messages, which clients send with every request.
    """
    if earlier is None:
        return chat
    if chat.tools and list(chat.tools) != list(earlier.tools or ()):
        raise InputError(
            "the state was saved with other tools, or with none; save it with these tools"
        )
    opening = list(itertools.takewhile(lambda each: each["role"] == "system", earlier.messages))
    repeated = len(opening) if list(chat.messages[: len(opening)]) == opening else 0
    return replace(
        chat,
        messages=[*earlier.messages, *chat.messages[repeated:]],
        tools=earlier.tools,
        variables={**earlier.variables, **chat.variables},
    )


def render(dialect: Dialect, chat: Chat, read: int = 0) -> str:
    """The text that follows the content of the first `read` messages."""
    if chat.continue_final_message:
        if len(chat.messages) == read or chat.messages[-1].get("tool_calls"):
            raise InputError("continue_final_message needs a last message without tool calls")
        closed = replace(chat, add_generation_prompt=False)
        return _up_to_content_end(dialect, closed, read, len(chat.messages) - 1)
    if not read:
        return dialect.template.render(adapt(chat, dialect))
    before, after = _split(dialect, chat, read)
    # Some templates move the system message into the last turn, behind those that came between.
    may_move = chat.messages[read - 1]["role"] == "system" and len(chat.messages) > read + 1
    if may_move and before != _split(dialect, _followed(chat, read), read)[0]:
        raise _cannot_resume()
    return after


def render_to_save(dialect: Dialect, chat: Chat, read: int = 0) -> str:
    """As much of the text as will stand when more messages follow.

    On its own, a template may refuse a chat that has no question yet, or leave out its system
    message, or write its last turn differently. It may also put a second system message or tool
    result into the same turn as the first.
    """
    count = len(chat.messages)
    if count == read:
        return ""
    if chat.messages[-1].get("tool_calls"):
        return render(dialect, chat, read)
    longer = _followed(chat, count)
    settled = _up_to_content_end(dialect, longer, read, count - 1)
    try:
        alone = render(dialect, chat, read)
    except InputError:
        return settled
    texts = [alone, render(dialect, longer, read)]
    with contextlib.suppress(InputError):
        repeated = replace(chat, messages=[*chat.messages, chat.messages[-1]])
        texts.append(render(dialect, _followed(repeated, count + 1), read))
    shared = _shared_start(*texts)
    if not (shared == alone and alone[-1:].isspace()):  # it must not end inside a special token
        shared = shared[: max(map(shared.rfind, ">]")) + 1]
    return max(settled, shared, key=len)


def later_prompts(dialect: Dialect, chat: Chat, read: int, text: str) -> list[tuple[int, str]]:
    """How the next turns' prompts will part from `text`: at which character, and with what.

    Templates drop the reasoning of earlier turns, and some move the tools to the last question.
    """
    partings = []
    if dialect.reasoning is not None:
        at = text.rfind(dialect.reasoning.open)
        if at >= 0 and _is_only_markers(text[at:], dialect):
            partings.append((at, "Yes."))
    try:
        following = replace(chat, messages=[*chat.messages, _ANSWER, _QUESTION])
        later = render(dialect, following, read)
    except InputError:
        return partings
    if not later.startswith(text):
        at = len(_shared_start(text, later))
        partings.append((at, later[at : at + 64]))
    return partings


def unwritten(dialect: Dialect, chat: Chat, read: int, text: str, written: str) -> str:
    """`text`, as `render` gave it, without the part with which the state's text `written` ends.

    That part closes the last turn that was read, and after a system message it may list the tools.
    """
    closing = _shared_start(text, _split(dialect, _followed(chat, read), read)[1])
    for count in range(len(closing), 0, -1):
        is_boundary = text[count - 1] in ">]" or text[count - 1].isspace()
        if is_boundary and written.endswith(text[max(count - _COMPARED_CHARACTERS, 0) : count]):
            return text[count:]
    return text


def _shared_start(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 (they are not paths)


def _is_only_markers(text: str, dialect: Dialect) -> bool:
    assert dialect.reasoning is not None
    return "".join(text.split()) in (dialect.reasoning.open, "".join(dialect.reasoning))


def _followed(chat: Chat, count: int) -> Chat:
    """The first `count` messages, and after them whatever makes a prompt of them."""
    is_asked = chat.messages[count - 1]["role"] in ("user", "tool")
    messages = [*chat.messages[:count], *([] if is_asked else [_QUESTION])]
    return replace(chat, messages=messages, add_generation_prompt=True)


def _marked(chat: Chat, index: int, mark: str) -> Chat:
    messages = list(chat.messages)
    content = messages[index].get("content") or ""
    if not isinstance(content, str):
        raise InputError("a message that is continued or saved must have text as its content")
    messages[index] = {**messages[index], "content": content + mark, "tool_calls": None}
    return replace(chat, messages=messages)


def _split(dialect: Dialect, chat: Chat, read: int) -> tuple[str, str]:
    text = dialect.template.render(adapt(_marked(chat, read - 1, _RESUME), dialect))
    before, found, after = text.partition(_RESUME)
    if not found:
        raise _cannot_resume()
    return before, after


def _up_to_content_end(dialect: Dialect, chat: Chat, read: int, index: int) -> str:
    """The space after the mark shows whether the template trims the content."""
    marked = replace(_marked(chat, index, f"{_STOP} "), continue_final_message=False)
    text, found, after = render(dialect, marked, read).partition(_STOP)
    if not found:
        raise InputError("this model's chat template leaves out the last message; end with another")
    content = str(chat.messages[index].get("content") or "")
    return text if after.startswith(" ") or not content.strip() else text.rstrip()


def _cannot_resume() -> InputError:
    return InputError(
        "this model's chat template moves the saved state's last message; continue with one "
        "message at a time, and save the state after each"
    )
