"""A reply's text as it grows: whole characters only, and never part of a stop string."""

from collections.abc import Sequence

from ssmrt.runtime.text.tokenizer import Tokenizer


class ReplyText:
    """Takes a reply's tokens and gives back the text that is now certain.

    Special tokens are not part of the text. One that a stop string spells out still counts
    towards that stop string.
    """

    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str] = (), *, starts_text: bool = False
    ) -> None:
        self.stopped = False
        self._special_tokens = tokenizer.special_tokens
        self._detokenizer = tokenizer.detokenizer(starts_text=starts_text)
        self._stop = stop
        # The characters that may begin a stop string, and what each shows: "" in a special token.
        self._held = ""
        self._shown: list[str] = []

    def push(self, token_id: int) -> str:
        special = self._special_tokens.get(token_id)
        if special is None:
            return self._release(self._detokenizer.step(token_id))
        if not any(special in stop for stop in self._stop):
            return ""
        return self._release(self._detokenizer.flush(), special)

    def flush(self) -> str:
        """What was held back, once the reply has ended."""
        if self.stopped:
            return ""
        text = self._release(self._detokenizer.flush())
        return text if self.stopped else text + self._take(len(self._held))

    def _release(self, text: str, special: str = "") -> str:
        if not self._stop:
            return text
        held = self._held = self._held + text + special
        self._shown += [*text, *[""] * len(special)]
        # The stop string that ends first wins, so that token boundaries make no difference.
        found = [(at + len(stop), at) for stop in self._stop if (at := held.find(stop)) >= 0]
        if found:
            self.stopped = True
            return self._take(min(found)[1])
        certain = 0
        while not any(stop.startswith(held[certain:]) for stop in self._stop):
            certain += 1
        return self._take(certain)

    def _take(self, count: int) -> str:
        text = "".join(self._shown[:count])
        self._held, self._shown = self._held[count:], self._shown[count:]
        return text
