"""Exported random modules against eager PyTorch, at other sizes than the example's."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from ssmrt.custom_ops import references_only
from ssmrt.export import ExportError, export
from ssmrt.runtime import InputError, Session
from tests.fuzz.random_modules import Pack, Writer, example

PROGRAMS_IN_A_PACK = 8
# Batch and length, the example's first. 70 passes the end of a table and of a scan's chunk.
SIZES = [(2, 9), (3, 14), (5, 70), (1, 5), (4, 4)]


def fault(programs, sizes):
    """What is wrong with the file of these programs, or None.

    Export's own check is off, since it would turn a wrong file into a refusal.
    """
    pack = Pack(programs)
    with tempfile.TemporaryDirectory() as folder:
        path, free = Path(folder) / "pack.onnx", [{0: "batch", 1: "length"}]
        try:
            export(pack, example(*sizes[0]), path, dynamic_shapes=free, verify=False)
        except ExportError as error:
            return f"refused: {error}"
        sessions = [Session(path, device=device, threads=1) for device in ("cpu", "portable")]
        for size in sizes:
            with torch.no_grad(), references_only():
                expected = [y.numpy() for y in pack(example(*size))]
            for session in sessions:
                try:
                    actual = session.run({"x": example(*size).numpy()}).values()
                except InputError as error:
                    # A size may break a condition of one program. The others must still be seen.
                    if len(programs) > 1 or size == sizes[0]:
                        return f"refused the size {size}: {error}"
                    continue
                if not all(map(agree, actual, expected)):
                    return f"wrong on {session.device} at the size {size}"
    return None


def agree(actual, expected):
    limit = 1e-4 * max(np.abs(expected).max(), 0.1)
    return actual.shape == expected.shape and np.abs(actual - expected).max() <= limit


def faults(programs, sizes):
    """Halve a pack that fails, down to the programs that cause it."""
    if (found := fault(programs, sizes)) is None:
        return []
    if len(programs) == 1:
        return [f"{found}\n{programs[0]}"]
    middle = len(programs) // 2
    causes = faults(programs[:middle], sizes) + faults(programs[middle:], sizes)
    if causes or found.startswith("refused the size"):
        return causes
    return ["\n".join([found, *map(str, programs)])]


# Length 1 rules out many slices, so only half of the programs have to run there.
@pytest.mark.parametrize("shortest", [1, 3])
@settings(max_examples=max(1, settings().max_examples // 200), phases=[Phase.generate])
@given(seed=st.integers(0, 2**32))
def test_a_random_module_agrees_with_pytorch_at_other_sizes(shortest, seed):
    sizes = [*SIZES, (2, shortest)]
    seeds = [f"{seed} {shortest} {index}" for index in range(PROGRAMS_IN_A_PACK)]
    found = faults([Writer(seed, sizes).write() for seed in seeds], sizes)
    assert not found, "\n\n".join(found)
