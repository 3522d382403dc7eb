"""Scale-out: the placement rules alone, then two real replicas on a local Ray."""

import ipaddress
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from ssmrt.server.http.errors import HttpError
from ssmrt.server.replicas.placement import Placement
from ssmrt.server.replicas.prefixes import Prompted, response_prefix
from tests.server.harness import FOR_EVER, eventually, launched, serve_command
from tests.server.toy_models import write_graph

RAY_PATIENCE = 300


def test_requests_go_to_the_least_busy_replica_that_is_up():
    placement = Placement(3, idle_seconds=60)
    assert [placement.any_member().index for _ in range(4)] == [0, 1, 2, 0]
    placement.members[1].open_requests = 1
    placement.lose(placement.members[2])
    assert [placement.any_member().index for _ in range(2)] == [0, 0]
    for member in placement.members[:2]:
        placement.lose(member)
    with pytest.raises(HttpError, match="no replica"):
        placement.any_member()


def test_a_sequence_does_not_follow_its_replicas_replacement():
    placement = Placement(2, idle_seconds=60)
    member = placement.members[1]
    placement.keep("s", member)
    assert placement.home_of("s", start=False) is placement.home_of("s", start=True) is member
    placement.lose(member)
    member.up = True
    with pytest.raises(HttpError, match="lost with its replica"):
        placement.home_of("s", start=False)
    assert placement.home_of("s", start=True) is None


def test_idle_sequences_are_forgotten():
    placement = Placement(1, idle_seconds=0.01)
    placement.keep("s", placement.members[0])
    eventually(lambda: placement.home_of("s", start=False) is None)


def chat(*texts, system="Be brief.", **fields):
    messages = [{"role": "user", "content": text} for text in texts]
    return {"messages": [{"role": "system", "content": system}, *messages], **fields}


def place(placement, body, client=0):
    prefixes = Prompted.model_validate_json(json.dumps(body)).prefixes("/", client)
    return placement.member_for(prefixes).index


DOCUMENT = "".join(map(str, range(500)))
MARKED = [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]


@pytest.mark.parametrize(
    ("first", "second", "follows"),
    [
        (chat("Hi"), chat("Hi", DOCUMENT, "And?"), True),
        (chat(MARKED), chat("Hi", "Hello", MARKED), True),
        ({"input": "Hi"}, {"input": chat("Hi", "Hello")["messages"][1:]}, True),
        ({"prompt": chat("Hi")}, {"prompt": chat("Hi", "Hello")}, True),
        (chat("Who?", system=DOCUMENT), chat("Why?", system=DOCUMENT), True),
        ({"prompt": DOCUMENT + "Who?"}, {"prompt": DOCUMENT + "Why?" * 99}, True),
        ({"prompt": [*range(99)]}, {"prompt": [*range(150)]}, True),
        (chat("Hi"), chat("Ho"), False),
        (chat("Hi"), chat("Hi"), False),
        (chat("Hi"), chat("Hi", "Hello", cache_salt="mine"), False),
        (chat("Hi"), chat("Hi", "Hello", model="other"), False),
        ({"prompt": "a" + DOCUMENT}, {"prompt": "b" + DOCUMENT}, False),
        ({"prompt": {}}, {"messages": [{}, 7, None]}, False),
    ],
    ids=range(13),
)
def test_a_prompt_follows_a_prefix_that_is_worth_it(first, second, follows):
    placement = Placement(3, idle_seconds=60)
    assert (place(placement, first) == place(placement, second)) == follows


def test_a_response_is_continued_where_it_was_made():
    placement = Placement(3, idle_seconds=60)
    placement.remember([response_prefix("resp_1", 0)], placement.members[2])
    body = {"previous_response_id": "resp_1", "input": "And?"}
    assert [place(placement, body), place(placement, body, client=1)] == [2, 0]


def test_a_conversation_stays_through_more_load_than_a_shared_system_prompt_does():
    placement = Placement(2, idle_seconds=60)
    home = placement.members[place(placement, chat("1", system=DOCUMENT))]
    home.open_requests = 5
    assert place(placement, chat("other", system=DOCUMENT)) != home.index
    assert place(placement, chat("1", "2", system=DOCUMENT), client=1) != home.index
    assert place(placement, chat("1", "2", system=DOCUMENT)) == home.index
    home.open_requests = 50
    moved = place(placement, chat("1", "2", "3", system=DOCUMENT))
    home.open_requests = 0
    assert place(placement, chat("1", "2", "3", "4", system=DOCUMENT)) == moved != home.index


def test_a_conversation_leaves_a_replica_that_is_silent_or_was_replaced():
    placement = Placement(2, idle_seconds=60)
    first, second = placement.members
    assert place(placement, chat("1")) == 0
    first.heard -= 10
    assert [place(placement, chat("1", "2")), placement.any_member().index] == [1, 1]
    first.heard += 10
    placement.lose(second)
    second.up, second.open_requests = True, 1
    assert place(placement, chat("1", "2", "3")) == 0


