"""The key, the limits, and what is logged, counted and traced."""

import gc
import gzip
import json
import logging
import re
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from ssmrt.server.http import gateway
from ssmrt.server.http.bodies import _deeper_than
from ssmrt.server.inference.requests import InferenceRequest
from ssmrt.server.observability.logs import JsonFormatter
from tests.runtime.engine.drafting import set_costs
from tests.server.harness import FOR_EVER, PATIENCE, eventually, serving
from tests.server.toy_models import write_scripted

KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def strict(toys):
    limits = {"max_text_bytes": 2000, "max_json_bytes": 3000, "max_tensor_bytes": 1000}
    with serving(toys, **limits, max_open_requests=2, stall_seconds=1) as server:
        yield server


@pytest.fixture(scope="module")
def picky(tmp_path_factory):
    template = "{{ raise_exception('no talk of ' + messages[0].content) }}"
    folder = write_scripted(tmp_path_factory.mktemp("picky") / "m", chat_template=template)
    with serving({"m": folder}) as server:
        yield server


def raw(server, text):
    with socket.create_connection(server.address, PATIENCE) as connection:
        connection.sendall(text.encode())
        return int(connection.recv(4096).split()[1])


def test_a_health_probe_may_use_head(toy_server):
    for path in ("/health", "/v2/health/live", "/v2/health/ready"):
        response = toy_server.head(path)
        assert (response.status_code, response.content) == (200, b"")
    assert toy_server.head("/v1/completions").status_code == 405


def test_the_key_guards_every_route_but_health(toys):
    with serving({"scripted": toys["scripted"]}, api_key="sesame") as server:
        paths = server.get("/openapi.json", headers=KEY).json()["paths"]
        routes = [(m, re.sub("{.*?}", "scripted", path)) for path in paths for m in paths[path]]
        routes += [("get", "/"), ("get", "/openapi.json"), ("get", "/no/such/route")]
        wrong = [{}, {"Authorization": "Bearer sesam"}, {"Authorization": "Basic sesame"}]
        wrong.append({"Authorization": "Bearer é".encode()})
        for method, path in routes:
            for headers in wrong:
                status = server.request(method, path, headers=headers).status_code
                assert status == (200 if "health" in path else 401), path
            assert server.request(method, path, headers=KEY).status_code != 401
        assert len(routes) > 15
        for key, status in (("sesame", 200), ("sesam", 401)):
            assert server.get("/v1/models", headers={"x-api-key": key}).status_code == status


def test_a_large_body_is_refused_however_it_comes(strict):
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
    assert raw(strict, f"{head}Content-Length: 9999999999\r\n\r\n") == 413
    assert raw(strict, f"{head}Transfer-Encoding: chunked\r\n\r\nfff\r\n{'x' * 0xFFF}\r\n") == 413
    packed = {"content": gzip.compress(b" " * 10**6), "headers": {"Content-Encoding": "gzip"}}
    assert strict.post("/v1/completions", **packed).status_code == 413
    assert "binary" in strict.infer("affine", [[0.123456789] * 3] * 100).json()["error"]
    assert strict.infer("affine", [[0] * 3] * 84).status_code == 413
    assert strict.infer("affine", [[0] * 3] * 50).status_code == 200


def test_a_body_that_stops_arriving_is_given_up_on(strict):
    assert (
        raw(strict, "POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        == 408
    )


def test_a_connection_that_never_finishes_its_head_is_closed(strict):
    with socket.create_connection(strict.address, PATIENCE) as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHo")
        assert connection.recv(1) == b""


def test_a_refused_requests_tensors_are_freed_without_the_garbage_collector(toy_server):
    def alive():
        return sum(isinstance(thing, InferenceRequest) for thing in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        assert toy_server.infer("affine", [[1] * 5000]).status_code == 400
        assert toy_server.infer("running", [[1] * 5000], sequence_id="absent").status_code == 400
        eventually(lambda: alive() == 0, patience=10)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("body", "headers", "status", "words"),
    [
        (b"", {}, 400, "not valid JSON"),
        (b"[1]", {}, 400, "the body"),
        (b'{"prompt": "\xff"}', {}, 400, "not valid JSON"),
        (rb'{"prompt": "\ud800"}', {}, 400, "not valid JSON"),
        (b'{"prompt": "s", "temperature": NaN}', {}, 400, "temperature"),
        (b"[" * 100_000, {}, 400, "nests deeper"),
        (b"{}", {"Content-Encoding": "gzip"}, 400, "not valid gzip"),
        (b"{}", {"Content-Encoding": "br"}, 415, "gzip or deflate"),
    ],
    ids=range(8),
)
def test_a_malformed_body_gets_a_json_error(toy_server, body, headers, status, words):
    response = toy_server.post("/v1/completions", content=body, headers=headers)
    assert response.status_code == status and words in response.json()["error"]["message"]


def depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 0 if isinstance(value, str) else 1 + max(map(depth, inner), default=0)


TRICKY = st.text('[]{}"\\x', max_size=5)


@given(
    st.recursive(
        TRICKY, lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner), max_leaves=8
    )
)
def test_depth_is_measured_exactly_whatever_the_strings_hold(value):
    text = json.dumps([value]).encode()
    assert _deeper_than(text, depth(value)) and not _deeper_than(text, depth(value) + 1)


