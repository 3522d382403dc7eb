"""What `Session` and `Generator` need of a model, whether it runs here or on a server."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ssmrt.runtime.types.prompts import Prompt
from ssmrt.runtime.types.request import Request
from ssmrt.runtime.types.sampling import Sampling
from ssmrt.runtime.types.tensors import Array, TensorSpec


def is_url(model: object) -> bool:
    return isinstance(model, str) and model.lower().startswith(("http://", "https://"))


class SessionBackend(Protocol):
    """Runs a graph on inputs that have been checked against `inputs`. Safe across threads."""

    @property
    def device(self) -> str: ...

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Every input, `past.*` included."""

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """Every output, `present.*` included."""

    def run(self, feeds: Mapping[str, Array], outputs: Sequence[str]) -> dict[str, Array]: ...

    def close(self) -> None: ...


class GeneratorBackend(Protocol):
    """Generates from one language model. Safe across threads."""

    @property
    def device(self) -> str: ...

    def submit(self, prompt: Prompt, sampling: Sampling, *, cache_salt: str | None) -> Request: ...

    def logits(self, prompt: Prompt) -> NDArray[np.float32]: ...

    def close(self) -> None: ...
