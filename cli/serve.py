"""`ssmrt serve`."""

import logging
import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from ssmrt.cli.options import Device, StateDtype, Threads

_MIB = 1 << 20


def command(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...",
            help="Exported folders or ONNX files, each served under its name; or NAME=PATH.",
        ),
    ],
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    device: Device = "auto",
    threads: Threads = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY",
            help="Needed by every route but the health checks. Repeat it to give each client its "
            "own cache and sequence ids. Default: SSMRT_API_KEY, with one key on each line.",
        ),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL",
            help="A site whose pages may call the server, or a reverse proxy's public address. "
            "May be repeated.",
        ),
    ] = None,
    slots: Annotated[int, typer.Option(min=1, help="Sequences that generate together.")] = 64,
    state_mib: Annotated[
        int | None,
        typer.Option(min=1, help="Memory for slots and pages. Default: a share of what is free."),
    ] = None,
    state_dtype: StateDtype = "fp32",
    cache_mib: Annotated[
        int | None, typer.Option(min=0, help="Memory for the prefix cache; 0 turns it off.")
    ] = None,
    max_queue: Annotated[
        int, typer.Option(min=0, help="Requests that may wait for each model; then 429.")
    ] = 256,
    max_prompt_tokens: Annotated[
        int, typer.Option(min=1, help="A longer prompt is refused.")
    ] = 131072,
    max_tensor_mib: Annotated[
        int, typer.Option(min=1, help="A request's input tensors, and its outputs.")
    ] = 256,
    max_run_mib: Annotated[
        int, typer.Option(min=1, help="Host memory for the run of one tensor request.")
    ] = 2048,
    max_batch: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Rows that tensor requests may share in one run. Default: 32 if the file shows "
            "that its rows are independent, else 1. Setting it batches every model.",
        ),
    ] = None,
    state_folder: Annotated[
        Path | None,
        typer.Option(help="Keeps named states and stored responses. Default: in memory."),
    ] = None,
    state_quota_mib: Annotated[
        int, typer.Option(min=1, help="The named states of each API key together.")
    ] = 1024,
    idle_seconds: Annotated[
        float, typer.Option(help="An unused sequence id is forgotten after this long.")
    ] = 300,
    drain_seconds: Annotated[
        float, typer.Option(help="How long open requests may run on after SIGTERM.")
    ] = 30,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], typer.Option(help="info logs each request.")
    ] = "info",
    ray: Annotated[bool, typer.Option("--ray", help="Run the models on Ray Serve.")] = False,
    replicas: Annotated[
        int | None, typer.Option(min=1, help="With --ray: copies of the models. Default: 1.")
    ] = None,
    ray_address: Annotated[
        str | None,
        typer.Option(help="With --ray: a cluster. Default: RAY_ADDRESS, else a local Ray."),
    ] = None,
) -> None:
    """Serve models over HTTP: OpenAI's API, the Open Inference Protocol and a playground."""
    from ssmrt.runtime import InputError, Limits
    from ssmrt.server import Loading, Settings, serve
    from ssmrt.server.catalog import name_models

    if not ray and (replicas is not None or ray_address is not None):
        raise InputError("--replicas and --ray-address need --ray")
    limits = Limits(
        max_sequences=slots,
        state_bytes=None if state_mib is None else state_mib * _MIB,
        cache_bytes=None if cache_mib is None else cache_mib * _MIB,
        state_dtype=state_dtype,
        max_waiting=max_queue,
        max_prompt_tokens=max_prompt_tokens,
    )
    settings = Settings(
        api_key=api_key or os.environ.get("SSMRT_API_KEY", "").splitlines() or None,
        allowed_origins=allow_origin or (),
        max_queue=max_queue,
        max_tensor_bytes=max_tensor_mib * _MIB,
        max_batch=max_batch,
        state_folder=state_folder and state_folder.expanduser().absolute(),
        state_quota_bytes=state_quota_mib * _MIB,
        idle_seconds=idle_seconds,
        drain_seconds=drain_seconds,
    )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("ssmrt").setLevel(log_level.upper())
    names = ", ".join(name_models(models))
    serve(
        models,
        host=host,
        port=port,
        loading=Loading(
            device=device, threads=threads, limits=limits, max_run_bytes=max_run_mib * _MIB
        ),
        settings=settings,
        replicas=(replicas or 1) if ray else None,
        ray_address=(ray_address or os.environ.get("RAY_ADDRESS") or None) if ray else None,
        on_ready=lambda url: typer.echo(f"Serving {names} at {url}"),
    )
