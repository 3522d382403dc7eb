"""Which inputs share a run, and the tensors of that run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ssmrt.runtime.errors import InferenceError, printable
from ssmrt.runtime.format.task import MASK, TOKEN_TYPES, Task, TextInput
from ssmrt.runtime.types.tensors import Array, TensorSpec

# Past about a thousand tokens a GEMM is no faster on a CPU, and activations leave the cache.
_CPU_TOKENS, _GPU_TOKENS = 1024, 16384
_CPU_VALUES, _GPU_VALUES = 1 << 20, 1 << 24  # of images or audio: 6 images of 224 x 224, or 111
# Padding that costs no more than another run would.
_SPARE_TOKENS, _SPARE_SHARE = 32, 0.125
# A graph that packs its tokens still pads its ends, which costs a hundredth as much for each.
_PACKED_PADDING = 8


@dataclass(frozen=True)
class Item:
    """One input, ready for the graph."""

    values: Array
    """Token ids, pixels or samples, with no batch axis."""
    token_types: Array | None = None
    spans: Sequence[tuple[int, int] | None] | None = None
    """The characters of each token; None for a special one."""

    @property
    def tokens(self) -> int:
        return 0 if self.token_types is None else len(self.values)


class Batch:
    """Items that give their solo results in one run, and are not too many for one."""

    def __init__(self, task: Task, first: Item, *, on_gpu: bool, room: int | None = None) -> None:
        """`room` lowers the limit on its tokens."""
        self.items, self._task = [first], task
        self._size = self._longest = first.values.size
        is_text = isinstance(task.input, TextInput)
        rooms = (_CPU_TOKENS, _GPU_TOKENS) if is_text else (_CPU_VALUES, _GPU_VALUES)
        self._room = min(room or rooms[on_gpu], rooms[on_gpu])

    def add(self, item: Item) -> bool:
        """Whether it fitted."""
        size, longest = self._size + item.values.size, max(self._longest, item.values.size)
        padded = longest * (len(self.items) + 1)
        fits = {
            "packed": padded <= _PACKED_PADDING * self._room,
            "padded": padded - size <= _SPARE_TOKENS + _SPARE_SHARE * size,
            "equal": item.values.shape == self.items[0].values.shape,
            "none": False,
        }
        if size > self._room or not fits[self._task.batching]:
            return False
        self.items.append(item)
        self._size, self._longest = size, longest
        return True


def feeds_for(task: Task, inputs: Sequence[TensorSpec], items: Sequence[Item]) -> dict[str, Array]:
    """Texts are padded on the right."""
    first = inputs[0]
    if not isinstance(task.input, TextInput):
        values = np.stack([item.values for item in items])
        has_channel_axis = values.ndim < len(first.shape or ())
        return {first.name: values[:, None] if has_channel_axis else values}
    lengths = np.array([item.tokens for item in items])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids, types = np.full(mask.shape, task.input.pad_token), np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate([item.values for item in items])
    types[mask] = np.concatenate([np.asarray(item.token_types) for item in items])
    known = {MASK: mask, TOKEN_TYPES: types, first.name: ids}
    return {spec.name: known[spec.name].astype(spec.dtype, copy=False) for spec in inputs}


def rows_of(task: Task, outputs: Mapping[str, Array], items: Sequence[Item]) -> list[Array]:
    """Each item's part of the task's output, in fp32."""
    result = outputs[task.output].astype(np.float32)
    return [
        row[: item.tokens] if task.kind == "token_classification" else row
        for row, item in zip(result, items, strict=True)
    ]


def require_finite(task: Task, rows: Sequence[Array]) -> None:
    if not all(np.isfinite(row).all() for row in rows):
        raise InferenceError(
            f"the model's output {printable(task.output)!r} is not finite; if it is an fp16 "
            "export, try bf16 or fp32"
        )