def test_open_requests_are_bounded_and_health_still_answers(strict):
    with strict.unread(FOR_EVER), strict.unread(FOR_EVER):
        eventually(lambda: strict.catalog.generators["scripted"].statistics().running == 2)
        assert strict.get("/v1/models").status_code == 429
        assert strict.get("/v2/health/ready").status_code == 200
    eventually(lambda: strict.get("/v1/models").status_code == 200)


def test_unknown_routes_answer_in_their_protocols_format(toy_server):
    assert "/openapi.json" in toy_server.get("/v1/embeddings").json()["error"]["message"]
    assert "/openapi.json" in toy_server.post("/v2/repository/models/x/load").json()["error"]
    response = toy_server.get("/v1/completions")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")


def test_logs_have_request_ids_and_none_of_the_clients_text(toy_server, caplog, monkeypatch):
    def fail(prompt, sampling, **options):
        raise RuntimeError(prompt)

    caplog.set_level(logging.INFO, "ssmrt.server")
    mine = toy_server.post(
        "/v1/completions", json={"prompt": "secret s"}, headers={"X-Request-ID": "abc-1"}
    )
    others = [toy_server.get("/secret%0Aline?secret", headers={"X-Request-ID": "a secret"})]
    others.append(toy_server.complete("secret", model="secret"))
    with monkeypatch.context() as patch:
        patch.setattr(toy_server.catalog.generators["scripted"], "submit", fail)
        others.append(toy_server.complete("secret"))
    assert (others[-1].status_code, "secret" in others[-1].text) == (500, False)
    assert toy_server.text("s") == "ok END!x"

    assert mine.headers["x-request-id"] == "abc-1"
    assert "request=abc-1 POST /v1/completions status=200" in caplog.text
    assert "model=scripted prompt_tokens=8 cached_tokens=0 completion_tokens=5" in caplog.text
    assert all(f"request={response.headers['x-request-id']} " in caplog.text for response in others)
    assert "raised RuntimeError" in caplog.text and "secret" not in caplog.text


@pytest.mark.parametrize(
    ("path", "body", "status", "reason"),
    [
        ("/v1/completions", {"prompt": "s", "top_p": 7}, 400, "top_p: input should be less than"),
        ("/v1/completions", {"prompt": "s", "suffix": "secret"}, 400, "the field 'suffix' is not"),
        ("/v1/completions", {"prompt": "s", "model": "a 'secret'" * 20}, 404, "there is no model"),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "secret"}]},
            400,
            "the chat template refused",
        ),
        ("/secret", {}, 404, "not found"),
    ],
)
def test_a_refusal_is_logged_with_its_reason_but_not_the_clients_values(
    picky, caplog, path, body, status, reason
):
    caplog.set_level(logging.INFO, "ssmrt.server")
    request_id = picky.post(path, json=body).headers["x-request-id"]
    eventually(lambda: request_id in caplog.text)
    [record] = [record for record in caplog.records if request_id in record.getMessage()]
    entry = json.loads(JsonFormatter().format(record))
    assert (entry["request"], entry["status"], entry["level"]) == (request_id, status, "info")
    assert entry["reason"].startswith(reason) and f'reason="{reason}' in caplog.text
    assert "secret" not in json.dumps(entry)


def test_metrics_count_tokens_and_their_times(toys):
    with serving({"scripted": toys["scripted"]}) as server:
        server.text("xs")
        server.events("a", max_tokens=3)
        expected = {
            "time_to_first_token_seconds_count": 2,
            "token_latency_seconds_count": 4 + 2,
            "prompt_tokens_total": 3,
            "generated_tokens_total": 8,
            "slots": 8,
            "slots_used": 0,
            "requests_waiting": 0,
        }
        assert {
            name: server.metric(f"ssmrt_{name}", model="scripted") for name in expected
        } == expected
        assert server.metric("ssmrt_requests_total", route="/v1/completions", status="200") == 2


def test_metrics_report_the_share_of_drafts_that_were_accepted(exported, monkeypatch):
    set_costs(monkeypatch)
    with serving({"mamba2": exported("mamba2")}) as server:
        body = {"prompt": "xaay", "max_tokens": 40, "logit_bias": {"97": 100}}
        assert server.post("/v1/completions", json=body).status_code == 200
        drafts, accepted, rate = (
            server.metric(f"ssmrt_{name}", model="mamba2")
            for name in (
                "draft_tokens_total",
                "accepted_draft_tokens_total",
                "draft_acceptance_rate",
            )
        )
    assert 20 < accepted <= drafts and rate == accepted / drafts


def test_a_span_continues_the_callers_trace(toy_server, monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(gateway, "tracer", provider.get_tracer("test"))
    parent = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    toy_server.post("/v1/completions", json={"prompt": "secret s"}, headers=parent)
    eventually(exporter.get_finished_spans)
    [span] = exporter.get_finished_spans()
    assert (span.name, span.context.trace_id) == ("POST /v1/completions", int("ab" * 16, 16))
    assert span.attributes["gen_ai.usage.output_tokens"] == 5
    assert [event.name for event in span.events] == ["first token"]
    assert "secret" not in span.to_json()
