"""`ssmrt serve` as a process: starting, refusing to start, and stopping."""

import http.server
import inspect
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
from ssmrt.server import Loading, Settings, serve
from ssmrt.server.catalog import name_models
from tests.server.harness import FOR_EVER, PATIENCE, eventually, launched, serve_command

WITHOUT_EXTRAS = (
    "import sys; sys.modules.update(dict.fromkeys("
    "['torch', 'onnx', 'ray', 'opentelemetry.sdk', 'opentelemetry.exporter']))"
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


def test_a_start_that_fails_prints_one_line(toys):
    arguments = serve_command(toys["scripted"], "--port", "0", "--ray", prelude=WITHOUT_EXTRAS)
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=PATIENCE)
    [line] = done.stderr.splitlines()
    assert done.returncode == 2 and "[ray] extra" in line


def test_a_taken_port_and_a_missing_model_are_named(toys, toy_server, tmp_path):
    with pytest.raises(InputError, match="change --port"):
        serve(toys["affine"], port=toy_server.address[1])
    with pytest.raises(ModelError, match="does not exist"):
        serve([toys["affine"], tmp_path / "absent"], port=0)


def test_models_are_named_after_their_folder_or_file(tmp_path, monkeypatch):
    for name in ("v1.5", "lr=0.1"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "v1.5")
    named = name_models([".", "../lr=0.1/", "a/net.onnx", "other=b/net.onnx"])
    assert list(named) == ["v1.5", "lr=0.1", "net", "other"]
    assert named["other"] == tmp_path / "v1.5/b/net.onnx"
    for models in (["a/net.onnx", "b/net.onnx"], ["a/b=net.onnx"], ["=net.onnx"]):
        with pytest.raises(InputError, match="NAME=PATH"):
            name_models(models)


def test_the_commands_defaults_are_the_librarys():
    given = {name: p.default for name, p in inspect.signature(command).parameters.items()}
    settings, limits = Settings(), Loading().limits
    shared = ("max_queue", "max_batch", "idle_seconds", "drain_seconds")
    assert [given[name] for name in shared] == [getattr(settings, name) for name in shared]
    assert given["max_tensor_mib"] << 20 == settings.max_tensor_bytes
    assert given["max_run_mib"] << 20 == Loading().max_run_bytes
    assert (given["slots"], given["max_queue"]) == (limits.max_sequences, limits.max_waiting)
    assert given["max_prompt_tokens"] == limits.max_prompt_tokens
