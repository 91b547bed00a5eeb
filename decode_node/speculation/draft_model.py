"""The method `draft_model`: a smaller model with the same vocabulary writes the drafts."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from decode_node.scheduling.states import MOST_DRAFTED_WITH_STATE
from decode_node.speculation.acceptance import Acceptance, HitRate
from decode_node.speculation.draft_cache import DraftCache, DraftContext
from decode_node.speculation.draft_runner import DraftRunner, Guess
from decode_node.speculation.drafter import Drafter, LiveStream
from decode_node.speculation.policy import Outlook, Plan, Prices, plan_step
from decode_node.speculation.step_times import StepTimes
from engine.loading.loaded_model import LoadedDraft
from engine.sampling.processor import LogitsProcessor
from kvrelay.internal.grammar.compiler import GrammarError

# A context that keeps up lacks the target's newest token, and its own last if that was accepted.
_USUAL_LAG = 2
# However tight the limit on stalls, catching up gains this many tokens in a step.
_LEAST_CHUNK = 8


@dataclass(eq=False)
class _Draft:
    """One stream's draft in one step."""

    context: DraftContext
    hit_rate: HitRate
    limit: int  # of its length
    processor: LogitsProcessor | None  # the stream's, as it would be after the guesses
    guesses: list[Guess] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that each is accepted, with all before it

    @property
    def chance(self) -> float:
        """The chance that all of it is accepted."""
        return self.chances[-1] if self.chances else 1.0

    @property
    def outlook(self) -> Outlook:
        return Outlook(self.chance, self.hit_rate.value)

    @property
    def room(self) -> int:
        """The tokens that it may still gain."""
        return self.limit - len(self.guesses)

    def append(self, guess: Guess, chance: float) -> None:
        self.context.tokens.append(guess.token)
        self.guesses.append(guess)
        self.chances.append(self.chance * chance)
        if self.processor:
            try:
                self.processor.advance(guess.token)
            except GrammarError:  # the request's only if it draws these tokens
                self.end()
            if self.processor.ended:
                self.end()

    def end(self) -> None:
        self.limit = len(self.guesses)


