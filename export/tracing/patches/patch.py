"""Attributes that are changed for a while."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Patch:
    owner: object
    """An object, or the dict of a file's globals."""
    name: str
    value: object


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Set the attributes on their owners themselves, never on their classes, and put them back."""
    with ExitStack() as undo:
        for patch in patches:
            attributes = patch.owner if type(patch.owner) is dict else vars(patch.owner)
            if patch.name in attributes:
                undo.callback(attributes.__setitem__, patch.name, attributes[patch.name])
            else:
                undo.callback(attributes.pop, patch.name, None)
            attributes[patch.name] = patch.value
        yield
