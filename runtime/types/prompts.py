"""The forms that a prompt can take."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Chat:
    """A conversation, which the model's chat template turns into a prompt."""

    messages: Sequence[Mapping[str, object]]
    """Each has a "role" and a "content"."""
    _: KW_ONLY
    tools: Sequence[Mapping[str, object]] | None = None
    add_generation_prompt: bool = True
    variables: Mapping[str, object] = field(default_factory=dict)
    """Further variables for the template, such as enable_thinking."""


TokenIds = Sequence[int] | NDArray[np.integer]
Prompt = str | TokenIds | Chat
