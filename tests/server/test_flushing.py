"""Sequences of a model that holds steps back until its signal ends."""

from itertools import pairwise

import numpy as np
import pytest

from ssmrt.runtime import Session
from tests.runtime.test_stream import SIGNAL, STORED, window_sums
from tests.server.harness import serving
from tests.server.test_inference import connect, inputs


@pytest.fixture(scope="module")
def server():
    with serving({"sums": STORED / "stream.onnx"}) as server:
        yield server


@pytest.mark.parametrize("cuts", [[0, 1, 6, 11], [0, 1, 6, 11, 11], [0, 11]])
def test_the_end_of_a_sequence_flushes_it_with_or_without_a_piece(server, cuts):
    with connect(server) as client:
        outputs = [
            client.infer(
                "sums",
                inputs(x=SIGNAL[:, start:stop].copy()) if stop > start else [],
                sequence_id=1,
                sequence_start=not start,
                sequence_end=count == len(cuts) - 1,
            ).as_numpy("output")
            for count, (start, stop) in enumerate(pairwise(cuts), 1)
        ]
    np.testing.assert_array_equal(np.concatenate(outputs, 1), window_sums(SIGNAL))
    assert server.metric("ssmrt_sequences") == server.metric("ssmrt_sequence_bytes") == 0


def test_a_remote_stream_is_flushed(server):
    with Session(f"{server.url}/sums") as session, session.stream() as stream:
        outputs = [stream.run({"x": piece})["output"] for piece in np.split(SIGNAL, [1, 6], 1)]
        outputs.append(stream.flush()["output"])
    np.testing.assert_array_equal(np.concatenate(outputs, 1), window_sums(SIGNAL))


def test_a_request_outside_a_sequence_is_a_whole_signal(server):
    with connect(server) as client:
        output = client.infer("sums", inputs(x=SIGNAL)).as_numpy("output")
    np.testing.assert_array_equal(output, window_sums(SIGNAL))
