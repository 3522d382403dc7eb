"""Generating text from an exported language model."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Self, cast, overload

import numpy as np
from numpy.typing import NDArray

from ssmrt.runtime.backends import GeneratorBackend, is_url
from ssmrt.runtime.engine.local import LocalEngine
from ssmrt.runtime.errors import InferenceError, InputError, OverloadedError
from ssmrt.runtime.format.metadata import LanguageMetadata
from ssmrt.runtime.format.model_file import read_model_file
from ssmrt.runtime.session import Session, refuse_local_options, session_over
from ssmrt.runtime.text.tokenizer import Tokenizer
from ssmrt.runtime.types.limits import Limits, Statistics
from ssmrt.runtime.types.prompts import Chat, Prompt, TokenIds
from ssmrt.runtime.types.request import Request
from ssmrt.runtime.types.results import Chunk, Result
from ssmrt.runtime.types.sampling import Sampling
from ssmrt.runtime.types.state import State


class Generator:
    """A language model and its engine. Requests from any number of threads are batched together.

    `model`, `device`, `threads` and `api_key` are as for `Session`. A prompt is text, token ids or
    a `Chat`. With `state`, the prompt holds only what follows that state, and may be empty; with
    `keep_state`, each reply comes back with the state at its end. Only calls with the same
    `cache_salt` share the prefix cache, so give each user whose prompts are private their own.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        device: str = "auto",
        threads: int | None = None,
        *,
        limits: Limits | None = None,
        api_key: str | None = None,
    ) -> None:
        self._backend: GeneratorBackend
        if is_url(model):
            from ssmrt.runtime.remote import RemoteGenerator

            refuse_local_options(
                device=device != "auto", threads=threads is not None, limits=limits is not None
            )
            self._backend = RemoteGenerator(str(model), api_key=api_key)
        else:
            self._backend = LocalEngine(read_model_file(model), device, threads, limits or Limits())

    @overload
    def generate(
        self,
        prompt: Chat | TokenIds | str,
        sampling: Sampling | None = None,
        *,
        state: State | None = None,
        keep_state: bool = False,
        cache_salt: str | None = None,
    ) -> Result: ...

    @overload
    def generate(
        self,
        prompt: list[str] | list[Chat] | list[Prompt] | Sequence[TokenIds],
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        state: State | None = None,
        keep_state: bool = False,
        cache_salt: str | None = None,
    ) -> list[Result]: ...

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        state: State | None = None,
        keep_state: bool = False,
        cache_salt: str | None = None,
    ) -> Result | list[Result]:
        """Continues one prompt, or a list of prompts together, with one `Sampling` or one each."""
        if not _is_batch(prompt):
            one = cast(Prompt, prompt), cast(Sampling | None, sampling)
            return self.submit(
                *one, state=state, keep_state=keep_state, cache_salt=cache_salt
            ).result()
        prompts = cast(Sequence[Prompt], prompt)
        samplings = sampling if isinstance(sampling, Sequence) else [sampling] * len(prompts)
        if len(samplings) != len(prompts):
            raise InputError(f"there are {len(prompts)} prompts and {len(samplings)} samplings")
        results: list[Result] = []
        requests: deque[Request] = deque()
        with contextlib.ExitStack() as cancel_on_failure:
            for each in zip(prompts, samplings, strict=True):
                while True:
                    try:
                        request = self.submit(
                            *each, state=state, keep_state=keep_state, cache_salt=cache_salt
                        )
                        break
                    except OverloadedError:  # this list may have filled the queue itself
                        if not requests:
                            raise
                        results.append(requests.popleft().result())
                requests.append(cancel_on_failure.enter_context(request))
            return results + [request.result() for request in requests]

    def stream(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        state: State | None = None,
        keep_state: bool = False,
        cache_salt: str | None = None,
    ) -> Iterator[Chunk]:
        """Yields a chunk for each token. Closing or dropping the iterator stops the work."""

        def chunks() -> Iterator[Chunk]:
            with self.submit(
                prompt, sampling, state=state, keep_state=keep_state, cache_salt=cache_salt
            ) as request:
                yield Chunk()
                yield from request

        started = chunks()
        next(started)  # so that a bad prompt is refused here, and an unread stream still cancels
        return started

    def submit(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        state: State | None = None,
        keep_state: bool = False,
        cache_salt: str | None = None,
    ) -> Request:
        """Queues a request and returns at once. Raises `OverloadedError` if the queue is full."""
        sampling = Sampling() if sampling is None else sampling
        if not isinstance(sampling, Sampling):
            raise InputError(f"sampling must be a Sampling, not {type(sampling).__name__}")
        if state is None and not keep_state:
            return self._backend.submit(prompt, sampling, cache_salt=cache_salt)
        return self._local("saved state").submit(
            prompt, sampling, state, keep_state, cache_salt=cache_salt
        )

    def prefill(
        self, prompt: Prompt, *, state: State | None = None, cache_salt: str | None = None
    ) -> State:
        """Prefills a prompt and returns the state after it, to save or to continue from."""
        result = self.submit(
            prompt, Sampling(max_tokens=0), state=state, keep_state=True, cache_salt=cache_salt
        ).result()
        if result.state is None:
            raise InferenceError("the generator was closed before the prompt had been read")
        return result.state

    def logits(self, prompt: Prompt) -> NDArray[np.float32]:
        """The logits after each token: (tokens, vocabulary with its padding)."""
        return self._backend.logits(prompt)

    def hidden_states(self, prompt: Prompt) -> NDArray[np.float32]:
        """What the head reads after each token: (tokens, width). The head itself is skipped."""
        return self._local("hidden states").forward(prompt, "hidden_states")

    def check_schema(
        self,
        schema: Mapping[str, object],
        *,
        cache_salt: str | None = None,
        cancelled: threading.Event | None = None,
    ) -> None:
        """Does the check of a JSON schema that `submit` would otherwise do on its first use.

        That can take two seconds. Setting `cancelled` stops it, with an `InferenceError`.
        """
        self.check("", Sampling(json_schema=schema), cache_salt=cache_salt, cancelled=cancelled)

    def check(
        self,
        prompt: Prompt,
        sampling: Sampling,
        *,
        state: State | None = None,
        cache_salt: str | None = None,
        cancelled: threading.Event | None = None,
    ) -> None:
        """`check_schema` for all that constrains a request's reply, a chat's tools included."""
        self._local("checking a schema").check(prompt, sampling, state, cache_salt, cancelled)

    def check_state(self, state: State) -> None:
        """Raises `InputError` unless this model can continue from the state."""
        self._local("saved state").check_state(state)

    def warm_up(self, seconds: float = 2.0) -> None:
        """Runs the commonest steps on scratch state, and tunes the kernels that are not yet tuned.

        No step starts after `seconds`. The prefix cache and the statistics stay as they are.
        """
        self._local("warm-up").warm_up(seconds)

    def encode(self, prompt: Prompt) -> list[int]:
        """The token ids that the model would be given for a prompt."""
        return self._local("encoding").encoder.encode(prompt).tolist()

    @property
    def device(self) -> str:
        """The device in use; never "auto"."""
        return self._backend.device

    @property
    def metadata(self) -> LanguageMetadata:
        return self._local("metadata").metadata

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._local("the tokenizer").tokenizer

    @property
    def reasons(self) -> bool:
        """Whether the model may reason before it answers a chat."""
        dialect = self._local("the chat template").encoder.dialect_for(Chat([{"role": "user"}]))
        return dialect.reasoning is not None

    @property
    def session(self) -> Session:
        """The packed graph itself, on the weights that are already loaded."""
        return session_over(self._local("the session").model)

    def statistics(self) -> Statistics:
        """The engine's load and counts. Cheap, and safe from any thread."""
        return self._local("statistics").statistics()

    def close(self) -> None:
        """Cancels what is unfinished and frees the model."""
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _local(self, feature: str) -> LocalEngine:
        if not isinstance(self._backend, LocalEngine):
            raise InputError(f"{feature} cannot be had from a server; open the model's folder")
        return self._backend


def _is_batch(prompt: object) -> bool:
    if isinstance(prompt, np.ndarray):
        return prompt.ndim == 2
    if isinstance(prompt, str) or not isinstance(prompt, Sequence) or not prompt:
        return False
    return isinstance(prompt[0], Chat | Sequence | np.ndarray)
