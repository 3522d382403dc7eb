"""What goes wrong in servers: lost clients, reused slots, split characters, full queues."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from ssmrt.runtime import Chat, Generator, InferenceError, Limits, Sampling
from tests.runtime.engine.test_schemas import ambiguous, matchers
from tests.server.harness import FOR_EVER, eventually, serving


@pytest.fixture(scope="module")
def one_slot(toys):
    limits = Limits(max_sequences=1, max_waiting=1, max_prompt_tokens=1000)
    with serving({"scripted": toys["scripted"]}, limits) as server:
        yield server


def load(server):
    now = server.catalog.generators["scripted"].statistics()
    return now.running, now.waiting


def texts(events):
    return [event["choices"][0]["text"] for event in events[:-1]]


def test_a_repeated_system_prompt_and_an_earlier_turn_are_skipped(trained, trained_server):
    system = {"role": "system", "content": "".join(f"x{i:03} = {i % 7}\n" for i in range(54))[:480]}

    def ask(messages):
        body = {"messages": messages, "max_tokens": 12, "temperature": 0}
        reply = trained_server.post("/v1/chat/completions", json=body).json()
        message = reply["choices"][0]["message"]
        assert (
            message["content"]
            == cold.generate(Chat(messages), Sampling(max_tokens=12, temperature=0)).text
        )
        return (
            message,
            reply["usage"]["prompt_tokens"],
            reply["usage"]["prompt_tokens_details"]["cached_tokens"],
        )

    with Generator(trained, "cpu", 1, limits=Limits(cache_bytes=0)) as cold:
        for question in ("def one():", "class Two:", "import three"):
            messages = [system, {"role": "user", "content": question}]
            answer, prompt_tokens, cached = ask(messages)
        assert cached >= 480
        assert ask([*messages, answer, {"role": "user", "content": "and?"}])[2] >= prompt_tokens
    assert trained_server.metric("ssmrt_cache_hits_total") >= 2


def test_the_prefix_cache_is_divided_by_key_and_by_each_salt(toys):
    prompt = "x" * 40
    with serving({"scripted": toys["scripted"]}, api_key=["a", "b"]) as server:

        def cached(key, **fields):
            server.headers["Authorization"] = f"Bearer {key}"
            usage = server.complete(prompt, max_tokens=1, **fields).json()["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        salts = [{}, {"cache_salt": "1"}, {"cache_salt": "2"}, {"prompt_cache_key": "1"}]
        salts.append({"cache_salt": "1", "prompt_cache_key": "1"})
        for expected in (0, 40):
            assert [cached(key, **salt) for key in "ab" for salt in salts] == [expected] * 10
        with Generator(f"{server.url}/scripted", api_key="a") as remote:
            results = [remote.generate(prompt, Sampling(max_tokens=1), cache_salt=s) for s in "13"]
        assert [result.usage.cached_tokens for result in results] == [40, 0]


def test_the_check_of_a_schema_holds_up_nobody_and_stops_when_its_client_leaves(toy_server):
    def body(schema):
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}

    eventually(lambda: not matchers())
    with toy_server.unread({"prompt": "a", **body(ambiguous(after_a_field=False))}):
        eventually(matchers)
        [slow] = matchers()
        slow.suspend()  # or on a busy machine it would reach its limit meanwhile
        assert toy_server.text("s", **body({"const": 1})) == "1"
    slow.resume()
    seconds = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        while slow.is_running():
            seconds = sum(slow.cpu_times()[:2])
            time.sleep(0.02)
    assert seconds < 1.5  # of CPU time; its own limit would have ended it at 2


def test_nan_fails_its_own_request_and_does_not_stay_in_the_slot(one_slot):
    response = one_slot.complete("x" * 500 + "#")
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert one_slot.text("s") == "ok END!x"
    *before, last = one_slot.events("p")
    assert (texts([*before, last]), last["error"]["type"]) == (["q", "#"], "server_error")
    assert one_slot.text("s") == "ok END!x"


def test_logits_that_are_not_finite_are_an_error_here_and_over_http(toy_server):
    with Generator(f"{toy_server.url}/scripted") as remote:
        for generator in (remote, toy_server.catalog.generators["scripted"]):
            assert generator.logits("ab").shape[0] == 2
            with pytest.raises(InferenceError, match="not finite"):
                generator.logits("a#b")


def test_nan_does_not_reach_the_requests_beside_it(toy_server):
    with toy_server.stream("POST", "/v1/completions", json={**FOR_EVER, "stream": True}) as running:
        lines = filter(None, running.iter_lines())
        next(lines)
        assert toy_server.complete("#").status_code == 500
        assert load(toy_server) == (1, 0)
        assert '"text":"a"' in next(lines)
    eventually(lambda: load(toy_server) == (0, 0))


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot_or_its_place_in_the_queue(one_slot, stream):
    left = one_slot.metric("ssmrt_requests_total", status="499")
    with one_slot.unread({**FOR_EVER, "stream": stream}):
        eventually(lambda: load(one_slot) == (1, 0))
        with one_slot.unread({**FOR_EVER, "stream": stream}):
            eventually(lambda: load(one_slot) == (1, 1))
            full = one_slot.complete("s", stream=stream)
            assert (full.status_code, full.headers["retry-after"]) == (429, "1")
        eventually(lambda: load(one_slot) == (1, 0))
    assert one_slot.text("s") == "ok END!x"
    assert load(one_slot) == (0, 0)
    assert one_slot.metric("ssmrt_requests_total", status="499") == left + 2


def test_a_list_of_prompts_that_is_refused_halfway_leaves_nothing_running(one_slot):
    assert one_slot.complete(["a", "a" * 1001], max_tokens=100_000).status_code == 400
    eventually(lambda: load(one_slot) == (0, 0), patience=10)


def test_a_slow_reader_holds_up_nobody_and_is_dropped_in_the_end(toys):
    flood = {**FOR_EVER, "prompt": "a" * 8000, "stream": True, "echo": True, "logprobs": 20}
    with serving({"scripted": toys["scripted"]}, stall_seconds=0.5, max_logprobs=10**8) as server:
        with server.unread(flood):
            eventually(lambda: load(server) == (1, 0))
            assert server.text("s") == "ok END!x"
            eventually(lambda: load(server) == (0, 0))
        assert server.metric("ssmrt_requests_total", status="499") == 1


def test_a_fault_during_a_stream_does_not_pass_for_its_end(toy_server, monkeypatch):
    monkeypatch.delattr("ssmrt.server.openai_api.choices._finish_reason")
    with pytest.raises(httpx.RemoteProtocolError):
        toy_server.events("s")
    monkeypatch.undo()
    assert toy_server.events("s")[-1] == "[DONE]"


def test_the_start_of_a_stop_string_is_never_sent(toy_server):
    [whole] = toy_server.complete("s", stop="END!").json()["choices"]
    assert (whole["text"], whole["finish_reason"]) == ("ok ", "stop")
    events = toy_server.events("s", stop="END!")
    assert "".join(texts(events)) == "ok "
    assert (events[-2]["choices"][0]["finish_reason"], events[-1]) == ("stop", "[DONE]")


@pytest.mark.parametrize(
    ("prompt", "character"), [("c", "\u8d4b"), ("e", "\U0001f600"), ("n", "\x85")]
)
def test_a_character_that_spans_tokens_arrives_once_and_whole(toy_server, prompt, character):
    assert list(filter(None, texts(toy_server.events(prompt)))) == [character]
    assert toy_server.text(prompt) == character


def test_logprobs_spell_part_of_a_character_as_bytes(toy_server):
    logprobs = toy_server.complete("c", logprobs=0).json()["choices"][0]["logprobs"]
    assert logprobs["tokens"] == [r"bytes:\xe8\xb5", r"bytes:\x8b", "<end>"]
    assert logprobs["text_offset"] == [1, 1, 2]


def test_concurrent_clients_share_steps_and_get_their_solo_replies(trained_server):
    prompts = [f"def {name}(" for name in ("a", "get", "parse_args", "_x", "run", "__eq__")]
    alone = [trained_server.text(prompt, max_tokens=40) for prompt in prompts]
    generator = trained_server.catalog.generators["mamba2"]
    steps = generator.statistics().steps
    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(lambda p: trained_server.text(p, max_tokens=40), prompts)) == alone
    assert generator.statistics().steps - steps < 40 * len(prompts)


def test_more_prompts_than_the_queue_holds_are_not_told_to_retry(toys):
    with serving({"m": toys["scripted"]}, Limits(max_sequences=1, max_waiting=1)) as server:
        response = server.complete(["a"] * 3, max_tokens=100_000)
        assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt")
        eventually(lambda: server.metric("ssmrt_slots_used") == 0)
