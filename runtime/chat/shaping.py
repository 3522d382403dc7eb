"""From a chat and its options to the shape of its reply, and the grammar that enforces it."""

from collections.abc import Mapping
from dataclasses import replace

from ssmrt.runtime.chat.dialect import Dialect
from ssmrt.runtime.chat.lark import SPACE, Lark
from ssmrt.runtime.chat.parser import Entry, Offer, Phase, ReplyShape
from ssmrt.runtime.chat.tools import Tool, tools_by_name
from ssmrt.runtime.engine.sampling.constraints import Constraint
from ssmrt.runtime.errors import InputError
from ssmrt.runtime.types.prompts import Chat


def reply_shape(dialect: Dialect, chat: Chat, *, constrains_content: bool) -> ReplyShape:
    """Raises `InputError` if the model cannot use the chat's tools."""
    return ReplyShape(
        reasoning=dialect.reasoning,
        offer=_offer(dialect, chat, constrains_content),
        constrains_content=constrains_content,
        is_continued=chat.continue_final_message,
    )


def starting_after(prompt: str, chat: Chat, shape: ReplyShape) -> ReplyShape:
    """The prompt may have opened the reasoning already, or closed it."""
    if shape.reasoning is None:
        return shape
    begun = str(chat.messages[-1].get("content") or "") if chat.continue_final_message else ""
    opening, closing = shape.reasoning
    if begun:
        is_open = begun.rfind(opening) > begun.rfind(closing)
        return replace(shape, first_phase=Phase.REASONING if is_open else Phase.CONTENT)
    ending, phase = prompt.rstrip(), Phase.START
    if ending.endswith((opening, closing)):
        phase = Phase.REASONING if ending.endswith(opening) else Phase.CONTENT
    return replace(shape, first_phase=phase, is_continued=False)


def reply_constraints(
    shape: ReplyShape, content: Constraint | None, added_tokens: Mapping[str, int]
) -> dict[Entry, Constraint]:
    """The grammar from each point at which one takes over. The first includes all the others."""
    offer = shape.offer if shape.offer and shape.offer.is_constrained else None
    if offer is None and (content is None or shape.reasoning is None):
        return {} if content is None else {Entry.ANSWER: content}
    lark, answers, starts = Lark(added_tokens), [], {}
    if offer is not None:
        calls = offer.format.grammar(lark, offer.tools.values(), offer.is_parallel)
        answers.append(lark.rule(SPACE, offer.format.opening(lark), calls))
        starts = {Entry.CALL: calls}
    if offer is not None and offer.is_required:
        content = None
    if shape.is_bound:
        answer = lark.any_of([*answers, *(["@content"] if content else [])])
        starts = {Entry.ANSWER: answer}
        if shape.reasoning is not None:
            start = lark.any_of([answer, lark.marker(shape.reasoning.open)])
            starts = {
                Entry.START: start,
                **starts,
                Entry.AFTER_REASONING: rf"/\n{{1,2}}/? {answer}",
            }
    subjects = [*(["a tool's schema"] if offer else []), *([content.subject] if content else [])]
    return {
        entry: Constraint.of_lark(" or ".join(subjects), f"start: {start}\n{lark}", content)
        for entry, start in starts.items()
    }


def _offer(dialect: Dialect, chat: Chat, constrains_content: bool) -> Offer | None:
    is_required = chat.tool_choice == "required"
    if not chat.tools:
        if is_required or chat.allowed_tools:
            raise InputError("tool_choice asks for a tool, and the chat has none; give tools")
        return None
    if not dialect.takes_tools:
        raise InputError("this model's chat template has no tools; leave them out")
    tools = tools_by_name(chat.tools)
    if chat.tool_choice == "none":
        return None
    allowed = tools if chat.allowed_tools is None else _only(chat, tools)
    is_constrained = is_required or constrains_content or len(allowed) < len(tools)
    is_constrained = is_constrained or any(tool.is_strict for tool in allowed.values())
    if dialect.call_format is None:
        if chat.tool_choice is None and not is_constrained:
            return None
        raise InputError(
            "this model's chat template writes tool calls in a format that ssmrt does not know; "
            "leave the tools out"
        )
    if is_constrained and not is_required:  # an unusual schema must not fail a request needlessly
        allowed = {name: t if t.is_strict else t.loosened() for name, t in allowed.items()}
    return Offer(
        format=dialect.call_format,
        tools=allowed,
        is_required=is_required,
        is_parallel=chat.parallel_tool_calls,
        is_constrained=is_constrained,
    )


def _only(chat: Chat, tools: Mapping[str, Tool]) -> dict[str, Tool]:
    names = chat.allowed_tools or ()
    if unknown := [name for name in names if name not in tools]:
        raise InputError(f"tool_choice names {unknown[0]!r:.80}, which is not among the tools")
    if not names:
        raise InputError('tool_choice allows no tool; name one, or use "none"')
    return {name: tools[name] for name in names}
