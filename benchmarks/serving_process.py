"""`ssmrt serve` in its own process, and a light client, for the serving benchmarks."""

import contextlib
import http.client
import json
import subprocess
import sys

from prometheus_client.parser import text_string_to_metric_families

TIMEOUT = 300


class Server:
    def __init__(self, pid, port, output):
        self.pid, self.port, self.output = pid, port, output

    @contextlib.contextmanager
    def send(self, body):
        """A connection whose completion request has been sent. Leaving the block hangs up."""
        with self._connect() as connection:
            connection.request("POST", "/v1/completions", json.dumps(body))
            yield connection

    def metrics(self):
        """Each metric's samples, summed."""
        with self._connect() as connection:
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        return {family.name: sum(sample.value for sample in family.samples) for family in families}

    def _connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, TIMEOUT))


def events(response):
    assert response.status == 200, response.read()
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))


@contextlib.contextmanager
def serve(*arguments):
    command = [sys.executable, "-c", "from ssmrt.cli.main import main; main()", "serve"]
    command += [*map(str, arguments), "--port", "0", "--log-level", "warning"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            port = int(process.stdout.readline().rpartition(":")[2])
            yield Server(process.pid, port, process.stdout)
        finally:
            process.terminate()
