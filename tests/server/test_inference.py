"""The Open Inference Protocol, through Triton's own client."""

import numpy as np
import psutil
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.server.harness import eventually, launched, serving, strict_json

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def connect(server):
    return triton.InferenceServerClient(server.url.removeprefix("http://"))


@pytest.fixture
def client(toy_server):
    with connect(toy_server) as client:
        yield client


def inputs(binary=True, **arrays):
    return [
        triton.InferInput(name, list(a.shape), np_to_triton_dtype(a.dtype)).set_data_from_numpy(
            a, binary
        )
        for name, a in arrays.items()
    ]


@pytest.mark.parametrize(("name", "status"), [("affine", 200), ("other", 400)])
def test_the_body_may_repeat_the_models_name_as_kserves_client_does(toy_server, name, status):
    x = {"name": "x", "shape": [1, 3], "datatype": "FP32", "data": [1, 2, 3]}
    body = {"id": "1", "model_name": name, "inputs": [x]}
    assert toy_server.post("/v2/models/affine/infer", json=body).status_code == status


def test_health_and_metadata(client, toys):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("affine") and client.is_model_ready("affine", "1")
    assert not client.is_model_ready("affine", "2") and not client.is_model_ready("other")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert [model["name"] for model in client.get_model_repository_index()] == list(toys)
    [x] = client.get_model_metadata("affine")["inputs"]
    assert (x["name"], x["datatype"], x["shape"]) == ("x", "FP32", [-1, 3])
    assert client.get_model_config("affine")["input"][0]["data_type"] == "TYPE_FP32"
    assert "sequence_batching" in client.get_model_config("running")
    with pytest.raises(InferenceServerException, match="there is no model 'other'"):
        client.get_model_metadata("other")


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [False, True])
def test_infer_in_every_encoding(client, binary, compression):
    outputs = [
        triton.InferRequestedOutput("total", binary),
        triton.InferRequestedOutput("y", not binary),
    ]
    result = client.infer(
        "affine",
        inputs(binary, x=X),
        "1",
        outputs,
        "mine",
        request_compression_algorithm=compression,
    )
    np.testing.assert_array_equal(result.as_numpy("y"), 2 * X + 1)
    np.testing.assert_array_equal(result.as_numpy("total"), [[3], [12]])
    assert result.get_response()["id"] == "mine"
    assert ("data" in result.get_output("y")) == binary


@pytest.mark.parametrize("binary", [False, True])
def test_other_types_survive_the_trip(client, binary):
    arrays = {
        "words": np.array(["", "naïve \U0001f600"], object),
        "flags": np.array([True, False]),
        "counts": np.array([0, 2**64 - 1], np.uint64),
        "scalar": np.array(0.1),
    }
    halves = np.array([np.inf, 0.333], np.float16)
    names = [f"{name}2" for name in (*arrays, "halves")]
    outputs = [triton.InferRequestedOutput(name, binary) for name in names]
    result = client.infer(
        "kinds", inputs(binary, **arrays) + inputs(halves=halves), outputs=outputs
    )
    words, flags, counts, scalar, found = (result.as_numpy(name).tolist() for name in names)
    assert [word.decode() if binary else word for word in words] == arrays["words"].tolist()
    assert (flags, counts, scalar, found) == ([False, True], [0, 2**64 - 1], -0.1, halves.tolist())


def test_json_stays_strict_when_outputs_are_not_finite(toy_server):
    reply = strict_json(toy_server.infer("affine", [["NaN", 3e38, "-Infinity"]]).text)
    assert reply["outputs"][0]["data"] == ["NaN", "Infinity", "-Infinity"]


def test_a_language_model_runs_as_its_packed_graph(trained_server, upstream):
    ids = upstream["input_ids"][:20]
    indices = {"offsets": [0, 20], "slots": [0], "past_lengths": [0], "logit_rows": [0, 19]}
    arrays = {"input_ids": ids} | {name: np.array(a, np.int32) for name, a in indices.items()}
    with connect(trained_server) as client:
        for spec in client.get_model_metadata("mamba2")["inputs"]:
            arrays.setdefault(spec["name"], np.zeros([1, *spec["shape"][1:]], np.float32))
        logits = client.infer("mamba2", inputs(**arrays)).as_numpy("logits")
        np.testing.assert_allclose(logits, upstream["logits"][[0, 19]], atol=1e-3)
        with pytest.raises(InferenceServerException, match="slots holds 5"):
            client.infer("mamba2", inputs(**arrays | {"slots": np.array([5], np.int32)}))
        with pytest.raises(InferenceServerException, match="outputs are over the limit"):
            client.infer("mamba2", inputs(**arrays | {"logit_rows": np.zeros(300_000, np.int32)}))
        with pytest.raises(InferenceServerException, match="limit of 4096 tokens"):
            client.infer("mamba2", inputs(**arrays | {"input_ids": np.zeros(4097, np.int64)}))


