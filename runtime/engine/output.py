"""From one reply's tokens to the text and the parts in its chunks."""

from ssmrt.runtime.chat.parser import Entry, Phase, ReplyParser
from ssmrt.runtime.engine.planning import ReplyPlan
from ssmrt.runtime.format.metadata import LanguageMetadata
from ssmrt.runtime.text.reply_text import ReplyText
from ssmrt.runtime.text.tokenizer import Tokenizer
from ssmrt.runtime.types.results import Chunk, FinishReason, Logprob
from ssmrt.runtime.types.sampling import Sampling


class ReplyOutput:
    """A request's stop strings count only in the content, so they never cut a thought or a call.

    One that spells a token of its own, such as a fine-tune's end of turn, counts everywhere.
    """

    def __init__(
        self,
        index: int,
        sampling: Sampling,
        plan: ReplyPlan,
        metadata: LanguageMetadata,
        tokenizer: Tokenizer | None,
    ) -> None:
        ignores_ends = sampling.ignore_end_tokens and not plan.constraints
        ends = () if ignores_ends else metadata.rules.stop_strings
        self._all_stops = (*sampling.stop, *ends)
        tokens = tokenizer.added_tokens if tokenizer else {}
        self._ends_of_turn = (*(stop for stop in sampling.stop if stop in tokens), *ends)
        self._index, self._is_chat, shape = index, plan.is_chat, plan.shape
        self._parser = ReplyParser(shape) if shape.markers else None
        self._text: ReplyText | None = None
        if tokenizer is not None:
            # A grammar counts a first token's leading space, so the text must keep it.
            is_exact = shape.is_continued or shape.constrains_content
            self._text = ReplyText(
                tokenizer, starts_text=plan.is_chat and not is_exact, markers=shape.markers
            )
        self._unsent = ""
        self._read_phase()

    @property
    def entry(self) -> Entry | None:
        """See `ReplyParser`, for this and for `unread` and `resume`."""
        return self._parser.entry if self._parser else None

    @property
    def unread(self) -> str:
        return self._parser.unread if self._parser else ""

    def push(self, token: int, *, may_stop: bool) -> bool:
        """Returns whether the reply is over."""
        if (text := self._text) is None:
            return False
        text.stop = self._stops if may_stop else ()
        self._write(text.push(token))
        return text.stop_string is not None or (self._parser is not None and self._parser.is_over)

    def resume(self, accepted: int) -> None:
        assert self._parser is not None
        self._parser.resume(accepted)
        self._read_phase()

    def flush(self) -> None:
        """Gives up waiting for the rest of a character or of a stop string."""
        if self._text is not None:
            self._write(self._text.flush())

    def chunk(
        self,
        reason: FinishReason | None,
        token_ids: tuple[int, ...],
        logprobs: tuple[Logprob, ...],
        prompt_logprobs: tuple[Logprob, ...],
    ) -> Chunk:
        """All that has not been sent. With a `reason`, the reply ends here."""
        stop_string = None
        if reason is not None:
            self.flush()
            if self._parser is not None:
                self._parser.finish()
            stop_string = self._text.stop_string if self._text else None
        text, self._unsent = self._unsent, ""
        reasoning, content, calls = (
            self._parser.drain() if self._parser else ("", text * self._is_chat, ())
        )
        return Chunk(
            self._index,
            text,
            token_ids,
            logprobs,
            prompt_logprobs,
            "stop" if stop_string and reason == "length" else reason,
            stop_string=stop_string,
            reasoning=reasoning,
            content=content,
            tool_calls=calls,
        )

    def _write(self, text: str) -> None:
        self._unsent += text
        if text and self._parser is not None:
            self._parser.push(text)
            self._read_phase()

    def _read_phase(self) -> None:
        """Each token needs these, and few change them."""
        phase = self._parser.phase if self._parser else Phase.CONTENT
        self.is_reasoning = phase is Phase.REASONING
        is_content = phase in (Phase.START, Phase.CONTENT)
        self._stops = self._all_stops if is_content else self._ends_of_turn
