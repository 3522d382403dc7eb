import ml_dtypes
import numpy as np
import pytest

from ssmrt.runtime import StateSpec
from ssmrt.runtime.engine.cache.capacity import Capacity
from ssmrt.runtime.engine.cache.rows import footprint_of
from ssmrt.runtime.engine.placement import make_runner, stored_layout
from ssmrt.runtime.engine.runners.ort_pools import GpuPool, HostPool, PoolGroup
from ssmrt.runtime.format.model_file import read_model_file
from ssmrt.runtime.native.cuda_driver import Gpu
from ssmrt.runtime.ort.loaded_model import LoadedModel
from tests.runtime.test_stored import STORED

SPECS = [
    StateSpec("0.key", np.dtype(ml_dtypes.bfloat16), (2, 4, 3)),
    StateSpec("0.value", np.dtype(np.float32), (5,)),
]
CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


def check_round_trip(pools, row_bytes):
    """Of nine rows, those written come back, in and out of runs, and the others stay zero."""
    rows = [7, 1, 2, 3, 0, 5]
    expected = np.zeros((9, row_bytes), np.uint8)
    expected[rows] = np.random.default_rng(0).integers(256, size=(6, row_bytes))

    pools.write(rows, list(expected[rows]))

    assert np.array_equal(pools.read(range(9)), expected)
    assert np.array_equal(pools.read([5, 2, 3]), expected[[5, 2, 3]])
    return expected


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_onnxruntimes_pools_give_rows_back_as_written(device):
    group = PoolGroup([HostPool(s, 9) if device == "cpu" else GpuPool(s, 9, Gpu(0)) for s in SPECS])
    expected = check_round_trip(group, 48 + 20)
    assert group.pools[1].value.numpy().tobytes() == expected[:, 48:].tobytes()


@pytest.mark.parametrize("device", ["cpu", "ssmrt:mock", CUDA])
def test_a_contexts_pools_give_rows_back_as_written_or_saved(device):
    model = LoadedModel(read_model_file(STORED / "0.1" / "fp32"), device, 1)
    layout = stored_layout(model)
    footprint = footprint_of(layout)
    runner = make_runner(
        model, layout, Capacity(footprint, 9, 9, *[0 if device == "cpu" else 2] * 2)
    )
    pages = check_round_trip(runner.pages, footprint.page_bytes)
    expected = check_round_trip(runner.slots, footprint.slot_bytes)

    saved = runner.save_slot(7, 1)
    runner.slots.write([7], [expected[1]])
    runner.restore_slot(4, saved)

    assert isinstance(saved, np.ndarray) == (device == "cpu")
    assert np.array_equal(runner.slots.read([4, 7]), expected[[7, 1]])

    copies = runner.save_pages([2, 5]) + runner.save_pages([3])
    runner.pages.write([2], [pages[1]])
    runner.restore_pages([0, 1, 8], copies)
    assert [isinstance(copy, np.ndarray) for copy in copies] == [device == "cpu"] * 2 + [True]
    assert np.array_equal(runner.pages.read([0, 1, 8]), pages[[2, 5, 3]])