def test_a_runs_memory_is_limited_and_goes_back_though_small_requests_continue(toys):
    with launched(toys["pairs"], "--max-run-mib", "500") as served:
        process, server = psutil.Process(served.process.pid), served.client

        def run(length):
            return server.infer("pairs", [[1] * length])

        assert run(3).json()["outputs"][0]["data"] == [3, 3, 3]
        before = process.memory_info().rss
        refusal = run(100_000)  # 40 GB
        assert refusal.status_code == 413 and "500 MiB" in refusal.json()["error"]
        for length in (9000, 10_000):  # 324 and 400 MB, which do not fit together
            assert run(length).json()["outputs"][0]["data"] == [length] * length
        eventually(lambda: run(3).is_success and process.memory_info().rss < before + 50e6)


def test_outputs_too_large_for_json_come_as_binary_and_leave_a_sequence_as_it_was(toys):
    with serving({"running": toys["running"]}, max_json_bytes=400) as server, connect(server) as c:
        x, as_json = (
            inputs(x=np.ones((1, 201), np.float32)),
            [triton.InferRequestedOutput("y", False)],
        )
        c.infer("running", x, sequence_id=1, sequence_start=True)
        with pytest.raises(InferenceServerException, match="ask for them as binary"):
            c.infer("running", x, outputs=as_json, sequence_id=1)
        assert c.infer("running", x, sequence_id=1).as_numpy("y")[0, -1] == 402


def tensor(**fields):
    return {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]} | fields


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"inputs": []}, 400, "missing input 'x'"),
        ({"inputs": [tensor(name="z")]}, 400, "no input 'z'"),
        ({"inputs": [tensor(), tensor()]}, 400, "given twice"),
        ({"inputs": [tensor(shape=[3, 1])]}, 400, "has shape"),
        ({"inputs": [tensor(shape=[2, 3])]}, 400, "do not fill"),
        ({"inputs": [tensor(shape=[-1, 3])]}, 400, "inputs.0.shape.0"),
        ({"inputs": [tensor(shape=[2**40, 3])]}, 413, "over the limit"),
        ({"inputs": [tensor(shape=[0, 2**70], data=[])]}, 413, "over the limit"),
        ({"inputs": [tensor(datatype="FP8")]}, 400, "use one of"),
        ({"inputs": [tensor(datatype="INT32")]}, 400, "takes float32"),
        ({"inputs": [tensor(data=[1, "2", 3])]}, 400, "only numbers"),
        ({"inputs": [tensor(data=[1, None, 3])]}, 400, "only numbers"),
        ({"inputs": [tensor(data=[1, 1e300, 3])]}, 400, "too large"),
        ({"inputs": [tensor(data=[[1], [2, 3]])]}, 400, "different lengths"),
        (
            {"inputs": [tensor(data=None, parameters={"binary_data_size": 12})]},
            400,
            "0 bytes are left",
        ),
        ({"inputs": [tensor(parameters={"shared_memory_region": "r"})]}, 400, "not supported"),
        ({"inputs": [tensor()], "outputs": [{"name": "q"}]}, 400, "no output 'q'"),
        ({"inputs": [tensor()], "parameters": {"sequenceid": 1}}, 400, "mean 'sequence_id'"),
        ({"inputs": [tensor()], "parameters": {"sequence_id": 1}}, 400, "not a streaming model"),
        ({"inputs": [tensor()], "parameters": {"sequence_start": True}}, 400, "need a sequence_id"),
    ],
)
def test_a_bad_request_is_told_what_is_wrong(toy_server, body, status, words):
    response = toy_server.post("/v2/models/affine/infer", json=body)
    assert response.status_code == status and words in response.json()["error"]


@pytest.mark.parametrize("length", ["-1", "ten", "9999", "3"])
def test_a_wrong_json_length_is_refused(toy_server, length):
    headers = {"Inference-Header-Content-Length": length}
    response = toy_server.post(
        "/v2/models/affine/infer", json={"inputs": [tensor()]}, headers=headers
    )
    assert response.status_code == 400


