"""What sliding windows change on a decode node, as that node and its routers both reckon it."""

from collections.abc import Container
from typing import NamedTuple, Self

from kvrelay.internal.scheduling.pictures import Pictures, pictures_end
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, Keys, held_blocks
from kvrelay.internal.scheduling.snapshots import prompt_end
from kvrelay.v1.node_pb2 import SlidingWindow


class Windows(NamedTuple):
    """The layers of which a node keeps only a window. The default describes a model with none."""

    size: int = 0  # the positions that such a layer attends to, the token's own included
    share: float = 0.0  # of a token's KV that is in such layers

    @classmethod
    def of(cls, message: SlidingWindow) -> Self:
        return cls(message.tokens, message.share)

    @classmethod
    def of_state(cls) -> Self:
        """Describes recurrent layers, which to a prefix cache are a window that takes no pages.

        A prefix is usable only if its last block has a snapshot, whose key is the window's key.
        """
        return cls(size=1, share=0.0)

    @property
    def is_state(self) -> bool:
        return self.size > 0 and not self.share

    def message(self) -> SlidingWindow:
        return SlidingWindow(tokens=self.size, share=self.share)

    def kv_tokens(self, tokens: int) -> int:
        """Estimates the KV that a run of tokens leaves, in tokens that have KV in every layer."""
        passed = max(tokens - self.size - BLOCK_TOKENS, 0)
        return tokens - int(self.share * passed)

    def usable_blocks(
        self, keys: Keys, cached: Container[bytes], cached_windows: Container[bytes]
    ) -> int:
        """Counts the leading blocks after which every layer can resume from the cache.

        A layer without a window needs all of them in `cached`. One with a window needs only the
        last few in `cached_windows`.
        """
        if not self.size:
            return held_blocks(keys, cached)
        end = held_blocks(keys, cached) if self.share < 1 else len(keys)
        window_blocks = max(-(-(self.size - 1) // BLOCK_TOKENS), 1)
        while True:
            window = range(max(end - window_blocks, 0), end)
            gap = next((index for index in window if keys[index] not in cached_windows), None)
            if gap is None:
                return end
            end = gap  # the window of any later end would have this gap too

    def transfer_end(self, num_tokens: int, pictures: Pictures = ()) -> int:
        """Returns the position up to which a prompt is fetched. The decode node computes the rest.

        That is the last token, for its logits. With recurrent layers it is a few more, so that the
        state which comes is the snapshot of the prompt's end, on both nodes. It is never
        one of a picture's.
        """
        if self.is_state:
            return max(prompt_end(num_tokens), pictures_end(pictures))
        return num_tokens - 1

    def min_shared_blocks(self, num_tokens: int) -> int:
        """Returns the shortest prefix that is usable after a prompt's KV has been transferred.

        A transfer brings only the window before the block of the prompt's last token.
        """
        blocks = self.transfer_end(num_tokens) // BLOCK_TOKENS
        lacks_first_block = self.size and (blocks - 1) * BLOCK_TOKENS + 1 >= self.size
        return blocks if lacks_first_block else 0