class ModelDrafter(Drafter):
    def __init__(
        self,
        draft: LoadedDraft,
        target_times: StepTimes,
        target_vocab_size: int,
        cores: Callable[[], int],
    ) -> None:
        state_slots = 0 if draft.states is None else len(draft.states) - 1
        self.cache = DraftCache(len(draft.kv), draft.layout, draft.max_model_len, state_slots)
        self._model = draft
        self._runner = DraftRunner(draft, target_vocab_size, cores)
        self._target_times = target_times
        self._acceptance = Acceptance()
        self._hit_rates: dict[LiveStream, HitRate] = {}
        self._drafts: dict[LiveStream, _Draft] = {}  # of the latest step

    def propose(self, limits: Mapping[LiveStream, int]) -> dict[LiveStream, list[int]]:
        self._drafts = {}
        depth = min(max(limits.values()), self._model.max_model_len // 2)
        if self._model.states is not None:
            depth = min(depth, MOST_DRAFTED_WITH_STATE)
        streams = self._candidates(limits, depth)
        prices = Prices(self._target_times.seconds(), self._runner.times.seconds())
        hit_rates = [self._hit_rates[stream].value for stream in streams]
        plan = plan_step(prices, len(limits), hit_rates, depth)
        if not plan:
            self._runner.times.fade()
            return {}

        wanted = (self.cache.context_for(stream, depth) for stream in streams[: plan.num_drafted])
        contexts = [context for context in wanted if context]
        self._catch_up(contexts, plan, min(stream.max_stall for stream in limits))
        for context in contexts:
            if context.tokens_left <= _USUAL_LAG:
                stream = context.stream
                processor = stream.processor and stream.processor.fork()
                limit = min(limits[stream], depth)
                self._drafts[stream] = _Draft(context, self._hit_rates[stream], limit, processor)
        self._extend_drafts(plan, len(limits))
        return self._likeliest_tokens(plan, len(limits))

    def accept(self, stream: LiveStream) -> None:
        draft = self._drafts.get(stream)
        if not draft:
            if hit_rate := self._hit_rates.get(stream):
                hit_rate.recover()
            return
        # The step's last token judges one more guess for free, if one was drafted but not checked.
        drawn = stream.tokens[draft.context.stream_length :]
        for guess, token in zip(draft.guesses, drawn, strict=False):
            hit = guess.token == token
            self._acceptance.observe(guess.confidence, hit)
            draft.hit_rate.observe(hit)

    def release(self, stream: LiveStream) -> None:
        self.cache.release(stream)
        self._hit_rates.pop(stream, None)
        self._drafts.pop(stream, None)

    def _candidates(self, limits: Mapping[LiveStream, int], depth: int) -> list[LiveStream]:
        """Lists the streams that could have a draft, those with the highest hit rates first."""
        streams = [s for s, limit in limits.items() if limit and self.cache.has_room(s, depth)]
        for stream in streams:
            if stream not in self._hit_rates:
                self._hit_rates[stream] = HitRate(self._acceptance.hit_rate)
        streams.sort(key=lambda stream: -self._hit_rates[stream].value)
        return streams[: self._model.capacity.samples]

    def _catch_up(self, contexts: Sequence[DraftContext], plan: Plan, max_stall: float) -> None:
        """Computes contexts that lag, the nearest first, for at most `max_stall` seconds."""
        lagging = [context for context in contexts if context.tokens_left > _USUAL_LAG]
        if not lagging:
            return
        cost = self._model.speed.cost()
        seconds_left = max_stall - cost.fixed
        rows_left = self._model.capacity.rows
        chunks: list[tuple[DraftContext, int]] = []
        for context in sorted(lagging, key=lambda context: context.tokens_left):
            begin = context.num_computed
            most_to_come = context.stream.max_length - len(context.stream.tokens)
            if cost.seconds(begin, context.num_real) > most_to_come * plan.saving:
                continue  # it ends too soon to win the time back
            count = min(context.tokens_left - 1, rows_left)
            if cost.seconds(begin, begin + count) - cost.fixed > seconds_left:
                within = cost.tokens_within(max(seconds_left, 0), begin)
                count = min(count, within if chunks else max(within, _LEAST_CHUNK))
            if not count:
                break
            chunks.append((context, count))
            seconds_left -= cost.seconds(begin, begin + count) - cost.fixed
            rows_left -= count
        if chunks:
            self._runner.prefill(chunks)

    def _extend_drafts(self, plan: Plan, num_streams: int) -> None:
        """Runs the draft model until no draft is likely enough to be worth another token."""
        drafts = list(self._drafts.values())
        rows = num_streams
        while drafts:
            edits = [draft.processor.next_edit() if draft.processor else None for draft in drafts]
            guesses = self._runner.guess([draft.context for draft in drafts], edits)
            for draft, guess in zip(drafts, guesses, strict=True):
                if not guess:
                    draft.hit_rate.observe(False)
                    draft.end()
                elif guess.token in draft.context.stream.stop_tokens:
                    draft.end()
                else:
                    draft.append(guess, self._acceptance.chance(guess.confidence))
                    rows += 1
            drafts = [draft for draft in drafts if draft.room]
            drafts.sort(key=lambda draft: -draft.outlook.next_chance)
            depth = max((draft.room for draft in drafts), default=0)
            drafts = drafts[: plan.worth_drafting([draft.outlook for draft in drafts], rows, depth)]

    def _likeliest_tokens(self, plan: Plan, num_streams: int) -> dict[LiveStream, list[int]]:
        """Cuts the drafts to the tokens that are worth a row of the target's step."""
        # Chances fall along a draft, so the likeliest tokens are the start of each.
        ranked = [(chance, draft) for draft in self._drafts.values() for chance in draft.chances]
        ranked.sort(key=lambda pair: -pair[0])
        count = plan.worth_checking([chance for chance, _ in ranked], num_streams)
        lengths = Counter(draft for _, draft in ranked[:count])
        return {
            draft.context.stream: [guess.token for guess in draft.guesses[:length]]
            for draft, length in lengths.items()
        }
