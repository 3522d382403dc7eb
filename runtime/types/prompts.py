"""The forms that a prompt can take."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ssmrt.runtime.errors import InputError

ToolChoice = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class Chat:
    """A conversation, which the model's chat template turns into a prompt."""

    messages: Sequence[Mapping[str, object]]
    """Each has a "role" and a "content". Calls, results and reasoning are in OpenAI's form."""
    _: KW_ONLY
    tools: Sequence[Mapping[str, object]] | None = None
    tool_choice: ToolChoice | None = None
    """None is "auto", except that calls in an unknown format stay in the content."""
    allowed_tools: Sequence[str] | None = None
    """The names of the tools that may be called. The prompt still shows them all."""
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    """The reply carries on the last message, and no generation prompt is added."""
    variables: Mapping[str, object] = field(default_factory=dict)
    """Further variables for the template, such as enable_thinking."""

    def __post_init__(self) -> None:
        if self.tool_choice not in (None, "auto", "none", "required"):
            raise InputError(
                'tool_choice must be "auto", "none" or "required"; to force one tool, '
                'give "required" and name it in allowed_tools'
            )


TokenIds = Sequence[int] | NDArray[np.integer]
Prompt = str | TokenIds | Chat
