"""The inference protocol over gRPC, through Triton's own client and its generated messages."""

import contextlib
import logging
import queue
import signal
import threading

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.server.harness import PATIENCE, eventually, launched, serving

KEY = {"authorization": "Bearer one"}
X = np.array([[1, 2, 3]], np.float32)


@pytest.fixture(scope="module")
def server(toys):
    limits = {"max_json_bytes": 20_000, "max_tensor_bytes": 6_000_000, "max_queue": 40}
    with serving(toys, grpc=True, api_key=["one", "two"], **limits) as server:
        server.headers.update(KEY)
        yield server


@pytest.fixture(scope="module")
def client(server):
    with triton.InferenceServerClient(server.grpc_address) as client:
        yield client


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        yield channel


def inputs(**arrays):
    return [
        triton.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
        for name, a in arrays.items()
    ]


@contextlib.contextmanager
def refused(code, words):
    with pytest.raises(InferenceServerException, match=words) as caught:
        yield
    assert caught.value.status() == f"StatusCode.{code}"


@contextlib.contextmanager
def streaming(address, headers=KEY):
    """A client with an open stream, and a function that waits for its next result or error."""
    answers = queue.Queue()
    with triton.InferenceServerClient(address) as client:
        client.start_stream(lambda result, error: answers.put(error or result), headers=headers)
        yield client, lambda: answers.get(timeout=PATIENCE)


