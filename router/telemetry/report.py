"""Tells what became of one request: to the metrics, to its trace, and in a line of the log."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry.trace import Span, SpanKind

from kvrelay.internal.telemetry import traces
from kvrelay.v1.common_pb2 import FINISH_REASON_STOP, FinishReason
from kvrelay.v1.decode_pb2 import Tokens
from router.errors import ApiError, Internal
from router.mesh.dispatch.first_token import FirstToken
from router.requests.request import Arrival, ValidRequest
from router.requests.schema import Json
from router.telemetry.metrics import Metrics, RouterMetrics

logger = logging.getLogger(__name__)

_CLIENT_LEFT = 499  # as nginx has it


def as_api_error(arrival: Arrival, error: Exception) -> ApiError:
    """Returns the error that the client is told. An unforeseen one is logged, and not told."""
    if isinstance(error, ApiError):
        return error
    logger.error("Request %(request_id)s failed", {"request_id": arrival.id}, exc_info=error)
    return Internal()


def report_refusal(metrics: RouterMetrics, arrival: Arrival, error: ApiError) -> None:
    """Counts and logs a request that ends before it has a Report.

    The error's text is left out, since it may quote the client.
    """
    metrics.requests.labels(error.http_status).inc()
    fields = {"request_id": arrival.id, "status": error.http_status, "outcome": _outcome_of(error)}
    logger.info("Request %(request_id)s: %(status)d %(outcome)s", fields)


class RequestReport:
    """What is told of every request that goes to the nodes."""

    def __init__(self, metrics: Metrics, arrival: Arrival, prompt_tokens: int) -> None:
        self._metrics = metrics
        self._arrival = arrival
        self._prompt_tokens = prompt_tokens
        self._ttft = 0.0  # seconds from arrival to the first token, once it has come
        self._latency = 0.0  # and to the latest token
        self._outcome = "abort"

    @contextmanager
    def open(self) -> Iterator[str]:
        """Lasts as long as the request. Yields the parent for the spans of its attempts."""
        status = _CLIENT_LEFT
        began_ns = time.time_ns() - int(1e9 * self._arrival.age_seconds)
        self._metrics.waiting.inc()
        with traces.span("request", SpanKind.SERVER, self._arrival.traceparent, began_ns) as span:
            try:
                yield traces.as_parent(span)
                status = 200
            except ApiError as error:
                status = error.http_status
                self._outcome = _outcome_of(error)
                raise
            except Exception:
                status = ApiError.http_status
                self._outcome = "internal_error"
                raise
            finally:
                self._count_end(status)
                self._log_end(status, span)

    def _count_end(self, status: int) -> None:
        metrics = self._metrics
        gauge = metrics.running if self._ttft else metrics.waiting
        gauge.dec()
        metrics.count_request(status)
        if self._outcome in metrics.finished:
            metrics.finished[self._outcome].inc()
        if status == 200:
            metrics.e2e_latency.observe(self._latency)
            metrics.prompt_length.observe(self._prompt_tokens)

    def _log_end(self, status: int, span: Span) -> None:
        """Writes the request's log line, and gives its span the same fields."""
        rest_of_line, details = self._details()
        line = "Request %(request_id)s: %(status)d %(outcome)s after %(seconds).2f s"
        line += rest_of_line + ", model %(model)s"
        fields: Json = {
            "request_id": self._arrival.id,
            "model": self._metrics.model_name,
            "status": status,
            "outcome": self._outcome,
            "seconds": self._arrival.age_seconds,
            "prompt_tokens": self._prompt_tokens,
            **details,
        }
        if span.is_recording():
            span.set_attributes({f"kvrelay.{name}": value for name, value in fields.items()})
            fields["trace_id"] = f"{span.get_span_context().trace_id:032x}"
        logger.info(line, fields)

    def _details(self) -> tuple[str, Json]:
        """Returns the rest of the log line, and the fields that it adds."""
        raise NotImplementedError


class Report(RequestReport):
    """The report of a request that generates."""

    def __init__(self, metrics: Metrics, request: ValidRequest, first_token: FirstToken) -> None:
        super().__init__(metrics, request.arrival, len(request.prompt_token_ids))
        self._first_token = first_token
        self._output_tokens = 0

    def add(self, tokens: Tokens, count: int, finish_reason: FinishReason.ValueType) -> None:
        """Counts one message of the decode node.

        `count` and `finish_reason` are as the client sees them: a stop string may cut it short.
        """
        metrics = self._metrics
        now = self._arrival.age_seconds
        metrics.activity.add_output_tokens(count, now - self._latency if self._ttft else None)
        if self._ttft:
            for _ in range(count):  # tokens that travel together share their gap
                metrics.inter_token_latency.observe((now - self._latency) / count)
        else:
            self._ttft = now
            self._count_first_token()
        self._latency = now
        self._output_tokens += count
        metrics.output_tokens.inc(count)
        if tokens.HasField("speculation"):
            metrics.count_speculation(tokens.speculation)
        if finish_reason:
            self._outcome = "stop" if finish_reason == FINISH_REASON_STOP else "length"

    def _count_first_token(self) -> None:
        metrics = self._metrics
        first = self._first_token
        queue_seconds = min(first.queue_seconds, self._ttft)
        metrics.waiting.dec()
        metrics.running.inc()
        metrics.prompt_tokens.inc(self._prompt_tokens)
        metrics.cache_queries.inc(self._prompt_tokens)
        metrics.cache_hits.inc(first.cached_tokens)
        metrics.ttft.observe(self._ttft)
        metrics.queue_time.observe(queue_seconds)
        metrics.prefill_time.observe(self._ttft - queue_seconds)
        metrics.activity.add_prompt_tokens(self._prompt_tokens)
        metrics.activity.add_first_token(first, self._ttft)
        metrics.router.predicted_ttft.observe(first.predicted_seconds)
        error = abs(first.predicted_seconds - self._ttft) / self._ttft
        metrics.router.prediction_error.observe(error)
        route = "remote" if first.route and first.route.prefill else "local"
        metrics.router.routes.labels(route).inc()
        if first.route and first.route.chain:
            metrics.router.chain_length.observe(len(first.route.chain))

    def _count_end(self, status: int) -> None:
        super()._count_end(status)
        if status == 200:
            metrics = self._metrics
            decode_seconds = self._latency - self._ttft
            metrics.decode_time.observe(decode_seconds)
            metrics.output_length.observe(self._output_tokens)
            if self._output_tokens > 1:
                metrics.time_per_output_token.observe(decode_seconds / (self._output_tokens - 1))

    def _details(self) -> tuple[str, Json]:
        first = self._first_token
        fields: Json = {"output_tokens": self._output_tokens}
        if not (self._ttft and first.route):
            return "", fields
        line = (
            ", %(prompt_tokens)d tokens in (%(cached_tokens)d cached), %(output_tokens)d out"
            ", TTFT %(ttft_seconds).2f s (predicted %(predicted_ttft_seconds).2f)"
            ", prefill %(prefill)s, decode %(decode)s"
        )
        fields |= {
            "cached_tokens": first.cached_tokens,
            "ttft_seconds": self._ttft,
            "predicted_ttft_seconds": first.predicted_seconds,
            "prefill": first.route.prefill_name,
            "decode": first.route.decode.node.address,
        }
        if first.route.upstream:
            line += ", chain %(prefill_chain)s"
            fields["prefill_chain"] = ",".join(leg.node.address for leg in first.route.chain)
        return line, fields


def _outcome_of(error: ApiError) -> str:
    return error.code or ("unavailable" if error.http_status == 503 else "invalid_request")
