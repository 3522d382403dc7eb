"""A `Session` back end that speaks the Open Inference Protocol, with binary tensors."""

import json
from collections.abc import Mapping, Sequence

from ssmrt.runtime.remote.connection import Connection, read_tensors
from ssmrt.runtime.remote.tensor_wire import JSON_LENGTH_HEADER, encode_tensor
from ssmrt.runtime.types.tensors import Array


class RemoteSession:
    """Runs a served graph. Safe across threads."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self._connection = Connection(url, api_key)
        metadata = self._connection.metadata
        self.device = metadata.device
        self.inputs = tuple(tensor.spec() for tensor in metadata.inputs)
        self.outputs = tuple(tensor.spec() for tensor in metadata.outputs)

    def run(self, feeds: Mapping[str, Array], outputs: Sequence[str]) -> dict[str, Array]:
        encoded = [encode_tensor(name, array, binary=True) for name, array in feeds.items()]
        request = {
            "inputs": [tensor.model_dump(exclude_none=True) for tensor, _ in encoded],
            "outputs": [{"name": name} for name in outputs],
            "parameters": {"binary_data_output": True},
        }
        header = json.dumps(request).encode()
        body = b"".join([header, *(raw for _, raw in encoded)])
        headers = {JSON_LENGTH_HEADER: str(len(header)), "Content-Type": "application/octet-stream"}
        return read_tensors(
            self._connection.post("/v2/models", "infer", body, headers, stream=False)
        )

    def close(self) -> None:
        self._connection.close()
