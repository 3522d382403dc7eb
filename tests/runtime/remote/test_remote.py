"""`Session` and `Generator` on a URL do what they do on a folder."""

import math

import numpy as np
import pytest

from ssmrt.runtime import (
    Chat,
    DeviceError,
    Generator,
    InferenceError,
    InputError,
    Limits,
    ModelError,
    OverloadedError,
    Sampling,
    Session,
)
from ssmrt.server.http.listener import bind
from tests.server.harness import eventually, serving
from tests.server.toy_models import with_chat_template, write_graph, write_scripted

ENDLESS = Sampling(max_tokens=None, temperature=0)
NO_CACHE = Limits(max_sequences=2, max_waiting=1, cache_bytes=0)


@pytest.fixture(scope="module")
def paths(exported, tmp_path_factory):
    folder = tmp_path_factory.mktemp("remote")
    return {
        "mamba2": with_chat_template(exported("mamba2"), folder / "mamba2"),
        "toy é?": write_scripted(folder / "scripted"),
        **{name: write_graph(name, folder) for name in ("kinds", "running", "lookup")},
    }


@pytest.fixture(scope="module")
def server(paths):
    with serving(paths, NO_CACHE, api_key="sesame", max_tensor_bytes=1 << 20) as server:
        yield server


@pytest.fixture
def url(server, monkeypatch):
    monkeypatch.setenv("SSMRT_API_KEY", "sesame")
    return lambda name="toy%20%C3%A9%3F": f"{server.url}/{name}"


def running(server):
    return server.catalog.generators["toy é?"].statistics().running


def test_a_session_has_the_same_specs_and_results(paths, url):
    feeds = {"words": ["é", ""], "flags": [True, False], "halves": [1.5, math.inf]}
    feeds |= {"counts": [1, 2], "scalar": 2.0}
    with Session(url("kinds")) as remote, Session(paths["kinds"], "cpu", 1) as local:
        assert (remote.inputs, remote.outputs, remote.device) == (
            local.inputs,
            local.outputs,
            "cpu",
        )
        np.testing.assert_equal(remote.run(feeds), local.run(feeds))
        assert list(remote.run(feeds, ["flags2"])) == ["flags2"]
    with pytest.raises(InputError, match="closed"):
        remote.run(feeds)


def test_a_stream_carries_its_state(url):
    with Session(url("running")) as session, session.stream() as stream:
        pieces = [stream.run({"x": piece})["y"].tolist() for piece in ([[1, 2]], [[3]])]
    assert pieces == [[[1, 3]], [[6]]]


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("def é", {"temperature": 0, "stop": ["("], "logprobs": 2, "prompt_logprobs": 1}),
        (np.array([100, 101]), {"temperature": np.float32(2), "seed": np.int64(5), "n": 2}),
        ([100], {"temperature": 0, "logit_bias": {np.int64(32): -math.inf, 101: 3}}),
        (Chat([{"role": "user", "content": "x"}]), {"seed": 1, "json_schema": {"type": "boolean"}}),
    ],
)
def test_a_generator_gives_the_same_result(server, url, prompt, options):
    sampling, local = Sampling(max_tokens=10, **options), server.catalog.generators["mamba2"]
    with Generator(url("mamba2")) as remote:
        assert remote.generate(prompt, sampling) == local.generate(prompt, sampling)
        np.testing.assert_array_equal(remote.logits(prompt), local.logits(prompt))


def test_a_list_longer_than_the_servers_queue_is_worked_through(url):
    with Generator(url()) as remote:
        results = remote.generate(["a"] * 8, Sampling(max_tokens=100, temperature=0))
    assert [result.text for result in results] == ["a" * 100] * 8


def test_cancelling_and_closing_free_the_servers_slots(server, url):
    with Generator(url()) as remote:
        first, second = remote.submit("a", ENDLESS), remote.submit("a", ENDLESS)
        eventually(lambda: running(server) == 2)
        queued = remote.submit("a", ENDLESS)
        with pytest.raises(OverloadedError):
            remote.submit("a", ENDLESS)
        for request in (queued, first):
            request.cancel()
            assert request.result().finish_reason == "cancelled"
        eventually(lambda: running(server) == 1)
        del second
        eventually(lambda: running(server) == 0)
        _last = remote.submit("a", ENDLESS)
        eventually(lambda: running(server) == 1)
    eventually(lambda: running(server) == 0)


def test_the_servers_errors_arrive_as_the_runtimes_own(url):
    with Generator(url()) as remote:
        for prompt, words in (
            ([999], "outside the vocabulary"),
            ("\ud800", "Unicode"),
            ([1.5], "ids"),
        ):
            with pytest.raises(InputError, match=words):
                remote.generate(prompt)
        with pytest.raises(InputError, match="over the limit"):
            remote.logits("a" * 2000)
        with pytest.raises(InferenceError, match="finite"):
            remote.generate("p", Sampling(temperature=0))
    with Session(url("lookup")) as session, pytest.raises(InputError, match="cannot run"):
        session.run({"ids": [99]})
    with pytest.raises(ModelError, match="there is no model"):
        Session(url("absent"))
    with pytest.raises(ModelError, match="not a language model"):
        Generator(url("lookup"))
    with pytest.raises(InputError, match="API key"):
        Session(url("lookup"), api_key="wrong")
    with pytest.raises(InputError, match="host:port/name"):
        Session(url(""))


def test_a_server_that_is_absent_or_goes_away_is_an_error(paths):
    with bind("127.0.0.1", 0) as silent, pytest.raises(DeviceError, match="no answer"):
        Session(f"http://127.0.0.1:{silent.getsockname()[1]}/m")
    with serving({"m": paths["toy é?"]}) as server:
        remote = Generator(f"{server.url}/m")
        request = remote.submit("a", ENDLESS)
    with remote, pytest.raises(InferenceError, match="broke during the reply"):
        request.result()
