"""SIGHUP, on a real process."""

import asyncio
import gc
import json
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import httpx
import onnx
import onnx.parser

from ssmrt.runtime import Limits
from ssmrt.server import Loading, Settings
from ssmrt.server.reloading.models import ServedModels
from tests.server.harness import FOR_EVER, PATIENCE, launched
from tests.server.toy_models import GRAPHS, HEADER, write_graph, write_scripted


def rewrite_scripted(folder, filler):
    shutil.rmtree(folder, ignore_errors=True)
    return write_scripted(folder, filler=filler)


def write_falling(path):
    """The streaming model "running", but it takes its state away from each output."""
    text = GRAPHS["running"].replace("Add(partial", "Sub(partial")
    onnx.save(onnx.parser.parse_model(f"{HEADER} falling {text}"), path)


def test_a_reload_drops_nothing_and_a_bad_file_changes_nothing(tmp_path):
    text_model = rewrite_scripted(tmp_path / "text", "a")
    with launched(write_graph("running", tmp_path), text_model) as served:
        client, stop = served.client, threading.Event()

        def step(key, **flags):
            response = client.infer("running", [[1]], sequence_id=key, **flags).raise_for_status()
            return response.json()["outputs"][0]["data"][0]

        def keep_asking():
            replies = []
            while not stop.wait(0.01):
                replies.append(client.text("x", max_tokens=4))
            return replies

        assert [step("old", sequence_start=True), step("old")] == [1, 2]
        assert served.reload("text").count("is unchanged") == 2

        with (
            ThreadPoolExecutor(1) as pool,
            client.stream("POST", "/v1/completions", json={**FOR_EVER, "stream": True}) as stream,
        ):
            replies = pool.submit(keep_asking)
            try:
                rewrite_scripted(text_model, "z")
                write_falling(tmp_path / "running.onnx")
                assert served.reload("text").count("was reloaded") == 2
                assert client.text("x", max_tokens=4) == "zzzz"
            finally:
                stop.set()
            assert set(replies.result()) <= {"aaaa", "zzzz"}
            events = (line for line in stream.iter_lines() if line)
            for _, event in zip(range(3000), events, strict=False):
                assert json.loads(event.removeprefix("data: "))["choices"][0]["text"] == "a"

        assert [step("old"), step("new", sequence_start=True), step("new")] == [3, 1, 0]
        assert step("old", sequence_end=True) == 4
        assert [step("old", sequence_start=True), step("old")] == [1, 0]

        (text_model / "model.onnx").write_bytes(b"half a file")
        (tmp_path / "running.onnx").unlink()
        log = served.reload("text")
        assert log.count("the old one serves on") == 2
        assert "truncated" in log and "does not exist" in log
        assert (client.text("x", max_tokens=4), step("new")) == ("zzzz", -1)

        rewrite_scripted(text_model, "y")
        assert "model=text was reloaded" in served.reload("text")
        assert client.text("x", max_tokens=4) == "yyyy"
        assert client.metric("ssmrt_generated_tokens_total") == 4
        assert client.post("/v1/states", json={"name": "kept", "prompt": "x"}).is_success
        rewrite_scripted(text_model, "y")
        assert "model=text was reloaded" in served.reload("text")
        assert client.text("x", max_tokens=4, state="kept") == "yyyy"

        served.process.terminate()
        assert served.process.wait(PATIENCE) == 0
        assert "Traceback" not in served.log.read_text()


def test_an_old_model_lasts_as_long_as_its_requests_and_is_then_freed(tmp_path):
    paths = {"m": rewrite_scripted(tmp_path / "m", "a")}
    served = ServedModels(paths, Loading(device="cpu", limits=Limits(max_sequences=2)), Settings())

    async def until(condition):
        async with asyncio.timeout(PATIENCE):
            while not condition():
                await asyncio.sleep(0.02)

    async def scenario():
        old = weakref.ref(served.service.catalog.generators["m"])
        transport = httpx.ASGITransport(served.app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            endless = asyncio.create_task(client.post("/v1/completions", json=FOR_EVER))
            await until(lambda: old().statistics().running)
            for filler in "yz":
                rewrite_scripted(tmp_path / "m", filler)
                assert (await served.reload(paths)).replaced == ["m"]
            steps = old().statistics().steps
            await until(lambda: old().statistics().steps > steps + 1000)
            endless.cancel()
            del endless
            await until(lambda: old() is None)

    gc.disable()
    try:
        asyncio.run(scenario())
    finally:
        gc.enable()
        served.close()
