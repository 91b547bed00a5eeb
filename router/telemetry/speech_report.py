"""Tells what became of a request to transcribe. Its first piece is its first token."""

from kvrelay.internal.checkpoint.speech import POSITION_SAMPLES, SAMPLE_RATE
from router.mesh.dispatch.speech import SpeechDispatch
from router.requests.schema import Json
from router.telemetry.metrics import Metrics
from router.telemetry.report import RequestReport


class SpeechReport(RequestReport):
    """Sound counts as a prompt, with a token for each of the encoder's positions that it fills."""

    def __init__(self, metrics: Metrics, dispatch: SpeechDispatch) -> None:
        super().__init__(metrics, dispatch.arrival, prompt_tokens=0)
        self._dispatch = dispatch
        self._output_tokens = 0
        self._pieces = 0
        self._audio_seconds = 0.0

    def add(self, samples: int, output_tokens: int, *, is_remote: bool) -> None:
        """Counts a piece that a decode node has finished."""
        metrics = self._metrics
        if not self._ttft:
            self._ttft = self._arrival.age_seconds
            metrics.waiting.dec()
            metrics.running.inc()
            metrics.ttft.observe(self._ttft)
            metrics.queue_time.observe(min(self._dispatch.waited_seconds, self._ttft))
        self._pieces += 1
        self._prompt_tokens += samples // POSITION_SAMPLES
        self._output_tokens += output_tokens
        metrics.prompt_tokens.inc(samples // POSITION_SAMPLES)
        metrics.output_tokens.inc(output_tokens)
        metrics.activity.add_prompt_tokens(samples // POSITION_SAMPLES)
        metrics.activity.add_output_tokens(output_tokens, pause_seconds=None)
        metrics.router.routes.labels("remote" if is_remote else "local").inc()

    def finish(self, samples: int) -> None:
        """Counts the whole recording, its silence included."""
        self._latency = self._arrival.age_seconds
        self._outcome = "stop"
        self._audio_seconds = samples / SAMPLE_RATE
        self._metrics.audio_seconds.inc(self._audio_seconds)
        self._metrics.output_length.observe(self._output_tokens)

    def _details(self) -> tuple[str, Json]:
        fields: Json = {"pieces": self._pieces, "output_tokens": self._output_tokens}
        line = ", %(output_tokens)d tokens from %(pieces)d pieces"
        if self._audio_seconds:
            fields["audio_seconds"] = self._audio_seconds
            line += " of %(audio_seconds).1f s of sound"
        return line, fields
