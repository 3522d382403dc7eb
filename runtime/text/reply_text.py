"""A reply's text as it grows: whole characters only, and never part of a stop string."""

import codecs
from collections.abc import Sequence


class ReplyText:
    """Takes each token's bytes and gives back the text that is now certain."""

    def __init__(self, stop: Sequence[str] = (), *, drop_leading_space: bool = False) -> None:
        self.stopped = False
        self._stop = stop
        self._drop_leading_space = drop_leading_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, data: bytes) -> str:
        return self._release(self._decoder.decode(data))

    def flush(self) -> str:
        """What was held back, once the reply has ended."""
        if self.stopped:
            return ""
        text = self._release(self._decoder.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, text: str) -> str:
        if self._drop_leading_space and text:
            text, self._drop_leading_space = text.removeprefix(" "), False
        if not self._stop:
            return text
        text = self._held + text
        # The stop string that ends first wins, so that token boundaries make no difference.
        found = [(at + len(stop), at) for stop in self._stop if (at := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        certain = 0
        while not any(stop.startswith(text[certain:]) for stop in self._stop):
            certain += 1
        self._held = text[certain:]
        return text[:certain]
