"""The gRPC port."""

import socket

import grpc
from starlette.types import ASGIApp

from ssmrt.server.http.listener import address_of
from ssmrt.server.inference.grpc.service import InferenceService
from ssmrt.server.settings import Settings

_LARGEST_MESSAGE = (1 << 31) - 1


class GrpcListener:
    """A listener's companion. `reserved` holds its port until it starts."""

    def __init__(self, app: ASGIApp, reserved: socket.socket, settings: Settings) -> None:
        self._service = InferenceService(app, settings)
        self._reserved, self._settings = reserved, settings

    async def start(self) -> None:
        settings = self._settings
        most = min(settings.max_json_bytes + settings.max_tensor_bytes, _LARGEST_MESSAGE)
        self._server = grpc.aio.server(
            handlers=[self._service.handler()],
            options=[
                ("grpc.so_reuseport", 0),  # or a second server would take half of the calls
                ("grpc.max_receive_message_length", most),
            ],
            # The gateway limits requests. This limits streams that are open and say nothing.
            maximum_concurrent_rpcs=2 * settings.max_open_requests + 2,
        )
        with self._reserved:
            address = address_of(self._reserved)
        self._server.add_insecure_port(address)
        await self._server.start()

    async def stop(self, grace_seconds: float) -> None:
        await self._server.stop(grace_seconds)
