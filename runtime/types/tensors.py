"""Descriptions of a model's inputs, outputs and state."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
"""An array of any element type. bf16 is `ml_dtypes.bfloat16`, and strings are objects."""

Dimension = int | str | None
"""A fixed size, the name of a free one, or None for a free one without a name."""


@dataclass(frozen=True)
class TensorSpec:
    """One input or output."""

    name: str
    dtype: np.dtype[Any] | None
    """None for the rare value that is not a tensor, such as a sequence or a map."""
    shape: tuple[Dimension, ...] | None
    """None when the file does not even give the rank."""

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if d is None else d for d in self.shape]
        kind = "non-tensor" if self.dtype is None else self.dtype.name
        return f"{kind} ({', '.join(map(str, sizes))})"


@dataclass(frozen=True)
class StateSpec:
    """One carried tensor: input `past.<name>`, output `present.<name>`, zero at the start."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[Dimension, ...]
    """Without the first axis, which counts sequences (or the KV cache's pages)."""

    @property
    def past(self) -> str:
        return f"past.{self.name}"

    @property
    def present(self) -> str:
        return f"present.{self.name}"
