"""From a request's prompt, options and saved state to its tokens, and the plan for its replies."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ssmrt.runtime.chat import rendering
from ssmrt.runtime.chat.parser import Entry, Phase, ReplyShape
from ssmrt.runtime.chat.shaping import reply_constraints, reply_shape, starting_after
from ssmrt.runtime.engine.cache.prefix_cache import shared_length
from ssmrt.runtime.engine.sampling.constraints import Constraint
from ssmrt.runtime.format.metadata import LanguageMetadata
from ssmrt.runtime.text.chat import check_messages
from ssmrt.runtime.text.encoding import PromptEncoder
from ssmrt.runtime.types.prompts import Chat, Prompt
from ssmrt.runtime.types.sampling import Sampling
from ssmrt.runtime.types.state import State

_CLOSING_TOKENS = 192  # enough for the characters that `unwritten` compares, at a byte to a token
_LEAD_IN_CHARACTERS = 64  # after these, a text's tokens no longer depend on where it was cut


@dataclass(frozen=True, kw_only=True)
class ReplyPlan:
    """How to read and constrain the replies to one prompt."""

    is_chat: bool = False
    shape: ReplyShape = field(default_factory=ReplyShape)
    constraints: Mapping[Entry, Constraint] = field(default_factory=dict)
    banned: tuple[int, ...] = ()
    """Tokens that would open a call which is not allowed."""
    reasoning_end: tuple[int, ...] = ()
    """The tokens that close the reasoning."""
    chat: Chat | None = None
    """The conversation in which the prompt ends, the part that a saved state has read included."""
    adds_message: bool = False
    """Whether a reply is a new message of that conversation."""

    @property
    def first_entry(self) -> Entry | None:
        return {Phase.START: Entry.START, Phase.CONTENT: Entry.ANSWER}.get(self.shape.first_phase)


class Encoded(NamedTuple):
    tokens: "array[int]"
    """Those of the saved state, and then the prompt's."""
    plan: ReplyPlan
    branch_points: tuple[int, ...] = ()
    """The lengths at which a chat's later prompts will part from this one."""


class Planner:
    """Safe across threads."""

    def __init__(self, encoder: PromptEncoder, metadata: LanguageMetadata) -> None:
        self._encoder, self._metadata = encoder, metadata

    def plan(self, prompt: Prompt, sampling: Sampling, state: State | None) -> ReplyPlan:
        """All of the plan that does not depend on the prompt's text."""
        content, earlier = Constraint.of(sampling), state.chat if state else None
        if not isinstance(prompt, Chat):
            shape = ReplyShape(constrains_content=content is not None)
            constraints = reply_constraints(shape, content, {})
            return ReplyPlan(shape=shape, constraints=constraints, chat=earlier)
        if prompt.messages or earlier is None:
            check_messages(prompt.messages)
        chat = rendering.joined(earlier, prompt)
        dialect, tokenizer = (
            self._encoder.dialect_for(chat),
            self._encoder.require_tokenizer("a chat"),
        )
        shape = reply_shape(dialect, chat, constrains_content=content is not None)
        form = dialect.call_format if chat.tools and chat.tool_choice == "none" else None
        opener = tokenizer.added_tokens.get(form.open) if form else None
        closing = f"\n{shape.reasoning.close}" if shape.reasoning else ""
        return ReplyPlan(
            is_chat=True,
            shape=shape,
            constraints=reply_constraints(shape, content, tokenizer.added_tokens),
            banned=() if opener is None else (opener,),
            reasoning_end=tuple(self._encoder.encode(closing, is_start=False)),
            chat=replace(chat, messages=[dict(message) for message in chat.messages]),
            adds_message=chat.add_generation_prompt and not chat.continue_final_message,
        )

    def encode(
        self,
        prompt: Prompt,
        plan: ReplyPlan,
        state: State | None,
        limit: int | None,
        *,
        is_saved: bool,
    ) -> Encoded:
        """`is_saved` says that there will be no reply, only a state to continue later."""
        saved = state.token_array if state else array("i")
        if not isinstance(prompt, Chat):
            return Encoded(
                saved + self._encoder.encode(prompt, is_start=not state, limit=limit), plan
            )
        chat = plan.chat
        assert chat is not None
        dialect = self._encoder.dialect_for(chat)
        read = len(state.chat.messages) if state and state.chat else 0
        is_open = chat.add_generation_prompt or chat.continue_final_message
        render = rendering.render_to_save if is_saved and not is_open else rendering.render
        text = new = render(dialect, chat, read)
        if read:
            saved, new = self._after_closing(saved, chat, read, text)
        elif state is not None:
            new = text.removeprefix(self._metadata.special_tokens.get("bos_token") or "")
        tokens = saved + self._encoder.encode(new, is_start=False, limit=limit)
        partings = rendering.later_prompts(dialect, chat, read, text) if plan.adds_message else []
        points = {len(tokens) - self._tokens_after(text, *parting) for parting in partings}
        plan = replace(plan, shape=starting_after(text, chat, plan.shape))
        return Encoded(tokens, plan, tuple(point for point in points if point > len(saved)))

    def _after_closing(
        self, saved: "array[int]", chat: Chat, read: int, text: str
    ) -> "tuple[array[int], str]":
        """`text` begins by closing the state's last turn, which the state may have done already.

        A reply may also have ended on a token that the template does not write. The model has
        not yet read a state's last token, so that one can go.
        """
        tokenizer = self._encoder.require_tokenizer("a chat")
        ending = tokenizer.decode(saved[-_CLOSING_TOKENS:], skip_special_tokens=False)
        new = rendering.unwritten(self._encoder.dialect_for(chat), chat, read, text, ending)
        is_stray = text and new == text and saved and saved[-1] in self._metadata.end_tokens
        return saved[:-1] if is_stray else saved, new

    def _tokens_after(self, text: str, at: int, instead: str) -> int:
        """How many of the text's last tokens are lost if `instead` replaces it from `at` on."""
        start = max(at - _LEAD_IN_CHARACTERS, 0)
        own = self._encoder.encode(text[start:], is_start=False)
        other = self._encoder.encode(text[start:at] + instead, is_start=False)
        return len(own) - shared_length(own.tobytes(), other.tobytes())
