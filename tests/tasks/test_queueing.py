"""The queue that gathers clients' texts into runs, on a model that records them."""

import asyncio
import threading

import numpy as np
import pytest

from ssmrt.runtime import InputError, OverloadedError, TensorSpec, TextInput
from ssmrt.runtime.format.module_metadata import ModuleMetadata
from ssmrt.runtime.format.task import Task
from ssmrt.runtime.tasks.batches import Item
from ssmrt.server import Settings
from ssmrt.server.tasks.queueing import TaskQueue

BAD = 99


class Summing:
    """Gives the sum of each text's ids, and fails on a run that holds `BAD`."""

    device, module_metadata = "cpu", ModuleMetadata()
    inputs = (TensorSpec("ids", np.dtype("int64"), ("batch", "length")),)

    def __init__(self):
        self.runs, self.may_run = [], threading.Event()
        self.may_run.set()

    def run(self, feeds, outputs, cancellation):
        self.runs.append(feeds["ids"][:, 0].tolist())
        self.may_run.wait(60)
        if BAD in feeds["ids"]:
            raise InputError("bad")
        return {"sum": feeds["ids"].sum(1, keepdims=True)}


def queue_for(model, batching="packed", lanes=(), **settings):
    task = Task(kind="embedding", input=TextInput(max_tokens=512), output="sum", batching=batching)
    return TaskQueue("model", task, model, Settings(**settings), lanes)


def texts(token, *lengths):
    return [Item(np.full(n, token), np.zeros(n, int)) for n in lengths]


def together(queue, *requests):
    async def run():
        return await asyncio.gather(*(queue.run(r, 0) for r in requests), return_exceptions=True)

    return [
        r if isinstance(r, Exception) else np.concatenate(r).tolist() for r in asyncio.run(run())
    ]


@pytest.mark.parametrize(
    ("batching", "runs"),
    [
        ("packed", [[1, 2, 3, 4]]),
        ("padded", [[1, 2, 4], [3]]),
        ("equal", [[1, 4], [2], [3]]),
        ("none", [[1], [2], [3], [4]]),
    ],
)
def test_clients_share_a_run_as_far_as_the_model_allows(batching, runs):
    requests = texts(1, 5), texts(2, 9), texts(3, 90), texts(4, 5)
    assert together(queue_for(model := Summing(), batching), *requests) == [[5], [18], [270], [20]]
    assert model.runs == runs


def test_a_short_request_does_not_wait_for_a_long_one():
    results = together(queue_for(model := Summing()), texts(1, *[100] * 99, 7), texts(2, 3))
    assert results == [[100] * 99 + [7], [6]]
    assert any(2 in run for run in model.runs[:2]) and len(model.runs) > 9


def test_a_heavy_load_runs_on_single_cores_and_a_light_one_on_all():
    whole, single = Summing(), Summing()
    assert together(queue_for(whole, lanes=[single] * 2), texts(1, 500)) == [[500]]
    assert (whole.runs, single.runs) == ([[1]], [])
    requests = [texts(token, 64) for token in range(1, 13)]
    results = together(queue_for(whole, lanes=[single] * 2), *requests)
    assert results == [[64 * token] for token in range(1, 13)]
    assert sorted(single.runs) == [[1, 2, 3, 4, 5, 6], [7, 8, 9, 10, 11, 12]]


def test_only_the_cause_of_a_failed_run_fails():
    first, second, third = together(queue_for(Summing()), texts(1, 2), texts(BAD, 3), texts(2, 4))
    assert (first, type(second), third) == ([2], InputError, [8])


def test_a_full_queue_refuses():
    results = together(queue_for(Summing(), max_queue=1), *(texts(1, 2) for _ in range(3)))
    assert results[:2] == [[2], [2]] and isinstance(results[2], OverloadedError)


def test_the_rest_of_an_abandoned_request_is_not_run():
    async def run():
        abandoned = asyncio.create_task(queue.run(texts(1, *[500] * 50), 0))
        while not model.runs:
            await asyncio.sleep(0.001)
        abandoned.cancel()
        model.may_run.set()
        return await queue.run(texts(2, 3), 0)

    queue = queue_for(model := Summing())
    model.may_run.clear()
    assert asyncio.run(run()) == [6]
    assert len(model.runs) <= 3
