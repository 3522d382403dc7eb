"""The Open Inference Protocol over gRPC. Only this file loads without the [grpc] extra."""

import importlib.util
from typing import TYPE_CHECKING

from ssmrt.runtime import SsmrtError

if TYPE_CHECKING:
    from ssmrt.server.inference.grpc.listener import GrpcListener


def grpc_listener() -> "type[GrpcListener]":
    if importlib.util.find_spec("grpc") is None:
        raise SsmrtError("serving gRPC needs grpcio; install ssmrt's [grpc] extra")
    from ssmrt.server.inference.grpc.listener import GrpcListener

    return GrpcListener
