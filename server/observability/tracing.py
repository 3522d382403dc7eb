"""OpenTelemetry spans. They cost next to nothing until an exporter is configured."""

import logging
import os

from opentelemetry import trace

from ssmrt.server.http.exchange import Exchange

tracer = trace.get_tracer("ssmrt.server")


def configure_tracing() -> None:
    """Exports spans over OTLP/HTTP when the standard variables name a collector."""
    endpoints = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    if not any(map(os.environ.get, endpoints)) or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return
    if not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return  # the embedding program, or opentelemetry-instrument, has set up its own
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        logging.getLogger("ssmrt.server").warning(
            "spans are not exported, as the OpenTelemetry SDK is missing; install ssmrt[otel]"
        )
        return
    name = os.environ.get("OTEL_SERVICE_NAME", "ssmrt")
    provider = TracerProvider(resource=Resource.create({"service.name": name}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)


def describe_span(exchange: Exchange, method: str, route: str, status: int) -> None:
    """Names the current span after a finished exchange, by the HTTP and GenAI conventions."""
    span = trace.get_current_span()
    if not span.is_recording():
        return
    span.update_name(f"{method} {route}")
    span.set_attribute("http.request.method", method)
    span.set_attribute("http.route", route)
    span.set_attribute("http.response.status_code", status)
    span.set_attribute("ssmrt.request_id", exchange.id)
    if exchange.model is not None:
        span.set_attribute("gen_ai.request.model", exchange.model)
    if (usage := exchange.usage) is not None:
        span.set_attribute("gen_ai.usage.input_tokens", usage.prompt_tokens)
        span.set_attribute("gen_ai.usage.output_tokens", usage.completion_tokens)
        span.set_attribute("ssmrt.cached_tokens", usage.cached_tokens)
    if status >= 500:
        span.set_status(trace.StatusCode.ERROR)
