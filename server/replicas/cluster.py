"""Starting or joining Ray, and deploying the replicas.

Each replica is a deployment of its own, because Serve offers no way to call a chosen replica of a
shared one, and a sequence must come back to the replica that holds it.
"""

import dataclasses
import importlib.util
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ssmrt.runtime import DeviceError, InputError, ModelError, SsmrtError
from ssmrt.runtime.format.model_file import read_model_file
from ssmrt.runtime.ort.devices import DeviceName
from ssmrt.server.catalog import Loading
from ssmrt.server.reloading.models import Release
from ssmrt.server.replicas.replica import Replica
from ssmrt.server.settings import Settings
from ssmrt.server.storage.owners import key_digest

if TYPE_CHECKING:
    from ray.serve.handle import DeploymentHandle

_OBJECT_STORE_BYTES = 1 << 30  # holds only bodies in transit; Ray's default is 30% of memory


@dataclasses.dataclass(frozen=True)
class Deployment:
    handles: Sequence["DeploymentHandle[Any]"]
    release: Release
    """The models that every replica holds."""


@contextmanager
def deploy(
    name: str,
    models: Mapping[str, Path],
    loading: Loading,
    settings: Settings,
    count: int,
    address: str | None,
) -> Iterator[Deployment]:
    """`count` running replicas, which are removed afterwards."""
    if count < 1:
        raise InputError(f"replicas must be at least 1, not {count}")
    if importlib.util.find_spec("ray") is None:
        raise SsmrtError("serving with replicas needs Ray; install ssmrt's [ray] extra")
    for path in models.values():
        read_model_file(path)

    with _connected(address):
        from ray import serve

        cpus, gpus = _share(count, loading)
        loading = dataclasses.replace(loading, threads=loading.threads or math.ceil(cpus))
        quiet = {"log_level": "ERROR", "enable_access_log": False}
        deployment = serve.deployment(
            name="ssmrt",
            ray_actor_options={"num_cpus": cpus, "num_gpus": gpus},
            max_ongoing_requests=2 * settings.max_open_requests + 8,  # the front does the limiting
            graceful_shutdown_timeout_s=1,  # and the draining
            graceful_shutdown_wait_loop_s=0.1,
            max_constructor_retry_count=1,
            logging_config=quiet,
        )(Replica)
        # The front checks access. A replica gets only the keys' digests, so Ray never sees them.
        stand_ins = list(map(key_digest, settings.api_keys))
        unguarded = dataclasses.replace(settings, api_key=stand_ins or None, allowed_origins=())
        app = deployment.bind(models, loading, unguarded, local=address is None)
        names = [f"{name}-{index}" for index in range(count)]
        serve.start(proxy_location="Disabled", logging_config=quiet)
        try:
            try:
                handles = serve.run_many(
                    [serve.RunTarget(app, n, route_prefix=None) for n in names]
                )
            except RuntimeError as error:
                reason = str(error).partition("\n")[0]
                raise SsmrtError(f"a replica did not start ({reason}); see Ray's logs") from None
            yield Deployment(handles, Release(models, _common_digest(handles)))
        finally:
            if address is not None:
                for each in names:
                    serve.delete(each)


def _common_digest(handles: Sequence["DeploymentHandle[Any]"]) -> str:
    digests = set[str]()
    for handle in handles:
        asked: Any = handle.loaded.remote()
        if isinstance(loaded := asked.result(), SsmrtError):
            raise loaded
        digests.add(loaded)
    if len(digests) > 1:
        raise ModelError(
            "the replicas loaded different models from the same paths; give every node the same "
            "files, and start again when any copy or export has ended"
        )
    return digests.pop()


@contextmanager
def _connected(address: str | None) -> Iterator[None]:
    if address is None:  # Ray reads these as it is imported
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system: loopback only
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Serve's own
    import ray
    import ray.serve

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    try:
        if address is not None:
            ray.init(address, logging_level=logging.ERROR)
        else:
            with _without_dashboard_process():
                ray.init(
                    "local",
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    logging_level=logging.ERROR,
                )
    except Exception as error:  # noqa: BLE001 - Ray raises plain Exception
        reason = str(error).partition("\n")[0]
        if address is None:
            raise DeviceError(f"Ray did not start ({reason}); see its logs, or retry") from None
        raise DeviceError(f"cannot reach Ray ({reason}); check --ray-address") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _without_dashboard_process() -> Iterator[None]:
    """With the dashboard and usage statistics both off, Ray still starts a process that asks the
    cloud providers' metadata addresses where it runs. No option stops that, and nothing needs it.
    """
    from unittest import mock

    with mock.patch("ray._private.services.start_api_server", return_value=(None, None)):
        yield


def _share(count: int, loading: Loading) -> tuple[float, float]:
    """The CPUs and GPUs of one replica: equal shares, small enough that all of them fit."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    may_use_gpu = DeviceName.parse(loading.device).may_use_gpu
    gpus = sum(n.get("GPU", 0) for n in nodes) if may_use_gpu else 0
    usable = [node for node in nodes if node.get("CPU") and (node.get("GPU") or not gpus)]
    cpus = min((node["CPU"] for node in usable), default=1)
    cpus /= math.ceil(count / max(len(usable), 1))
    cpus = min(cpus, loading.threads or cpus)
    gpu_share = 1 / math.ceil(count / gpus) if gpus else 0
    return math.floor(cpus) or math.floor(cpus * 100) / 100, math.floor(gpu_share * 100) / 100
