"""Replicas on a Ray cluster of two nodes, each with its own network."""

import secrets
import select
import shutil
import subprocess
import sys
import tempfile

import numpy as np
import pytest
import tritonclient.grpc as triton

from tests.server.harness import FOR_EVER, eventually, launched
from tests.server.namespaces import two_hosts
from tests.server.toy_models import write_scripted

RAY_PATIENCE = 300
# Ray would find its own address by looking up the route to a public one.
OWN_ADDRESS = """
import ray._private.services
ray._private.services.node_ip_address_from_perspective = lambda *_: "{}"
"""
# The `ray` command, without the process that asks cloud providers where it runs.
RAY = """
from ray.scripts.scripts import main
from ssmrt.server.replicas.cluster import _without_dashboard_process
with _without_dashboard_process():
    main()
"""


def start_node(host, *options):
    program = OWN_ADDRESS.format(host.address) + RAY
    command = [sys.executable, "-c", program, "start", "--node-ip-address", host.address, *options]
    command += ["--num-cpus=1", "--num-gpus=0", f"--object-store-memory={200 << 20}"]
    with host.entered():
        subprocess.run([*command, "--disable-usage-stats"], check=True, timeout=RAY_PATIENCE)


@pytest.fixture
def cluster(monkeypatch):
    """The head, the other node, and the cluster's address."""
    # Ray's sockets need a shorter path than pytest's folders have.
    with tempfile.TemporaryDirectory() as folder, two_hosts() as (head, worker):
        monkeypatch.setenv("RAY_TMPDIR", folder)
        monkeypatch.setenv("RAY_AUTH_MODE", "token")
        monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        address = f"{head.address}:6379"
        start_node(head, "--head", "--include-dashboard=false")
        start_node(worker, "--address", address)
        yield head, worker, address


@pytest.mark.slow
def test_conversations_a_reload_and_the_loss_and_return_of_a_node(cluster, toys, trained, tmp_path):
    head, worker, address = cluster
    scripted = write_scripted(tmp_path / "scripted")
    arguments = (trained, toys["running"], scripted, "--grpc-port", 0, "--ray", "--replicas", 2)
    with (
        head.entered(),
        launched(
            *arguments, "--ray-address", address, prelude=OWN_ADDRESS.format(head.address)
        ) as served,
        triton.InferenceServerClient(served.process.stdout.readline().split()[-1]) as grpc,
    ):
        client = served.client
        chats = [[{"role": "user", "content": f"def function_{n}(self, name):"}] for n in range(3)]

        def next_turns():
            """The cached tokens of one more turn of each chat. Three never alternate evenly."""
            cached = []
            for messages in chats:
                body = {"model": "mamba2", "messages": messages, "max_tokens": 8, "temperature": 0}
                reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
                messages.append(reply["choices"][0]["message"])
                messages.append({"role": "user", "content": "more"})
                cached.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
            return cached

        def each_replica(metric, **labels):
            return [client.metric(metric, replica=index, **labels) for index in "01"]

        def fillers():
            return {client.text("x", model="scripted", max_tokens=1) for _ in range(4)}

        def reload(filler):
            shutil.rmtree(scripted)
            write_scripted(scripted, filler=filler)
            assert "model=scripted was reloaded" in served.reload("scripted", RAY_PATIENCE)

        def step(key, **flags):
            response = client.infer("running", [[1]], sequence_id=key, **flags)
            return (
                response.json()["outputs"][0]["data"][0]
                if response.is_success
                else -response.status_code
            )

        turns = np.array([next_turns() for _ in range(4)])
        assert not turns[0].any() and (np.diff(turns, axis=0) > 0).all()
        assert min(each_replica("ssmrt_cache_hits_total", model="mamba2")) > 0

        assert [step(key, sequence_start=True) for key in "ab"] == [1, 1]
        x = triton.InferInput("x", [1, 1], "FP32").set_data_from_numpy(np.ones((1, 1), "float32"))
        assert [grpc.infer("running", [x], sequence_id=key).as_numpy("y") for key in "ab"] == [2, 2]

        assert client.complete("", model="scripted").status_code == 400
        eventually(lambda: 'reason="the prompt is empty"' in served.log.read_text())
        reload("y")
        assert fillers() == {"y"} and min(next_turns()) > 0
        (scripted / "model.onnx").write_bytes(b"half a file")
        assert "the old one serves on" in served.reload("scripted", RAY_PATIENCE)
        assert fillers() == {"y"}

        # The node vanishes, so no connection to it is closed or refused.
        body = {**FOR_EVER, "model": "scripted"}
        with client.unread(body) as one, client.unread(body) as other:
            eventually(lambda: each_replica("ssmrt_slots_used") == [1, 1])
            worker.set_cable("down")
            worker.power_off()
            eventually(lambda: client.metric("ssmrt_replica_up") == 1)
            assert fillers() == {"y"} and grpc.is_server_ready()
            assert next_turns().count(0) in (1, 2) and min(next_turns()) > 0
            assert "was lost" not in served.log.read_text()  # Ray has yet to notice
            answered, _, _ = select.select([one, other], [], [], RAY_PATIENCE)
            assert [each.recv(12) for each in answered] == [b"HTTP/1.1 503"]
        assert sorted(step(key) for key in "ab") == [-410, 3]

        reload("z")
        assert fillers() == {"z"}
        worker.set_cable("up")
        start_node(worker, "--address", address)
        eventually(lambda: client.metric("ssmrt_replica_up") == 2, RAY_PATIENCE)
        assert fillers() == {"z"}
        assert min(each_replica("ssmrt_generated_tokens_total", model="scripted")) > 0

        served.process.terminate()
        assert served.process.wait(RAY_PATIENCE) == 0
        assert "Traceback" not in served.log.read_text()
