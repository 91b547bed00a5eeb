"""Tells what became of one request: to the metrics, to its trace, and in a line of the log."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry.trace import Span, SpanKind

from kvrelay.internal.telemetry import traces
from kvrelay.v1.common_pb2 import FINISH_REASON_STOP
from kvrelay.v1.decode_pb2 import Tokens
from router.answers.delta import Delta
from router.errors import ApiError, Internal
from router.mesh.dispatch.dispatch import Dispatch
from router.requests.request import Arrival, ValidRequest
from router.telemetry.metrics import Metrics

logger = logging.getLogger(__name__)

_CLIENT_LEFT = 499  # as nginx has it


def as_api_error(arrival: Arrival, error: Exception) -> ApiError:
    """What the client is told. An unforeseen error goes to the log in its place."""
    if isinstance(error, ApiError):
        return error
    logger.error("Request %(request_id)s failed", {"request_id": arrival.id}, exc_info=error)
    return Internal()


def report_refusal(metrics: Metrics, arrival: Arrival, error: ApiError) -> None:
    """For a request that ends before it has a Report. The error's text may quote the client."""
    metrics.requests.labels(error.http_status).inc()
    fields = {"request_id": arrival.id, "status": error.http_status, "outcome": _name(error)}
    logger.info("Request %(request_id)s: %(status)d %(outcome)s", fields)


class Report:
    def __init__(self, metrics: Metrics, request: ValidRequest, dispatch: Dispatch) -> None:
        self._metrics = metrics
        self._arrival = request.arrival
        self._prompt_tokens = len(request.prompt_token_ids)
        self._dispatch = dispatch
        self._output_tokens = 0
        self._first = self._latest = 0.0  # seconds from arrival to those tokens
        self._outcome = "abort"

    @contextmanager
    def open(self) -> Iterator[str]:
        """Lasts as long as the request. Yields the parent for the spans of its attempts."""
        arrival, status = self._arrival, _CLIENT_LEFT
        began = time.time_ns() - int(1e9 * arrival.age_seconds)
        self._metrics.waiting.inc()
        with traces.span("request", SpanKind.SERVER, arrival.traceparent, began) as span:
            try:
                yield traces.as_parent(span)
                status = 200
            except ApiError as error:
                status, self._outcome = error.http_status, _name(error)
                raise
            except Exception:
                status, self._outcome = ApiError.http_status, "internal_error"
                raise
            finally:
                self._count_end(status)
                self._describe(status, span)

    def add(self, tokens: Tokens, delta: Delta) -> None:
        """The delta has as many of the message's tokens as the client gets."""
        metrics, now, count = self._metrics, self._arrival.age_seconds, len(delta.token_ids)
        if self._first:
            for _ in range(count):  # tokens that travel together share their gap
                metrics.gap.observe((now - self._latest) / count)
        else:
            self._first = now
            self._count_first_token()
        self._latest = now
        self._output_tokens += count
        metrics.output_tokens.inc(count)
        if tokens.HasField("speculation"):
            metrics.count_speculation(tokens.speculation)
        if delta.finish_reason:
            self._outcome = "stop" if delta.finish_reason == FINISH_REASON_STOP else "length"

    def _count_first_token(self) -> None:
        metrics, dispatch, ttft = self._metrics, self._dispatch, self._first
        metrics.waiting.dec()
        metrics.running.inc()
        metrics.prompt_tokens.inc(self._prompt_tokens)
        metrics.cache_queries.inc(self._prompt_tokens)
        metrics.cache_hits.inc(dispatch.cached_tokens)
        metrics.ttft.observe(ttft)
        metrics.queue.observe(queued := min(dispatch.queue_seconds, ttft))
        metrics.prefill.observe(ttft - queued)
        metrics.predicted_ttft.observe(dispatch.predicted_ttft_seconds)
        metrics.prediction_error.observe(abs(dispatch.predicted_ttft_seconds - ttft) / ttft)
        remote = dispatch.first_route and dispatch.first_route.prefill
        metrics.routes.labels("remote" if remote else "local").inc()

    def _count_end(self, status: int) -> None:
        metrics, decoding = self._metrics, self._latest - self._first
        (metrics.running if self._first else metrics.waiting).dec()
        metrics.requests.labels(status).inc()
        if self._outcome in metrics.finished:
            metrics.finished[self._outcome].inc()
        if status == 200:
            metrics.latency.observe(self._latest)
            metrics.decode.observe(decoding)
            metrics.prompt_length.observe(self._prompt_tokens)
            metrics.output_length.observe(self._output_tokens)
            if self._output_tokens > 1:
                metrics.mean_gap.observe(decoding / (self._output_tokens - 1))

    def _describe(self, status: int, span: Span) -> None:
        dispatch = self._dispatch
        line = "Request %(request_id)s: %(status)d %(outcome)s after %(seconds).2f s"
        fields: dict[str, Any] = {
            "request_id": self._arrival.id,
            "status": status,
            "outcome": self._outcome,
            "seconds": self._arrival.age_seconds,
            "prompt_tokens": self._prompt_tokens,
            "output_tokens": self._output_tokens,
        }
        if self._first and (route := dispatch.first_route):
            line += (
                ", %(prompt_tokens)d tokens in (%(cached_tokens)d cached), %(output_tokens)d out"
                ", TTFT %(ttft_seconds).2f s (predicted %(predicted_ttft_seconds).2f)"
                ", prefill %(prefill)s, decode %(decode)s"
            )
            fields |= {
                "cached_tokens": dispatch.cached_tokens,
                "ttft_seconds": self._first,
                "predicted_ttft_seconds": dispatch.predicted_ttft_seconds,
                "prefill": route.prefill_name,
                "decode": route.decode.node.address,
            }
        if span.is_recording():
            span.set_attributes({f"kvrelay.{name}": value for name, value in fields.items()})
            fields["trace_id"] = f"{span.get_span_context().trace_id:032x}"
        logger.info(line, fields)


def _name(error: ApiError) -> str:
    return error.code or ("unavailable" if error.http_status == 503 else "invalid_request")
