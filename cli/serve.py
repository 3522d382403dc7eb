"""`ssmrt serve`."""

import logging
import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from ssmrt.cli.configuration import Config
from ssmrt.cli.options import (
    Device,
    DraftTokens,
    Dtype,
    MinP,
    Quantize,
    RepetitionPenalty,
    StateDtype,
    Temperature,
    Threads,
    TopK,
    TopP,
)

_MIB = 1 << 20


def command(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...",
            help="Exported folders, ONNX files, checkpoints or hub ids, each served under its "
            "name; or NAME=PATH.",
        ),
    ],
    config: Config = None,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    grpc_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Also serve gRPC, on this port.")
    ] = None,
    device: Device = "auto",
    threads: Threads = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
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
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: RepetitionPenalty = None,
    default_max_tokens: Annotated[
        int, typer.Option(min=1, help="Ends a chat reply that gives no max_tokens.")
    ] = 4096,
    slots: Annotated[int, typer.Option(min=1, help="Sequences that generate together.")] = 64,
    state_mib: Annotated[
        int | None,
        typer.Option(min=1, help="Memory for slots and pages. Default: a share of what is free."),
    ] = None,
    state_dtype: StateDtype = "fp32",
    draft_tokens: DraftTokens = None,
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
    max_image_pixels: Annotated[
        int, typer.Option(min=1, help="A larger image is refused.")
    ] = 64_000_000,
    max_audio_seconds: Annotated[float, typer.Option(help="A longer clip is refused.")] = 120,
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
    log_format: Annotated[
        Literal["text", "json"], typer.Option(help="json writes one object on each line.")
    ] = "text",
    ray: Annotated[bool, typer.Option("--ray", help="Run the models on Ray Serve.")] = False,
    replicas: Annotated[
        int | None, typer.Option(min=1, help="With --ray: copies of the models. Default: 1.")
    ] = None,
    ray_address: Annotated[
        str | None,
        typer.Option(help="With --ray: a cluster. Default: RAY_ADDRESS, else a local Ray."),
    ] = None,
) -> None:
    """Serve models over HTTP: chat, embeddings, the Open Inference Protocol and a playground.

    The sampling options apply where a request gives none. SIGHUP reloads the models.
    """
    from ssmrt.cli.export_cache import ExportCache
    from ssmrt.runtime import InputError, Limits
    from ssmrt.server import Loading, SamplingDefaults, Settings, serve
    from ssmrt.server.catalog import name_sources
    from ssmrt.server.observability.logs import configure_logging

    if not ray and (replicas is not None or ray_address is not None):
        raise InputError("--replicas and --ray-address need --ray")
    limits = Limits(
        max_sequences=slots,
        state_bytes=None if state_mib is None else state_mib * _MIB,
        cache_bytes=None if cache_mib is None else cache_mib * _MIB,
        state_dtype=state_dtype,
        draft_tokens=draft_tokens,
        max_waiting=max_queue,
        max_prompt_tokens=max_prompt_tokens,
    )
    settings = Settings(
        api_key=api_key or None,
        allowed_origins=allow_origin or (),
        sampling=SamplingDefaults(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
        ),
        default_reply_tokens=default_max_tokens,
        max_queue=max_queue,
        max_tensor_bytes=max_tensor_mib * _MIB,
        max_image_pixels=max_image_pixels,
        max_audio_seconds=max_audio_seconds,
        max_batch=max_batch,
        state_folder=state_folder and state_folder.expanduser().absolute(),
        state_quota_bytes=state_quota_mib * _MIB,
        idle_seconds=idle_seconds,
        drain_seconds=drain_seconds,
    )
    configure_logging(log_level, log_format)
    sources = name_sources(models)
    cache = ExportCache(device, dtype, quantize, say=logging.getLogger("ssmrt.server").info)
    cache.check(*sources.values())
    serve(
        models,
        host=host,
        port=port,
        grpc_port=grpc_port,
        loading=Loading(
            device=device, threads=threads, limits=limits, max_run_bytes=max_run_mib * _MIB
        ),
        settings=settings,
        replicas=(replicas or 1) if ray else None,
        ray_address=(ray_address or os.environ.get("RAY_ADDRESS") or None) if ray else None,
        locate=cache.locate,
        on_ready=lambda url: typer.echo(f"Serving {', '.join(sources)} at {url}"),
        on_grpc_ready=lambda address: typer.echo(f"gRPC at {address}"),
    )
