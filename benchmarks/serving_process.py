"""`ssmrt serve` in its own process, and a light client, for the serving benchmarks."""

import contextlib
import dataclasses
import http.client
import json
import shutil
import subprocess
import sys

import onnx
from prometheus_client.parser import text_string_to_metric_families

from ssmrt.runtime.format.metadata import read_metadata, write_metadata

TIMEOUT = 300
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Rome"]}},
            "required": ["city"],
        },
    },
}
_TEMPLATE = (
    "{% for tool in tools or () %}system: {{ tool.function.name }}\n{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ '\n' }}{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)


class Server:
    def __init__(self, pid, port, output):
        self.pid, self.port, self.output = pid, port, output

    @contextlib.contextmanager
    def send(self, body, path="/v1/completions"):
        """A connection whose request has been sent. Leaving the block hangs up."""
        with self._connect() as connection:
            connection.request("POST", path, json.dumps(body))
            yield connection

    def call(self, path, body=None, method=None):
        """The answer to a request that must succeed. Bodies are JSON, or else bytes."""
        with self._connect() as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method or ("GET" if body is None else "POST"), path, data)
            response = connection.getresponse()
            answer = response.read()
        assert response.status == 200, answer
        return json.loads(answer) if "json" in response.headers["Content-Type"] else answer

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


def with_tool_template(export, folder):
    """A copy of an export in `folder`, with a small chat template that takes tools."""
    shutil.copytree(export, folder, dirs_exist_ok=True)
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    entries = {entry.key: entry.value for entry in model.metadata_props}
    templates = {"chat_template": _TEMPLATE, "tool_chat_template": None}
    language = dataclasses.replace(read_metadata(entries), **templates)
    onnx.helper.set_model_props(model, entries | write_metadata(language))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder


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
