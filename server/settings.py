"""What the server accepts, and how long it waits."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ssmrt.runtime import InputError, Sampling

MIB = 1 << 20
DEFAULT_MAX_BATCH = 32
ANY_ORIGIN = "*"

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")


@dataclass(frozen=True, kw_only=True)
class SamplingDefaults:
    """For requests that leave these out. Where one is None too, the checkpoint's own applies."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    def __post_init__(self) -> None:
        Sampling(**vars(self))  # checks the ranges

    def fill(self, sampling: Sampling) -> Sampling:
        given = {name: value for name, value in vars(self).items() if value is not None}
        absent = {name: value for name, value in given.items() if getattr(sampling, name) is None}
        return replace(sampling, **absent) if absent else sampling


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The limits of the HTTP layer. An engine's own limits are in `Loading`."""

    api_key: str | Sequence[str] | None = field(default=None, repr=False)
    """When set, every route but the health checks needs `Authorization: Bearer <key>`.

    With several keys, each has its own prefix cache and sequence ids.
    """
    allowed_origins: Sequence[str] = ()
    """Sites whose pages may call the server, such as "https://chat.example", or "*" for any.

    A server with no key on loopback also answers to their host names, as a reverse proxy needs.
    """
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Further names that a request's `model` may give, such as a hub id, and the name of each."""
    sampling: SamplingDefaults = SamplingDefaults()
    max_text_bytes: int = 4 * MIB
    """The body of a request for text."""
    max_json_bytes: int = 16 * MIB
    """The JSON of a request with tensors, and the body of one that may hold images or audio."""
    max_tensor_bytes: int = 256 * MIB
    """A request's input tensors together, and likewise its outputs."""
    max_packed_tokens: int = 4096
    """Tokens in a tensor request to a language model, whose memory grows with them."""
    max_image_pixels: int = 64_000_000
    max_audio_seconds: float = 120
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
    max_batch: int | None = None
    """Rows that dynamic batching may join in one run; 1 turns it off.

    None is 32 for a model whose file shows that its rows are independent, and 1 for any other.
    A number applies to every model, and is the operator's word that their rows are independent.
    """
    max_blocking_seconds: float = 10
    """A tensor request's run is stopped once it has kept another API key waiting this long."""
    max_sequence_ids: int = 1024
    """Open sequences of each streaming model. The API keys get equal shares."""
    max_sequence_bytes: int = 1024 * MIB
    """The state of those sequences together, shared out likewise."""
    state_folder: str | Path | None = None
    """Where named states and stored responses outlive the server. With None, they are in memory."""
    state_quota_bytes: int = 1024 * MIB
    """The named states of one API key together."""
    max_named_states: int = 1024
    """For each API key."""
    idle_seconds: float = 300
    """A sequence that gets no request for this long is forgotten."""
    stall_seconds: float = 60
    """A client that neither sends its body nor reads its reply for this long is dropped."""
    drain_seconds: float = 30
    """How long requests may run on after SIGTERM."""

    def __post_init__(self) -> None:
        if self.api_key is not None and not (self.api_keys and all(map(_is_key, self.api_keys))):
            raise InputError("an API key must be printable ASCII without spaces, and not empty")
        origins = map(_normal_origin, _as_tuple(self.allowed_origins))
        object.__setattr__(self, "allowed_origins", tuple(origins))
        for name, value in vars(self).items():
            if not isinstance(value, int | float):
                continue
            may_be_zero = name in ("max_queue", "drain_seconds")
            if not (value > 0 or (may_be_zero and value == 0)):
                raise InputError(f"{name} must be {'0 or more' if may_be_zero else 'above 0'}")

    @property
    def api_keys(self) -> tuple[str, ...]:
        """The distinct keys. A client is known by the index of its key."""
        return () if self.api_key is None else _as_tuple(self.api_key)


def _as_tuple(texts: str | Sequence[str]) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(dict.fromkeys(texts))


def _is_key(key: str) -> bool:
    return re.fullmatch("[!-~]+", key) is not None


def _normal_origin(url: str) -> str:
    """The origin as a browser writes it: in lower case, with no default port and no slash."""
    origin = url.lower().removesuffix("/")
    if origin != ANY_ORIGIN and not _ORIGIN.fullmatch(origin):
        raise InputError(
            f"{url!r:.100} is not an origin; give a scheme and a host with no path, such as "
            "https://chat.example or http://localhost:3000"
        )
    return re.sub("^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)
