"""Reading text that is still being written.

A parser is a generator, which yields whenever it needs more text. So it reads from top to bottom
like a parser of whole texts, and its result cannot depend on where the pieces were cut.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

_Value = TypeVar("_Value")
Reading = Generator[None, None, _Value]
Write = Callable[[str], object]

_LONGEST_GAP = 16  # more whitespace than this is text, or a run of it would silence a stream


class Malformed(Exception):
    """The text is not the tool call that it began as."""


class Reader:
    def __init__(self, text: str = "", *, ended: bool = False) -> None:
        self.text = text
        """What has arrived and has not been taken."""
        self.ended = ended
        self.taken: list[str] = []

    def take(self, count: int) -> str:
        piece, self.text = self.text[:count], self.text[count:]
        self.taken.append(piece)
        return piece

    def has_more(self) -> Reading[bool]:
        while not (self.text or self.ended):
            yield
        return bool(self.text)

    def skip(self, characters: str | None = None) -> Reading[str]:
        """Takes a run of these characters, or of whitespace."""
        skipped = ""
        while (yield from self.has_more()):
            skipped += self.take(len(self.text) - len(self.text.lstrip(characters)))
            if self.text:
                break
        return skipped

    def sees(self, *literals: str) -> Reading[bool]:
        """Whether one of them comes next, after any whitespace. Takes nothing."""
        while not (text := self.text.lstrip()).startswith(literals):
            if self.ended or not any(literal.startswith(text) for literal in literals):
                return False
            yield
        return True

    def accept(self, literal: str) -> Reading[bool]:
        """Takes the literal and the whitespace before it, if they come next."""
        if found := bool(literal) and (yield from self.sees(literal)):
            self.take(self.text.index(literal) + len(literal))
        return found

    def expect(self, literal: str) -> Reading[None]:
        if not (yield from self.accept(literal)):
            raise Malformed

    def until(self, marker: str, write: Write) -> Reading[bool]:
        """Passes on the text up to the whitespace before `marker`, or up to the end if none comes.

        The marker's first character must not occur in it again.
        """
        while (at := self.text.find(marker)) < 0:
            if self.ended:
                write(self.take(len(self.text)))
                return False
            at = self.text.rfind(marker[0])
            certain = self.text[:at] if at >= 0 and marker.startswith(self.text[at:]) else self.text
            write(self.take(_gap_start(certain)))
            yield
        write(self.take(_gap_start(self.text[:at])))
        return True

    def field(self, end: str) -> Reading[str]:
        """The text up to `end`, which is taken too, without the whitespace around it."""
        pieces: list[str] = []
        yield from self.until(end, pieces.append)
        yield from self.expect(end)
        return "".join(pieces).strip()

    def rest(self, write: Write) -> Reading[None]:
        while (yield from self.has_more()):
            write(self.take(len(self.text)))

    def json_value(self, write: Write) -> Reading[None]:
        """Passes on one JSON value. It finds where the value ends, and checks nothing else."""
        yield from self.skip()
        depth, in_string, escaped = 0, False, False
        while (yield from self.has_more()):
            for at, character in enumerate(self.text):
                if in_string:
                    in_string = escaped or character != '"'
                    escaped = not escaped and character == "\\"
                elif character in ",]}" and depth == 0:  # after a number or a word
                    write(self.take(at))
                    return
                else:
                    in_string = character == '"'
                    depth += (character in "[{") - (character in "]}")
                if depth == 0 and not in_string and character in '"]}':
                    write(self.take(at + 1))
                    return
            write(self.take(len(self.text)))
        raise Malformed


def _gap_start(text: str) -> int:
    return max(len(text.rstrip()), len(text) - _LONGEST_GAP)