def test_interleaved_sequences_equal_their_whole_runs(client, toy_server):
    signals = {7: np.arange(9, dtype=np.float32)[None], "7": -np.ones((2, 9), np.float32)}
    found = {key: [] for key in signals}
    for start, stop in ((0, 1), (1, 5), (5, 9)):
        for key, x in signals.items():
            flags = {"sequence_start": start == 0, "sequence_end": stop == 9}
            result = client.infer("running", inputs(x=x[:, start:stop]), sequence_id=key, **flags)
            assert [output["name"] for output in result.get_response()["outputs"]] == ["y"]
            found[key].append(result.as_numpy("y"))
    for key, x in signals.items():
        np.testing.assert_array_equal(np.concatenate(found[key], 1), x.cumsum(1))
    assert toy_server.metric("ssmrt_sequences") == toy_server.metric("ssmrt_sequence_bytes") == 0
    with pytest.raises(InferenceServerException, match="begin it with sequence_start"):
        client.infer("running", inputs(x=X), sequence_id=7)


def step(server, value, key=1, **flags):
    response = server.infer("running", [[value]], sequence_id=key, **flags)
    return (
        response.json()["outputs"][0]["data"][0] if response.is_success else -response.status_code
    )


def test_a_failed_step_leaves_its_sequence_as_it_was(toy_server):
    assert step(toy_server, 5, sequence_start=True) == 5
    assert step(toy_server, "NaN") == step(toy_server, "Infinity") == -422
    assert step(toy_server, "NaN", key=2, sequence_start=True) == -422
    two_rows = toy_server.infer("running", [[1], [2]], sequence_id=1, sequence_end=True)
    assert "started with 1" in two_rows.json()["error"]
    assert step(toy_server, 1) == 6
    assert step(toy_server, 2, sequence_end=True) == 8


def test_an_open_id_cannot_be_started_until_it_is_ended(toy_server, client):
    assert step(toy_server, 5, sequence_start=True) == 5
    refusal = toy_server.infer("running", [[9]], sequence_id=1, sequence_start=True)
    assert refusal.status_code == 409 and "sequence_end" in refusal.json()["error"]
    assert step(toy_server, 9, sequence_start=True, sequence_end=True) == -409
    assert step(toy_server, 1) == 6
    client.infer("running", [], sequence_id=1, sequence_end=True)
    assert step(toy_server, 1, sequence_start=True, sequence_end=True) == 1


def test_each_key_has_its_own_sequence_ids_and_its_own_share_of_them(toys):
    with serving({"running": toys["running"]}, api_key=["a", "b"], max_sequence_ids=2) as server:

        def step_as(api_key, value, key=7, **flags):
            server.headers["Authorization"] = f"Bearer {api_key}"
            return step(server, value, key, **flags)

        assert step_as("a", 1, sequence_start=True) == 1
        assert step_as("a", 1, key=8, sequence_start=True) == -429
        assert step_as("b", 1, sequence_end=True) == -400
        assert step_as("b", 100, sequence_start=True) == 100
        assert (step_as("a", 1), step_as("b", 1)) == (2, 101)
        assert server.metric("ssmrt_sequences") == 2


def test_idle_sequences_expire_and_make_room(toys):
    with serving({"running": toys["running"]}, max_sequence_ids=1, idle_seconds=1.5) as server:
        assert step(server, 1, "a", sequence_start=True) == 1
        assert step(server, 1, "b", sequence_start=True) == -429
        eventually(lambda: server.metric("ssmrt_sequences_expired_total") == 1)
        assert server.metric("ssmrt_sequence_bytes") == 0
        assert step(server, 1, "a") == -400
        assert step(server, 2, "b", sequence_start=True) == 2


def test_the_memory_for_sequences_is_bounded(toys):
    with serving({"running": toys["running"]}, max_sequence_bytes=8) as server:
        assert [step(server, 1, key, sequence_start=True) for key in "abc"] == [1, 1, -429]
        assert (step(server, 1, "a"), server.metric("ssmrt_sequences")) == (2, 2)


def test_parameters_of_the_clients_own_are_labels(toy_server):
    label = {"parameters": {"content_type": "np", "priority": 1}}
    body = {"inputs": [tensor(**label)], "outputs": [{"name": "y", **label}], **label}
    plain = {"inputs": [tensor()], "outputs": [{"name": "y"}]}
    labelled, expected = (toy_server.post("/v2/models/affine/infer", json=b) for b in (body, plain))
    assert labelled.raise_for_status().json() == expected.json()
    body["outputs"] = [{"name": "y", "parameters": {"classification": 2}}]
    assert "'classification' is not" in toy_server.post("/v2/models/affine/infer", json=body).text
