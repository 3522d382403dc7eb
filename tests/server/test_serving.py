"""`ssmrt serve` as a process: starting, refusing to start, and stopping."""

import http.server
import inspect
import json
import os
import signal
import socket
import subprocess
import threading

import httpx
import psutil
import pytest

from ssmrt.cli.serve import command
from ssmrt.runtime import InputError, ModelError
from ssmrt.server import Loading, SamplingDefaults, Settings, serve
from ssmrt.server.catalog import name_sources
from tests.server.harness import FOR_EVER, PATIENCE, eventually, launched, serve_command, serving

WITHOUT_EXTRAS = (
    "import sys; sys.modules.update(dict.fromkeys("
    "['torch', 'onnx', 'ray', 'grpc', 'opentelemetry.sdk', 'opentelemetry.exporter']))"
)


def refuses_connections(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) != 0


@pytest.fixture
def collector():
    """The URL of a stand-in OTLP collector, and the bodies that it gets."""
    bodies = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        yield {**os.environ, "OTEL_EXPORTER_OTLP_ENDPOINT": url, "no_proxy": "127.0.0.1"}, bodies
        server.shutdown()


def test_sigterm_lets_requests_finish_with_no_extras_installed(toys, collector):
    with launched(
        toys["scripted"], toys["affine"], prelude=WITHOUT_EXTRAS, env=collector[0]
    ) as served:
        client, process = served.client, served.process
        listening = [
            c.laddr for c in psutil.Process(process.pid).net_connections() if c.status == "LISTEN"
        ]
        assert listening == [("127.0.0.1", client.address[1])]
        assert client.infer("affine", [[1, 2, 3]]).is_success

        body = {**FOR_EVER, "max_tokens": 2000, "stream": True}
        with client.stream("POST", "/v1/completions", json=body) as response:
            process.send_signal(signal.SIGTERM)
            eventually(lambda: refuses_connections(client.address))
            events = list(filter(None, response.iter_lines()))
        assert (len(events), events[-1]) == (2001, "data: [DONE]")
        assert process.wait(PATIENCE) == 0
        log = served.log.read_text()
    assert "install ssmrt[otel]" in log and "Traceback" not in log


def test_draining_has_a_deadline_and_spans_are_flushed(toys, collector):
    with launched(toys["scripted"], "--drain-seconds", "0.2", env=collector[0]) as served:
        with served.client.stream(
            "POST", "/v1/completions", json={**FOR_EVER, "stream": True}
        ) as response:
            served.process.send_signal(signal.SIGINT)
            with pytest.raises(httpx.TransportError):
                response.read()
        assert served.process.wait(PATIENCE) == 0
        assert "ERROR" not in served.log.read_text()
    assert b"POST /v1/completions" in b"".join(collector[1])


def test_a_second_ctrl_c_ends_the_drain(toys):
    with launched(toys["scripted"], "--drain-seconds", "600") as served:
        with served.client.unread(FOR_EVER):
            eventually(lambda: served.client.metric("ssmrt_slots_used") == 1)
            served.process.send_signal(signal.SIGINT)
            eventually(lambda: refuses_connections(served.client.address))
            served.process.send_signal(signal.SIGINT)
            assert served.process.wait(PATIENCE) == 0
        assert "ERROR" not in served.log.read_text()


@pytest.mark.parametrize(("option", "extra"), [("--ray", "ray"), ("--grpc-port=0", "grpc")])
def test_a_start_that_fails_prints_one_line(toys, option, extra):
    arguments = serve_command(toys["scripted"], "--port", "0", option, prelude=WITHOUT_EXTRAS)
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=PATIENCE)
    [line] = done.stderr.splitlines()
    assert done.returncode == 2 and f"[{extra}] extra" in line


def test_a_server_configured_by_a_file_logs_json(toys, tmp_path):
    config = tmp_path / "ssmrt.toml"
    config.write_text(f'models = ["m={toys["scripted"]}"]\nlog-format = "json"\n')
    with launched("--config", config, env=os.environ | {"SSMRT_DEFAULT_MAX_TOKENS": "3"}) as served:
        body = {"messages": [{"role": "user", "content": "a"}]}
        reply = served.client.post("/v1/chat/completions", json=body).json()
        assert reply["choices"][0]["message"]["content"] == "aaa"
        served.process.terminate()
        served.process.wait(PATIENCE)
        *_, request, stopping = map(json.loads, served.log.read_text().splitlines())
    expected = {"route": "/v1/chat/completions", "status": 200, "completion_tokens": 3}
    assert expected.items() <= request.items()
    assert stopping["message"].startswith("stopping")


def test_default_sampling_applies_only_where_a_request_is_silent(trained, upstream):
    prompt, greedy = (bytes(upstream[k].tolist()).decode() for k in ("prompt_ids", "greedy_ids"))
    with serving({"m": trained}, sampling=SamplingDefaults(top_k=1)) as server:
        assert server.text(prompt, max_tokens=48, temperature=3, seed=1) == greedy
        assert server.text(prompt, max_tokens=48, temperature=3, seed=1, top_k=0) != greedy
    with pytest.raises(InputError, match="top_p must be"):
        SamplingDefaults(top_p=2)


def test_a_taken_port_and_a_missing_model_are_named(toys, toy_server, tmp_path):
    with pytest.raises(InputError, match="change --port"):
        serve(toys["affine"], port=toy_server.address[1])
    with pytest.raises(InputError, match="change --grpc-port"):
        serve(toys["affine"], port=0, grpc_port=toy_server.address[1])
    with pytest.raises(ModelError, match="does not exist"):
        serve([toys["affine"], tmp_path / "absent"], port=0)


def test_models_are_named_after_their_folder_or_file(tmp_path, monkeypatch):
    for name in ("v1.5", "lr=0.1"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "v1.5")
    named = name_sources([".", "../lr=0.1/", "a/net.onnx", "other=b/net.onnx", "org/Chat-0.5B"])
    assert list(named) == ["v1.5", "lr=0.1", "net", "other", "Chat-0.5B"]
    assert named["other"] == str(tmp_path / "v1.5/b/net.onnx")
    assert named["Chat-0.5B"] == "org/Chat-0.5B"
    for models in (["a/net.onnx", "b/net.onnx"], ["a/b=net.onnx"], ["=net.onnx"]):
        with pytest.raises(InputError, match="NAME=PATH"):
            name_sources(models)


def test_the_commands_defaults_are_the_librarys():
    given = {name: p.default for name, p in inspect.signature(command).parameters.items()}
    settings, limits = Settings(), Loading().limits
    shared = ("max_queue", "max_batch", "idle_seconds", "drain_seconds")
    assert [given[name] for name in shared] == [getattr(settings, name) for name in shared]
    assert given["default_max_tokens"] == settings.default_reply_tokens
    assert given["max_tensor_mib"] << 20 == settings.max_tensor_bytes
    assert given["max_run_mib"] << 20 == Loading().max_run_bytes
    assert (given["slots"], given["max_queue"]) == (limits.max_sequences, limits.max_waiting)
    assert given["max_prompt_tokens"] == limits.max_prompt_tokens
