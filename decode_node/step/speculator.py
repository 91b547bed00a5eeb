"""Speculation's part in a step: when drafts are allowed, their pages, and what they cost."""

from collections.abc import Sequence

from decode_node.scheduling.scheduler import Scheduler
from decode_node.speculation.config import NgramConfig, SpeculativeConfig
from decode_node.speculation.draft_model import ModelDrafter
from decode_node.speculation.drafter import Drafter, LiveStream
from decode_node.speculation.ngram import NgramDrafter
from decode_node.speculation.step_times import StepTimes
from decode_node.step.scheduled import ScheduledStream, fit_drafts
from decode_node.step.stream import Stream
from engine.loading.loaded_model import LoadedModel


class Speculator:
    def __init__(
        self,
        config: SpeculativeConfig,
        engine: LoadedModel,
        scheduler: Scheduler[Stream],
        max_rows: int,
    ) -> None:
        """`max_rows` is the most rows of logits in a step."""
        self._config = config
        self._scheduler = scheduler
        self._times = StepTimes(engine.speed.cost, max_rows)
        self._streams: list[Stream] = []  # that the drafter was shown for this step
        self.drafter: Drafter
        if isinstance(config, NgramConfig):
            self.drafter = NgramDrafter(config, engine.speed.cost)
        else:
            assert engine.draft, "the node must load the draft model with the target"
            vocab_size = engine.config.vocab_size
            self.drafter = ModelDrafter(
                engine.draft, self._times, vocab_size, engine.host.pool.width
            )

    def propose(self, batch: Sequence[tuple[Stream, int]]) -> dict[Stream, list[int]]:
        """Returns the step's drafts. Their streams have pages for them."""
        self._streams = []
        if len(batch) > (self._config.disable_by_batch_size or len(batch)):
            return {}
        if not all(stream.has_output for stream, _ in batch):
            return {}  # a prompt has taken what the step can spare, or a first token is due
        self._streams = [stream for stream, _ in batch]
        depth = min(self._config.num_speculative_tokens, self._times.max_rows)
        limits: dict[LiveStream, int] = {
            # A step draws one token more than it accepts.
            stream: min(depth, stream.max_length - len(stream.tokens) - 1)
            for stream in self._streams
        }
        drafts = self.drafter.propose(limits)
        if states := self._scheduler.pool.states:
            drafts = fit_drafts(drafts, len(batch), states)
        return {
            stream: draft[: self._scheduler.reserve_lookahead(stream, len(draft))]
            for stream in self._streams
            if (draft := drafts.get(stream))
        }

    def time_step(self, scheduled: Sequence[ScheduledStream], seconds: float) -> float:
        """Learns from the time of a step without prompts. Returns it, less the drafts' part."""
        rows = sum(each.num_rows for each in scheduled)
        self._times.observe(rows, seconds)
        if rows == len(scheduled):
            return seconds
        predicted = self._times.seconds()
        return seconds * float(predicted[len(scheduled)] / predicted[rows])

    def accept(self) -> None:
        """Shows the drafter what the step has drawn."""
        for stream in self._streams:
            self.drafter.accept(stream)
