"""A `Generator` back end that streams each request from a server."""

import contextlib
import socket
import threading

import httpx
import numpy as np
import pydantic
from numpy.typing import NDArray

from ssmrt.runtime.errors import InferenceError, ModelError, SsmrtError
from ssmrt.runtime.remote.connection import Connection, read_tensors
from ssmrt.runtime.remote.generation_wire import ROUTE, Event, encode_request
from ssmrt.runtime.types.prompts import Prompt
from ssmrt.runtime.types.request import Producer, Request
from ssmrt.runtime.types.results import Chunk
from ssmrt.runtime.types.sampling import Sampling

_JSON = {"Content-Type": "application/json"}


class RemoteGenerator:
    """Generates on a served language model. Safe across threads."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self._connection = Connection(url, api_key)
        if not self._connection.metadata.generates:
            self._connection.close()
            raise ModelError(f"{url} is not a language model; run it with Session")
        self.device = self._connection.metadata.device
        self._readers: dict[Producer, threading.Thread] = {}

    def submit(
        self, prompt: Prompt, sampling: Sampling, *, cache_salt: str | None = None
    ) -> Request:
        """Returns once the server has accepted the request, and raises if it refuses."""
        # Cancelling shuts the socket, so it must never go back to the pool for another request.
        headers = {**_JSON, "Connection": "close"}
        body = encode_request(prompt, sampling, cache_salt)
        response = self._connection.post(ROUTE, "generate", body, headers, stream=True)
        request = Request(sampling.n)
        producer = Producer(request, on_cancel=lambda: _hang_up(response))
        reader = threading.Thread(
            target=self._read,
            args=(response, producer, sampling.n),
            name="ssmrt-remote",
            daemon=True,
        )
        self._readers[producer] = reader
        reader.start()
        return request

    def logits(self, prompt: Prompt) -> NDArray[np.float32]:
        body = encode_request(prompt)
        response = self._connection.post(ROUTE, "logits", body, _JSON, stream=False)
        return read_tensors(response)["logits"]

    def close(self) -> None:
        for producer, reader in self._readers.copy().items():
            producer.cancel()
            if reader.is_alive():
                reader.join()
        self._connection.close()

    def _read(self, response: httpx.Response, producer: Producer, n: int) -> None:
        unfinished = set(range(n))
        error: SsmrtError | None = InferenceError(
            f"the connection to {self._connection.server} broke during the reply; send it again"
        )
        try:
            with contextlib.suppress(httpx.HTTPError, pydantic.ValidationError):
                for line in filter(None, response.iter_lines()):
                    event = Event.model_validate_json(line.removeprefix("data: "))
                    if event.error is not None:
                        error = InferenceError(event.error)
                        return
                    producer.put(event.chunk())
                    if event.finish_reason is not None:
                        unfinished.discard(event.index)
            if producer.cancelled or not unfinished:
                error = None
                for index in sorted(unfinished):
                    producer.put(Chunk(index, finish_reason="cancelled"))
        finally:
            producer.finish(error)
            response.close()
            del self._readers[producer]


def _hang_up(response: httpx.Response) -> None:
    """Wakes the reading thread, and tells the server that nobody is listening."""
    with contextlib.suppress(OSError):
        response.extensions["network_stream"].get_extra_info("socket").shutdown(socket.SHUT_RDWR)
