"""A reply's text as it grows: whole characters only, and never part of a stop string."""

from collections.abc import Collection, Sequence

from ssmrt.runtime.text.tokenizer import Tokenizer


class ReplyText:
    """Takes a reply's tokens and gives back the text that is now certain.

    Special tokens are not part of the text, unless they are among `markers`. One that a stop
    string spells out still counts towards that stop string.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        *,
        starts_text: bool = False,
        markers: Collection[str] = (),
    ) -> None:
        self.stop = stop
        """May be changed between tokens."""
        self.stop_string: str | None = None
        """The one that ended the text."""
        self._markers = markers
        self._special_tokens = tokenizer.special_tokens
        self._detokenizer = tokenizer.detokenizer(starts_text=starts_text)
        # The characters that may begin a stop string, and what each shows: "" in a special token.
        self._held = ""
        self._shown: list[str] = []

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token_id: int) -> str:
        special = self._special_tokens.get(token_id)
        if special is None:
            return self._release(self._detokenizer.step(token_id))
        if special in self._markers:
            return self._release(self._detokenizer.flush() + special)
        if not any(special in stop for stop in self.stop):
            return ""
        return self._release(self._detokenizer.flush(), special)

    def flush(self) -> str:
        """What was held back, once the reply has ended."""
        if self.stopped:
            return ""
        text = self._release(self._detokenizer.flush())
        return text if self.stopped else text + self._take(len(self._held))

    def _release(self, text: str, special: str = "") -> str:
        if not self.stop:
            return self._take(len(self._held)) + text if self._held else text
        held = self._held = self._held + text + special
        self._shown += [*text, *[""] * len(special)]
        # The stop string that ends first wins, so that token boundaries make no difference.
        found = [(at + len(stop), at) for stop in self.stop if (at := held.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.stop_string = held[start:end]
            return self._take(start)
        certain = 0
        while not any(stop.startswith(held[certain:]) for stop in self.stop):
            certain += 1
        return self._take(certain)

    def _take(self, count: int) -> str:
        text = "".join(self._shown[:count])
        self._held, self._shown = self._held[count:], self._shown[count:]
        return text