@pytest.mark.slow
def test_two_replicas_and_the_loss_of_one(toys):
    arguments = (
        toys["scripted"],
        toys["running"],
        "--ray",
        "--replicas",
        "2",
        "--api-key",
        "k",
        "--api-key",
        "other",
    )
    with launched(*arguments) as served:
        client, family = served.client, psutil.Process(served.process.pid).children(recursive=True)
        assert client.get("/v1/models").status_code == 401
        client.headers["Authorization"] = "Bearer k"

        def step(key, **flags):
            response = client.infer("running", [[1]], sequence_id=key, **flags)
            return (
                response.json()["outputs"][0]["data"][0]
                if response.is_success
                else -response.status_code
            )

        def each_replica(metric):
            return [client.metric(metric, replica=index) for index in "01"]

        for process in filter(psutil.Process.is_running, family):
            listening = [c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"]
            addresses = (ipaddress.ip_address(ip.removeprefix("::ffff:")) for ip in listening)
            assert all(address.is_loopback for address in addresses), process.cmdline()

        assert [client.text("s") for _ in range(4)] == ["ok END!x"] * 4
        assert each_replica("ssmrt_generated_tokens_total") == [10, 10]
        assert client.metric("ssmrt_requests_total", route="/v1/completions") == 4
        assert "".join(e["choices"][0]["text"] for e in client.events("s")[:-1]) == "ok END!x"
        assert client.complete("").status_code == 400
        assert "playground" in client.get("/").text

        for stream in (False, True):
            with client.unread({**FOR_EVER, "stream": stream}):
                eventually(lambda: client.metric("ssmrt_slots_used") == 1)
            eventually(lambda: client.metric("ssmrt_slots_used") == 0, patience=20)

        keys = "abcd"
        assert [step(key, sequence_start=True) for key in keys] == [1] * 4
        assert [step(key) for key in "aaabcd"] == [2, 3, 4, 2, 2, 2]
        assert each_replica("ssmrt_sequences") == [2, 2]
        assert [step(key, sequence_start=True) for key in keys] == [-409] * 4
        client.headers["Authorization"] = "Bearer other"
        assert [step(key) for key in keys] == [-400] * 4
        client.headers["Authorization"] = "Bearer k"

        replicas = [p for p in family if p.is_running() and "ServeReplica" in " ".join(p.cmdline())]
        assert len(replicas) == 2
        replicas[0].kill()
        assert [client.text("s") for _ in range(4)] == ["ok END!x"] * 4
        assert client.get("/v2/health/ready").status_code == 200
        after = [step(key) for key in keys]
        assert after in ([5, -410, 3, -410], [-410, 3, -410, 3])
        lost = keys[after.index(-410)]
        assert (step(lost, sequence_start=True), step(lost)) == (1, 2)

        eventually(lambda: each_replica("ssmrt_replica_up") == [1, 1], RAY_PATIENCE)
        assert [client.text("s") for _ in range(4)] == ["ok END!x"] * 4
        assert min(each_replica("ssmrt_generated_tokens_total")) >= 10

        family = psutil.Process(served.process.pid).children(recursive=True)
        served.process.terminate()
        assert served.process.wait(RAY_PATIENCE) == 0
        assert "Traceback" not in served.log.read_text()
        eventually(lambda: not any(p.is_running() and p.status() != "zombie" for p in family))


@pytest.mark.slow
def test_a_fatal_request_is_not_sent_on_and_a_replacement_serves_no_other_model(toys, tmp_path):
    path = write_graph("affine", tmp_path)
    with launched(toys["scripted"], path, "--ray", "--replicas", "2") as served:
        client, family = served.client, psutil.Process(served.process.pid).children(recursive=True)
        replicas = [p for p in family if p.is_running() and "ServeReplica" in " ".join(p.cmdline())]

        def outputs():
            replies = [client.infer("affine", [[1, 2, 3]]).raise_for_status() for _ in range(4)]
            return [reply.json()["outputs"][0]["data"] for reply in replies]

        shutil.copy(toys["timeline"], path)
        with ThreadPoolExecutor(1) as pool:
            fatal = pool.submit(client.post, "/v1/completions", json=FOR_EVER)
            eventually(lambda: client.metric("ssmrt_generated_tokens_total") > 2000)
            [busy] = [i for i in "01" if client.metric("ssmrt_slots_used", replica=i)]
            next(p for p in replicas if f"-{busy}:ssmrt" in " ".join(p.cmdline())).kill()
            response = fatal.result()
        assert (response.status_code, response.headers["x-should-retry"]) == (503, "false")
        eventually(lambda: "put the old files back" in served.log.read_text(), RAY_PATIENCE)
        assert (client.metric("ssmrt_replica_up"), client.metric("ssmrt_slots_used")) == (1, 0)
        assert outputs() == [[3, 5, 7]] * 4

        write_graph("affine", tmp_path)
        eventually(lambda: client.metric("ssmrt_replica_up") == 2, RAY_PATIENCE)
        assert outputs() == [[3, 5, 7]] * 4


@pytest.mark.slow
def test_a_replica_that_cannot_load_says_why_in_one_line(toys):
    arguments = serve_command(toys["affine"], "--port", "0", "--ray", "--device", "abacus")
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=RAY_PATIENCE)
    assert done.returncode == 2
    assert done.stderr.startswith("error: there is no device") and done.stderr.count("\n") == 1
