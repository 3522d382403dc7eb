"""What an engine may use, and how much of it is in use."""

from dataclasses import dataclass
from typing import Literal

from ssmrt.runtime.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The resources of one `Generator`."""

    max_sequences: int = 64
    """Sequences that run together; fewer if `state_bytes` cannot hold their slots."""
    state_bytes: int | None = None
    """Memory for slots and the KV cache. None takes up to half of what the device has free."""
    cache_bytes: int | None = None
    """Memory for the prefix cache; 0 turns it off. None holds about 64 conversations."""
    step_tokens: int | None = None
    """Most prompt tokens in one step, which bounds how long a prompt delays running replies.

    None is 256 on a CPU, 512 from eight threads on, and 4096 on a GPU.
    """
    max_waiting: int | None = None
    """Requests that may wait for a slot before `submit` raises `OverloadedError`."""
    max_prompt_tokens: int | None = None
    """Longer prompts are refused. The model's context limit applies as well."""
    state_dtype: Literal["fp32", "bf16"] = "fp32"
    """How a GPU stores Mamba-2's state. bf16 halves its size, but rounds it at every step."""
    draft_tokens: int | None = None
    """Most tokens that a step drafts for one sequence; 0 turns speculative decoding off.

    Up to this many, the engine decides from step to step. None is as many as the model can undo.
    """

    def __post_init__(self) -> None:
        if self.state_dtype not in ("fp32", "bf16"):
            raise InputError(f"state_dtype must be fp32 or bf16, not {self.state_dtype!r}")
        for name, value in vars(self).items():
            least = 0 if name in ("cache_bytes", "max_waiting", "draft_tokens") else 1
            if name == "state_dtype" or (value is None and name != "max_sequences"):
                continue
            if not isinstance(value, int) or value < least:
                raise InputError(f"{name} must be an integer of at least {least}, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """An engine's load now, then its counts since it started."""

    running: int
    """Sequences that hold a slot."""
    waiting: int
    """Requests that wait for one."""
    slots: int
    pages: int
    pages_used: int
    cache_bytes: int
    cache_entries: int

    steps: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    cache_lookups: int
    cache_hits: int
    preemptions: int
    draft_tokens: int
    """Tokens that speculative decoding put into steps."""
    accepted_draft_tokens: int
    """Those of them that were right, each of which saved its sequence a step."""

    @property
    def draft_acceptance_rate(self) -> float:
        """The share of the drafts so far that were accepted; 0 before the first."""
        return self.accepted_draft_tokens / max(self.draft_tokens, 1)
