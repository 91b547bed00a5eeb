"""Tells what became of a request to embed or to score. Its first part is its first token."""

from router.mesh.dispatch.encode import EncodeDispatch
from router.requests.schema import Json
from router.telemetry.metrics import Metrics
from router.telemetry.report import RequestReport


class EncodeReport(RequestReport):
    def __init__(self, metrics: Metrics, dispatch: EncodeDispatch) -> None:
        super().__init__(metrics, dispatch.arrival, len(dispatch.inputs.token_ids))
        self._dispatch = dispatch

    def add(self, tokens: int) -> None:
        """Counts a part that a node has finished."""
        metrics = self._metrics
        self._latency = self._arrival.age_seconds
        if not self._ttft:
            self._ttft = self._latency
            metrics.waiting.dec()
            metrics.running.inc()
            metrics.queue_time.observe(min(self._dispatch.queue_seconds, self._ttft))
        metrics.prompt_tokens.inc(tokens)
        metrics.activity.add_prompt_tokens(tokens)
        if not self._dispatch.remaining_tokens:
            self._outcome = "stop"

    def _details(self) -> tuple[str, Json]:
        fields: Json = {"inputs": len(self._dispatch.inputs.lengths)}
        line = ", %(prompt_tokens)d tokens in %(inputs)d inputs"
        if self._dispatch.addresses:
            fields["prefill"] = ",".join(sorted(set(self._dispatch.addresses)))
            line += ", prefill %(prefill)s"
        return line, fields
