"""Dynamic batching. Requests made in one turn of the event loop are all waiting at the next run."""

import asyncio

import numpy as np
import onnx
import onnx.parser
import pytest

from ssmrt.runtime import InputError, OverloadedError, Session
from ssmrt.runtime.format.conditions import Condition, Operation, Size
from ssmrt.server import Settings
from ssmrt.server.inference.graphs import Graph
from ssmrt.server.inference.requests import RequestParameters
from tests.server.toy_models import write_graph

BATCH = Size("x", 0, "batch")
RANDOM = np.random.default_rng(0)


@pytest.fixture
def graph(toys):
    return lambda name, **settings: Graph(
        name, Session(toys[name], "cpu", 1), Settings(**settings), packed=False
    )


async def together(graph, feeds, parameters=None):
    parameters = parameters or [{}] * len(feeds)
    calls = [
        graph.infer(f, [], RequestParameters(**p)) for f, p in zip(feeds, parameters, strict=True)
    ]
    return await asyncio.gather(*calls, return_exceptions=True)


def rows(*counts):
    return [{"x": RANDOM.normal(size=(count, 3)).astype(np.float32)} for count in counts]


def test_waiting_requests_share_runs_up_to_the_batch_limit(graph):
    affine, feeds = graph("affine", max_batch=6), rows(1, 2, 7, 3, 2, 0)
    for given, result in zip(feeds, asyncio.run(together(affine, feeds)), strict=True):
        np.testing.assert_allclose(result["y"], 2 * given["x"] + 1, rtol=1e-6)
    assert (affine.batcher.requests, affine.batcher.runs) == (6, 4)  # 1+2+3, 7, 2 and 0


def test_a_file_that_does_not_show_independent_rows_is_batched_only_on_request(graph, caplog):
    timeline, feeds = graph("timeline"), rows(4, 2, 3)
    for given, result in zip(feeds, asyncio.run(together(timeline, feeds)), strict=True):
        np.testing.assert_allclose(result["y"], given["x"].cumsum(0), rtol=1e-6)
    assert timeline.batcher.runs == 3
    vouched_for = graph("pairs", max_batch=16)
    asyncio.run(together(vouched_for, feeds))
    assert vouched_for.batcher.runs == 1 and "because of --max-batch" in caplog.text


@pytest.mark.parametrize(
    ("test", "failures", "runs"),
    [
        (Operation("<=", (2, BATCH)), [True, False, True, False], 3),
        (Operation("<=", (BATCH, 3)), [False] * 4, 2),
    ],
)
def test_a_condition_on_the_batch_judges_each_request_alone(tmp_path, test, failures, runs):
    path = write_graph("affine", tmp_path, (Condition("a bound on batch", "a test", test),))
    affine = Graph("affine", Session(path, "cpu", 1), Settings(), packed=False)
    results = asyncio.run(together(affine, rows(1, 2, 1, 2)))
    assert [isinstance(result, InputError) for result in results] == failures
    assert affine.batcher.runs == runs


def test_a_request_that_fails_in_a_batch_fails_alone(graph):
    lookup, feeds = graph("lookup"), [{"ids": np.array(ids)} for ids in ([1, 2], [99], [3])]
    first, bad, last = asyncio.run(together(lookup, feeds))
    assert (first["y"].tolist(), last["y"].tolist()) == ([10, 20], [30])
    assert isinstance(bad, InputError)


def test_sequences_are_batched_with_each_other_and_ordered_within_themselves(graph):
    running = graph("running")
    steps = [(key, turn) for turn in range(3) for key in (1, 2, 3, 4)]
    feeds = [{"x": np.full((1, 2), key, np.float32)} for key, _ in steps]
    parameters = [{"sequence_id": key, "sequence_start": turn == 0} for key, turn in steps]
    results = asyncio.run(together(running, feeds, parameters))
    assert [r["y"][0, -1] for r in results] == [2 * key * (turn + 1) for key, turn in steps]
    assert running.batcher.runs == 3


def test_a_full_queue_refuses_and_a_client_that_leaves_is_not_run(graph):
    affine = graph("affine", max_queue=1, max_batch=1)

    async def scenario():
        tasks = [asyncio.create_task(affine.batcher.run(f, ["y"])) for f in rows(1, 1, 1)]
        await asyncio.sleep(0)
        tasks[1].cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    kinds = [type(outcome) for outcome in asyncio.run(scenario())]
    assert kinds == [dict, asyncio.CancelledError, OverloadedError]
    assert affine.batcher.runs == 1


@pytest.fixture
def attention(tmp_path):
    """Its one node would take hours on a million tokens."""
    path = tmp_path / "attention.onnx"
    model = """<ir_version: 10, opset_import: ["" : 21, "ai.ssmrt" : 1]>
        attention (float[1, length, 1, 4] x) => (float[1, length, 1, 4] y) {
            y = ai.ssmrt.Attention(x, x, x)
        }"""
    onnx.save(onnx.parser.parse_model(model), path)
    settings = Settings(api_key=["a", "b"], max_blocking_seconds=0.1)
    graph = Graph("attention", Session(path, "cpu", 1), settings, packed=False)
    return lambda length, client: asyncio.create_task(
        graph.infer({"x": np.ones((1, length, 1, 4), np.float32)}, [], RequestParameters(), client)
    )


def test_a_run_stops_when_its_client_leaves(attention):
    async def scenario():
        endless = attention(1_000_000, client=0)
        await asyncio.sleep(0.1)
        endless.cancel()
        return await attention(3, client=0)

    np.testing.assert_allclose(asyncio.run(scenario())["y"], 1, rtol=1e-6)


def test_a_run_that_keeps_another_client_waiting_is_stopped(attention):
    async def scenario():
        tasks = attention(1_000_000, client=0), attention(3, client=1)
        return await asyncio.gather(*tasks, return_exceptions=True)

    refusal, result = asyncio.run(scenario())
    assert "kept another client waiting" in str(refusal)
    np.testing.assert_allclose(result["y"], 1, rtol=1e-6)
