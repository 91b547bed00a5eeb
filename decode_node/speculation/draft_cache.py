"""What a draft model sees of each stream, and which pages hold its KV for that. No tensors.

A draft model has a small pool of its own, since the KV of a prompt that a prefill node or the
prefix cache supplied is the target's alone. It sees at most `max_model_len` tokens of a stream:
the first few, on which attention leans heavily, and the latest. That bounds its memory, its time
for a step and its time to catch up. When a context is full it starts again, half as long.

A draft model with recurrent layers keeps its state after each guess, and goes back to the last one
that was right. It takes no snapshots, so it finds no prefix cached.
"""

from dataclasses import dataclass, field

from decode_node.speculation.drafter import LiveStream
from engine.graph.cache_layout import ZERO_STATE, CacheLayout, StateSlots
from engine.kv.block_pool import BlockPool
from engine.kv.block_table import BlockTable
from engine.kv.state_pool import HeldState
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, block_keys

_FIRST_TOKENS = 16


@dataclass(eq=False)
class DraftContext:
    """The tokens that the draft model sees of one stream."""

    stream: LiveStream
    tokens: list[int]  # the stream's, and then any that are drafted
    num_skipped: int  # of the stream's tokens, after its first few
    num_real: int  # leading tokens that are the stream's
    block_table: BlockTable
    num_computed: int = 0  # leading tokens that have KV
    keys: list[bytes] = field(default_factory=list)
    states: dict[int, HeldState] = field(default_factory=dict)  # of recurrent layers, by position
    spare_states: list[HeldState] = field(default_factory=list)

    @property
    def tokens_left(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def stream_length(self) -> int:
        """The stream's length when it was last followed."""
        return self.num_real + self.num_skipped

    def follow(self) -> None:
        """Puts the stream's new tokens in place of the draft. It keeps the KV that was right."""
        new = self.stream.tokens[self.stream_length :]
        right = self.num_real
        for drafted, real in zip(self.tokens[right:], new, strict=False):
            if drafted != real:
                break
            right += 1
        self.tokens[self.num_real :] = new
        self.num_real = len(self.tokens)
        # The last token is always computed, for its logits.
        self.num_computed = min(self.num_computed, right, self.num_real - 1)
        if self.states:
            earlier = (position for position in self.states if position <= self.num_computed)
            self.num_computed = max(earlier, default=0)
            for position in self.states.keys() - {self.num_computed}:
                self.spare_states.append(self.states.pop(position))

    def reserve_state(self, end: int) -> StateSlots:
        """Takes a spare slot for the state at `end`, and keeps the state that it is at."""
        self.states[end] = self.spare_states.pop()
        source = self.states[self.num_computed].slot if self.num_computed else ZERO_STATE
        return StateSlots(source, {end: self.states[end].slot})


class DraftCache:
    def __init__(
        self, num_pages: int, layout: CacheLayout, max_model_len: int, state_slots: int = 0
    ) -> None:
        """`layout` has no windows, so a block is one page."""
        self.pool = BlockPool(num_pages, layout, state_slots)
        self._max_model_len = max_model_len
        self._contexts: dict[LiveStream, DraftContext] = {}

    def has_room(self, stream: LiveStream, depth: int) -> bool:
        """Says whether a stream has a context, or could start one for a draft of `depth` tokens."""
        length = self._first_length(stream) + depth
        has_states = not self.pool.states or self.pool.states.num_free >= _states_for(depth)
        has_pages = length <= self.pool.num_free * BLOCK_TOKENS
        return stream in self._contexts or (has_pages and has_states)

    def context_for(self, stream: LiveStream, depth: int) -> DraftContext | None:
        """Returns a stream's context, up to date and with pages for a draft. None if they lack.

        `depth` is at most half of `max_model_len`.
        """
        context = self._contexts.get(stream)
        if context:
            context.follow()
            self._insert_prefix(context)
        if not context or context.num_real + depth > self._max_model_len:
            self.release(stream)
            context = self._start(stream)
        length = context.num_real + depth
        if context.block_table.end < length:
            spans = self.pool.layout.blocks(0, length, chunk=1)
            if self.pool.count_missing(context.block_table, spans) > self.pool.num_free:
                self.release(stream)  # so that the others can go on
                return None
            self.pool.allocate(context.block_table, spans)
        if states := self.pool.states:
            missing = _states_for(depth) - len(context.states) - len(context.spare_states)
            if missing > states.num_free:
                self.release(stream)
                return None
            context.spare_states += [states.allocate() for _ in range(missing)]
        return context

    def release(self, stream: LiveStream) -> None:
        if context := self._contexts.pop(stream, None):
            self.pool.free(context.block_table)
            if self.pool.states:
                for state in (*context.states.values(), *context.spare_states):
                    self.pool.states.free(state)

    def _first_length(self, stream: LiveStream) -> int:
        return min(len(stream.tokens), self._max_model_len // 2)

    def _start(self, stream: LiveStream) -> DraftContext:
        """Makes a context that holds its cached prefix, and no other pages."""
        length = self._first_length(stream)
        skipped = len(stream.tokens) - length
        first = min(_FIRST_TOKENS, length // 2)
        tokens = stream.tokens[:first] + stream.tokens[first + skipped :]
        context = DraftContext(stream, tokens, skipped, length, BlockTable(self.pool.layout))
        if stream.salt is not None:
            context.keys = block_keys(tokens[:-1], stream.salt)
        cached = self.pool.match_prefix(context.keys)
        self.pool.pin(context.block_table, [range(cached)], context.keys[:cached])
        context.num_computed = cached * BLOCK_TOKENS
        self._contexts[stream] = context
        return context

    def _insert_prefix(self, context: DraftContext) -> None:
        """Caches a context's complete blocks, for the next turn of its chat. It has no draft."""
        salt = context.stream.salt
        complete = context.num_computed // BLOCK_TOKENS
        if complete > context.block_table.num_cached_blocks and salt is not None:
            context.keys = block_keys(context.tokens, salt, context.keys)
            self.pool.insert_prefix(context.block_table, context.keys[:complete])


def _states_for(depth: int) -> int:
    """Counts a context's states in one step: its first, one for catching up, and the guesses'."""
    return 2 + depth
