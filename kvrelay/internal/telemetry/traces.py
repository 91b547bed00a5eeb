"""OpenTelemetry spans. A parent is a W3C `traceparent`, whether it is in this process or not.

No span is ever the "current" one, which the async generators that hold them could not keep right.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry.trace import (
    NoOpTracer,
    Span,
    SpanKind,
    StatusCode,
    Tracer,
    set_span_in_context,
)
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

import kvrelay
from kvrelay.internal.errors import SetupError

# Only this is passed on. A client's `tracestate` could be more metadata than a node takes.
HEADER = "traceparent"

_EXPORT_SECONDS = 2  # a collector that is down holds up the exit for so long, or twice that

_w3c = TraceContextTextMapPropagator()
_tracer: Tracer = NoOpTracer()


def export_traces(endpoint: str | None, role: str) -> None:
    """Starts to export spans: in batches from a thread of their own, and the last ones at exit."""
    global _tracer
    if endpoint is None:
        return
    # Imported late: these take longer than the rest of a router's start.
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    exporters = {"grpc": over_grpc.OTLPSpanExporter, "http/protobuf": over_http.OTLPSpanExporter}
    protocol = (
        os.getenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
        or os.getenv("OTEL_EXPORTER_OTLP_PROTOCOL")
        or ("http/protobuf" if endpoint.endswith("/v1/traces") else "grpc")
    )
    if protocol not in exporters:
        raise SetupError(f"The OTLP protocol must be grpc or http/protobuf, not {protocol!r}.")
    own = Resource.create({"service.name": f"kvrelay-{role}", "host.name": os.uname().nodename})
    provider = TracerProvider(resource=own.merge(OTELResourceDetector().detect()))
    provider.add_span_processor(
        BatchSpanProcessor(exporters[protocol](endpoint, timeout=_EXPORT_SECONDS))
    )
    _tracer = provider.get_tracer("kvrelay", kvrelay.__version__)


@contextmanager
def span(name: str, kind: SpanKind, parent: str, began_ns: int | None = None) -> Iterator[Span]:
    started = _tracer.start_span(name, _w3c.extract({HEADER: parent}), kind, start_time=began_ns)
    try:
        yield started
    except Exception as error:
        started.set_status(StatusCode.ERROR, type(error).__name__)  # its text may quote a prompt
        raise
    finally:
        started.end()


def as_parent(span: Span) -> str:
    """Returns the span as a `traceparent`, which is empty if nobody traces."""
    carrier: dict[str, str] = {}
    _w3c.inject(carrier, set_span_in_context(span))
    return carrier.get(HEADER, "")


def metadata(span: Span) -> tuple[tuple[str, str], ...]:
    """Returns the metadata for a gRPC call that is made under `span`."""
    return ((HEADER, parent),) if (parent := as_parent(span)) else ()
