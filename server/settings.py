"""What the server accepts, and how long it waits."""

from dataclasses import dataclass, field

from ssmrt.runtime import InputError

MIB = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The limits of the HTTP layer. An engine's own limits are in `Loading`."""

    api_key: str | None = field(default=None, repr=False)
    """When set, every route but the health checks needs `Authorization: Bearer <key>`."""
    max_text_bytes: int = 4 * MIB
    """The body of a request for text."""
    max_json_bytes: int = 16 * MIB
    """The JSON of a request with tensors."""
    max_tensor_bytes: int = 256 * MIB
    """A request's input tensors together, and likewise its outputs."""
    max_json_depth: int = 64
    max_choices: int = 128
    """Prompts times `n` in one request."""
    max_tokens: int = 1 << 20
    """Tokens that one request may ask for, over all its choices."""
    max_logprobs: int = 1 << 21
    """Log-probabilities, alternatives included, for a request's replies; likewise its prompts."""
    default_reply_tokens: int = 4096
    """Ends a chat reply that gives no `max_tokens`."""
    max_open_requests: int = 1024
    max_queue: int = 256
    """Requests that may wait for each model."""
    max_batch: int = 32
    """Rows that dynamic batching may join in one run; 1 turns it off."""
    max_sequence_ids: int = 1024
    """Open sequences of each streaming model."""
    max_sequence_bytes: int = 1024 * MIB
    """The state of those sequences together."""
    idle_seconds: float = 300
    """A sequence that gets no request for this long is forgotten."""
    stall_seconds: float = 60
    """A client that neither sends its body nor reads its reply for this long is dropped."""
    drain_seconds: float = 30
    """How long requests may run on after SIGTERM."""

    def __post_init__(self) -> None:
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
            raise InputError("the API key must be printable ASCII without spaces, and not empty")
        for name, value in vars(self).items():
            may_be_zero = name in ("max_queue", "drain_seconds")
            if name != "api_key" and not (value > 0 or (may_be_zero and value == 0)):
                raise InputError(f"{name} must be {'0 or more' if may_be_zero else 'above 0'}")