def test_health_needs_no_key_and_metadata_is_that_of_http(server, client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("affine", "1", KEY)
    assert not any(client.is_model_ready(name, headers=KEY) for name in ("no", "affine/config", ""))
    assert client.get_server_metadata(KEY, as_json=True) == server.get("/v2").json()
    index = client.get_model_repository_index(KEY).models
    assert [model.name for model in index] == list(server.catalog.sessions)
    metadata = client.get_model_metadata("affine", headers=KEY)
    assert [(t.name, t.datatype, t.shape) for t in metadata.inputs] == [("x", "FP32", [-1, 3])]
    assert [tensor.name for tensor in metadata.outputs] == ["y", "total"]
    config = client.get_model_config("running", headers=KEY, as_json=True)["config"]
    assert config["sequence_batching"] == {"max_sequence_idle_microseconds": "300000000"}
    assert config["input"][1]["optional"] and config["output"][0]["data_type"] == "TYPE_FP32"
    assert client.get_model_config("affine", headers=KEY).config.HasField("dynamic_batching")


def test_every_kind_of_tensor_makes_the_round_trip(client):
    arrays = {
        "words": np.array(["", "héllo"], object),
        "flags": np.array([True, False]),
        "halves": np.array([np.inf, 0.5], np.float16),
        "counts": np.array([2**64 - 1, 0], np.uint64),
        "scalar": np.array(2.5),
    }
    result = client.infer("kinds", inputs(**arrays), request_id="r1", headers=KEY)
    assert result.get_response().id == "r1"
    assert result.as_numpy("words2").tolist() == [b"", "héllo".encode()]
    assert result.as_numpy("flags2").tolist() == [False, True]
    assert result.as_numpy("scalar2") == -2.5
    for name in ("halves", "counts"):
        np.testing.assert_array_equal(result.as_numpy(f"{name}2"), arrays[name], strict=True)


def test_a_large_compressed_request_gets_the_outputs_that_it_names(client):
    x = np.arange(1_080_000, dtype=np.float32).reshape(-1, 3)  # over gRPC's default of 4 MB
    named = [triton.InferRequestedOutput("y")]
    result = client.infer(
        "affine", inputs(x=x), "1", named, headers=KEY, compression_algorithm="gzip"
    )
    np.testing.assert_array_equal(result.as_numpy("y"), 2 * x + 1)
    assert result.as_numpy("total") is None


def test_typed_contents_are_read_and_checked(channel):
    def infer(datatype, shape, model="affine", name="x", **contents):
        request = service_pb2.ModelInferRequest(model_name=model)
        request.inputs.add(name=name, datatype=datatype, shape=shape, contents=contents)
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        try:
            return triton.InferResult(stub.ModelInfer(request, metadata=KEY.items())).as_numpy("y")
        except grpc.RpcError as error:
            return error.details()

    assert infer("FP32", [1, 3], fp32_contents=[1, 2, 3]).tolist() == [[3, 5, 7]]
    assert infer("INT8", [2], "lookup", "ids", int_contents=[3, 1]).tolist() == [30, 10]
    assert "from -128 to 127" in infer("INT8", [1], "lookup", "ids", int_contents=[257])
    assert "goes in fp32_contents" in infer("FP32", [1, 3], fp64_contents=[1, 2, 3])
    assert "its shape takes 12" in infer("FP32", [1, 3], fp32_contents=[1, 2])
    assert "as raw_input_contents" in infer("FP32", [2000, 3], fp32_contents=[0] * 6000)


def test_keys_limits_and_the_log_are_those_of_http(server, client, caplog):
    caplog.set_level(logging.INFO, "ssmrt.server")
    for headers in ({}, {"authorization": "Bearer three"}):
        with refused("UNAUTHENTICATED", "API key"):
            client.infer("affine", inputs(x=X), headers=headers)
        with refused("UNAUTHENTICATED", "API key"):
            client.get_server_metadata(headers)
        with streaming(server.grpc_address, headers) as (_, answer):
            assert answer().status() == "StatusCode.UNAUTHENTICATED"
    with refused("NOT_FOUND", "no model"):
        client.infer("absent", inputs(x=X), headers=KEY)
    with refused("INVALID_ARGUMENT", "shape"):
        client.infer("affine", inputs(x=X.T), headers={**KEY, "x-request-id": "mine"})
    with refused("INVALID_ARGUMENT", "classification"):
        named = [triton.InferRequestedOutput("y", class_count=2)]
        client.infer("affine", inputs(x=X), outputs=named, headers=KEY)
    for rows in (500_001, 900_000):  # the second is too large even to be received
        with refused("RESOURCE_EXHAUSTED", "over the limit|larger than max"):
            client.infer("affine", inputs(x=np.zeros((rows, 3), np.float32)), headers=KEY)
    [line] = [line for line in caplog.messages if "request=mine" in line]
    assert "status=400" in line and "protocol=grpc" in line and "reason=" in line


def test_a_sequence_belongs_to_its_key_whichever_protocol_carries_it(server, client):
    def step(headers=KEY, **flags):
        result = client.infer("running", inputs(x=X), sequence_id=7, headers=headers, **flags)
        return result.as_numpy("y").tolist()

    assert step(sequence_start=True) == [[1, 3, 6]]
    with refused("ALREADY_EXISTS", "already open"):
        step(sequence_start=True)
    with refused("INVALID_ARGUMENT", "not open"):
        step({"authorization": "Bearer two"})
    assert server.infer("running", [[4]], sequence_id=7).json()["outputs"][0]["data"] == [10]
    assert step(sequence_end=True) == [[11, 13, 16]]


def test_a_stream_keeps_a_sequences_order_and_survives_an_error(server):
    pieces = [np.ones((1, length), np.float32) for length in (5000, 1, 5000, 1)]
    with streaming(server.grpc_address) as (client, answer):
        for index, piece in enumerate(pieces):
            flags = {"sequence_start": index == 0, "sequence_end": index == 3}
            client.async_stream_infer("running", inputs(x=piece), sequence_id="s", **flags)
            client.async_stream_infer("absent", inputs(x=X))
        for total in (5000, 5001, 10_001, 10_002):
            assert answer().as_numpy("y")[0, -1] == total
            assert "no model" in answer().message()


def test_waiting_requests_share_runs_and_one_that_is_cancelled_leaves(server, client, monkeypatch):
    session, release = server.catalog.sessions["affine"], threading.Event()
    run = session.run
    monkeypatch.setattr(session, "run", lambda *a, **k: release.wait(PATIENCE) and run(*a, **k))

    def waiting():
        return server.metric("ssmrt_infer_waiting", model="affine")

    runs = server.metric("ssmrt_infer_runs_total", model="affine")
    with streaming(server.grpc_address) as (stream, answer):
        stream.async_stream_infer("affine", inputs(x=0 * X))
        eventually(lambda: server.metric("ssmrt_infer_runs_total", model="affine") == runs + 1)
        for factor in range(1, 9):
            stream.async_stream_infer("affine", inputs(x=factor * X))
        call = client.async_infer("affine", inputs(x=X), lambda result, error: None, headers=KEY)
        eventually(lambda: waiting() == 9)
        call.cancel()
        eventually(lambda: waiting() == 8)
        release.set()
        assert [answer().as_numpy("total").item() for _ in range(9)] == list(range(0, 54, 6))
    assert server.metric("ssmrt_infer_runs_total", model="affine") == runs + 2


_TENSORS = st.fixed_dictionaries(
    {
        "name": st.sampled_from(["x", "past.0.sum", ""]),
        "datatype": st.sampled_from(["FP32", "INT8", "BYTES", "BF16", "BOOL", "?"]),
        "shape": st.lists(st.integers(-1, 3) | st.just(2**62), max_size=3),
        "contents": st.sampled_from(
            [None, {"fp32_contents": [1]}, {"int_contents": [999]}, {"bytes_contents": [b"\xff"]}]
        ),
    }
)
_PARAMETERS = st.dictionaries(
    st.sampled_from(["sequence_id", "sequence_start", "binary_data_output", "other"]),
    st.sampled_from([{}, {"int64_param": -1}, {"bool_param": True}, {"double_param": np.nan}]),
)
_REQUESTS = st.builds(
    service_pb2.ModelInferRequest,
    model_name=st.sampled_from(["running", "affine", "running/ready"]),
    model_version=st.sampled_from(["", "1", "/"]),
    parameters=_PARAMETERS,
    inputs=st.lists(_TENSORS, max_size=2),
    raw_input_contents=st.lists(st.binary(max_size=12), max_size=2),
)


@settings(max_examples=150)
@given(st.binary(max_size=30) | _REQUESTS.map(lambda request: request.SerializeToString()))
def test_no_message_gets_a_server_error(channel, message):
    for method in ("ModelInfer", "ModelConfig"):
        call = channel.unary_unary(f"/inference.GRPCInferenceService/{method}")
        code = call.future(message, PATIENCE, metadata=KEY.items()).code().name
        assert code in ("OK", "INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED")


def test_sigterm_lets_a_stream_finish_and_a_second_signal_ends_it(toys):
    with launched(toys["affine"], "--grpc-port", 0, "--drain-seconds", 600) as served:
        address = served.process.stdout.readline().split()[-1]
        with streaming(address) as (client, answer):
            client.async_stream_infer("affine", inputs(x=X))
            assert answer().as_numpy("total") == 6
            served.process.terminate()
            eventually(lambda: "stopping" in served.log.read_text())
            client.async_stream_infer("affine", inputs(x=X))
            assert answer().as_numpy("total") == 6
            served.process.send_signal(signal.SIGINT)
            assert served.process.wait(PATIENCE) == 0
        assert "Traceback" not in served.log.read_text()
