"""Real servers on loopback for the tests: on a thread, or as the `ssmrt serve` process."""

import contextlib
import json
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from ssmrt.runtime import Limits
from ssmrt.server import Catalog, Loading, Settings, create_app
from ssmrt.server.http.listener import Listener, address_of, bind
from ssmrt.server.inference.grpc import grpc_listener

PATIENCE = 60  # seconds; reached only when a test is failing
FOR_EVER = {"prompt": "a", "max_tokens": 1_000_000, "temperature": 0}


class Client(httpx.Client):
    def __init__(self, url):
        super().__init__(base_url=url, timeout=PATIENCE, trust_env=False, verify=False)
        self.url, self.address = url, (self.base_url.host, self.base_url.port)

    def complete(self, prompt, **fields):
        return self.post("/v1/completions", json={"prompt": prompt, "temperature": 0, **fields})

    def text(self, prompt, **fields):
        return strict_json(self.complete(prompt, **fields).raise_for_status().text)["choices"][0][
            "text"
        ]

    def events(self, prompt, **fields):
        """The parsed events of a streamed completion; "[DONE]" stays a string."""
        body = self.complete(prompt, stream=True, **fields).raise_for_status().content.decode()
        lines = [line.removeprefix("data: ") for line in body.splitlines() if line]
        return [line if line == "[DONE]" else strict_json(line) for line in lines]

    def infer(self, model, x, **parameters):
        shape = [len(x), len(x[0])]
        tensor = {"name": "x", "datatype": "FP32", "shape": shape, "data": x}
        body = {"inputs": [tensor], "parameters": parameters}
        return self.post(f"/v2/models/{model}/infer", json=body)

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics").raise_for_status().text)
        samples = [s for family in families for s in family.samples if s.name == name]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def unread(self, body, path="/v1/completions"):
        """A socket that has sent a request and reads nothing."""
        content = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n"
        head += f"Authorization: {self.headers.get('Authorization', 'none')}\r\n\r\n"
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(PATIENCE)
        connection.connect(self.address)
        connection.sendall(head.encode() + content)
        return connection


def strict_json(text):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(text, parse_constant=refuse)


def eventually(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02 if patience <= PATIENCE else 0.5)


@contextlib.contextmanager
def serving(models, limits=None, grpc=False, **settings):
    """A client of a server on a thread of this process. Its `catalog` is the server's."""
    settings, urls = Settings(**settings), queue.Queue()
    loading = Loading(device="cpu", threads=1, limits=limits or Limits(max_sequences=8))
    with Catalog.load(models, loading) as catalog, bind("127.0.0.1", 0) as bound:
        app, companions, grpc_address = create_app(catalog, settings), [], None
        if grpc:
            grpc_address = address_of(reserved := bind("127.0.0.1", 0))
            companions.append(grpc_listener()(app, reserved, settings))
        listener = Listener(app, bound, settings, urls.put, companions)
        thread = threading.Thread(target=listener.run_until_stopped, daemon=True)
        thread.start()
        try:
            with Client(urls.get(timeout=PATIENCE)) as client:
                client.catalog, client.grpc_address = catalog, grpc_address
                yield client
        finally:
            listener.should_exit = listener.force_exit = True
            thread.join(PATIENCE)


@dataclass
class Launched:
    process: subprocess.Popen
    client: Client
    log: Path

    def reload(self, last_model, patience=PATIENCE):
        """Sends SIGHUP, and returns what is logged until `last_model` has been dealt with."""
        start = len(self.log.read_text())
        self.process.send_signal(signal.SIGHUP)
        endings = [f"model={last_model} {word}" for word in ("was", "is unch")] + ["nothing was"]
        eventually(lambda: any(end in self.log.read_text()[start:] for end in endings), patience)
        return self.log.read_text()[start:]


def serve_command(*arguments, prelude=""):
    program = f"{prelude}\nfrom ssmrt.cli.main import main\nmain()"
    return [sys.executable, "-c", program, "serve", *map(str, arguments)]


@contextlib.contextmanager
def launched(*arguments, prelude="", env=None):
    """`ssmrt serve` on a free port."""
    command = serve_command(*arguments, "--port", "0", "--threads", "1", prelude=prelude)
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, env=env
        ) as process,
    ):
        try:
            line = next((line for line in process.stdout if line.startswith("Serving ")), None)
            assert line, Path(log.name).read_text()
            with Client(line.split()[-1]) as client:
                yield Launched(process, client, Path(log.name))
        finally:
            process.terminate()
            try:
                process.wait(PATIENCE)
            finally:
                process.kill()
