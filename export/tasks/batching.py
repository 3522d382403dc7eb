"""Finding out which inputs can share a run without changing each other's results."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ssmrt.export.verification.comparison import largest_distance
from ssmrt.runtime.errors import SsmrtError
from ssmrt.runtime.format.task import MASK, Batching, Task, TextInput
from ssmrt.runtime.tasks.batches import Item, feeds_for, rows_of
from ssmrt.runtime.types.tensors import Array, TensorSpec

Run = Callable[[Mapping[str, Array]], Mapping[str, Array]]

# Both of two ways to pad a text show here: a little, and by many times its length.
_LENGTHS = (37, 3, 36, 18)


def probe_texts(spec: TextInput, vocabulary: int, lengths: Sequence[int] = _LENGTHS) -> list[Item]:
    random = np.random.default_rng(0)
    allowed = np.setdiff1d(np.arange(vocabulary), [spec.pad_token])
    drawn = (random.choice(allowed, min(length, spec.max_tokens)) for length in lengths)
    return [Item(ids, np.zeros_like(ids)) for ids in drawn]


def find_batching(
    task: Task,
    inputs: Sequence[TensorSpec],
    run: Run,
    vocabulary: int,
    tolerance: float,
    *,
    independent_rows: bool,
) -> Batching:
    """The graph shows whether rows are independent. That padding changes nothing is tried out."""
    if not independent_rows or task.kind == "features":
        return "none"
    if not isinstance(task.input, TextInput) or all(spec.name != MASK for spec in inputs):
        return "equal"

    def results(items: Sequence[Item]) -> list[Array]:
        return rows_of(task, run(feeds_for(task, inputs, items)), items)

    texts = probe_texts(task.input, vocabulary)
    try:
        alone = [row for text in texts for row in results([text])]
        return "padded" if largest_distance(results(texts), alone) <= tolerance else "equal"
    except SsmrtError:  # the model takes only some lengths
        return "equal"
