"""The lowest version of each dependency that pyproject.toml allows. `make oldest-packages` runs it.

The tests share one environment and run in order. Each adds an extra at exactly its lowest versions,
for which pip may have to raise the packages that came before.
"""

import itertools
import json
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from packaging.requirements import Requirement
from PIL import Image

from ssmrt.runtime import library_path
from tests.conftest import ROOT
from tests.install.environment import Environment
from tests.runtime.test_stored import STORED

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]

MODULE_EXPORT = """
import torch
from ssmrt.export import export

layers = torch.nn.Conv1d(8, 8, 3, groups=8), torch.nn.GELU(), torch.nn.Conv1d(8, 4, 1)
export(torch.nn.Sequential(*layers), (torch.randn(2, 8, 9),), "net.onnx")
"""


def lowest(requirements):
    return [requirement.replace(">=", "==", 1) for requirement in requirements]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """It uses the library that is already built."""
    environment = Environment(tmp_path_factory.mktemp("oldest"))
    environment.variables["SSMRT_LIBRARY"] = library_path()
    environment.run("pip", "install", "--no-compile", *lowest(PROJECT["dependencies"]))
    environment.run("pip", "install", "--no-deps", "-Cwheel.cmake=false", ROOT)
    return environment


@pytest.mark.slow
def test_running_and_serving(environment, exported, upstream):
    prompt, reply = upstream
    assert environment.complete(exported("mamba2"), prompt, len(reply)) == reply
    schema = {"type": "object", "properties": {"a": {"const": 7}}, "required": ["a"]}
    (environment.folder / "schema.json").write_text(
        json.dumps(schema | {"additionalProperties": False})
    )
    model = STORED / "0.2" / "fp32"
    text = environment.run("ssmrt", "generate", model, "a", "--json-schema", "schema.json")
    assert json.loads(text) == {"a": 7}
    for command in (("doctor",), ("inspect", model), ("bench", model, "--prompt", 8)):
        environment.run("ssmrt", *command)


@pytest.mark.slow
def test_tracing(environment, exported, upstream):
    environment.run("pip", "install", "--no-compile", *lowest(EXTRAS["otel"]))
    prompt, reply = upstream
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"}
        assert environment.complete(exported("mamba2"), prompt, len(reply), **variables) == reply
        collector.shutdown()
    assert any(b"/v1/completions" in spans for spans in received)


@pytest.mark.slow
def test_images_and_grpc(environment, exported, upstream):
    environment.run("pip", "install", "--no-compile", *lowest(EXTRAS["media"] + EXTRAS["grpc"]))
    Image.new("RGB", (9, 9), "blue").save(environment.folder / "blue.png")
    labels = environment.run("ssmrt", "run", STORED / "0.2" / "colours.onnx", "-i", "blue.png")
    assert labels.split()[1] == "blue"
    prompt, reply = upstream
    assert environment.complete(exported("mamba2"), prompt, len(reply), "--grpc-port", "0") == reply


@pytest.mark.slow
def test_exporting(environment, main_job):
    environment.run("pip", "install", "--no-compile", *lowest(EXTRAS["export"]))
    main_job(environment)
    environment.run("python", "-c", MODULE_EXPORT)


@pytest.mark.slow
def test_replicas(environment, exported, upstream):
    environment.run("pip", "install", "--no-compile", *lowest(EXTRAS["ray"]))
    prompt, reply = upstream
    assert environment.complete(exported("mamba2"), prompt, len(reply), "--ray") == reply


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_no_extra_brings_a_second_onnxruntime(machine):
    """The two wheels install the same files."""
    platform = {"platform_machine": machine, "sys_platform": "linux"}
    every = map(Requirement, itertools.chain(PROJECT["dependencies"], *EXTRAS.values()))
    names = {each.name for each in every if not each.marker or each.marker.evaluate(platform)}
    assert len(names & {"onnxruntime", "onnxruntime-gpu"}) == 1
