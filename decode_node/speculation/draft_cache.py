"""What a draft model sees of each stream, and which pages hold its KV for that. No tensors.

A draft model has a small pool of its own, since the KV of a prompt that a prefill node or the
prefix cache supplied is the target's alone. It sees at most `max_model_len` tokens of a stream:
the first few, on which attention leans heavily, and the latest. That bounds its memory, its time
for a step and its time to catch up. When a context is full it starts again, half as long.
"""

from dataclasses import dataclass, field

from decode_node.speculation.drafter import LiveStream
from engine.graph.cache_layout import CacheLayout
from engine.kv.block_pool import BlockPool
from engine.kv.block_table import BlockTable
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


class DraftCache:
    def __init__(self, num_pages: int, layout: CacheLayout, max_model_len: int) -> None:
        """`layout` has no windows, so a block is one page."""
        self.pool = BlockPool(num_pages, layout)
        self._max_model_len = max_model_len
        self._contexts: dict[LiveStream, DraftContext] = {}

    def has_room(self, stream: LiveStream, depth: int) -> bool:
        """Says whether a stream has a context, or could start one for a draft of `depth` tokens."""
        length = self._first_length(stream) + depth
        return stream in self._contexts or length <= self.pool.num_free * BLOCK_TOKENS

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
        return context

    def release(self, stream: LiveStream) -> None:
        if context := self._contexts.pop(stream, None):
            self.pool.free(context.block_table)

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
