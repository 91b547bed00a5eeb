"""Guesses that a sequence goes on as it did where its last few tokens appeared before."""

from collections.abc import Sequence

_LEARNING_RATE = 0.25
# After more unseen tokens than this, it starts afresh rather than search at each of them.
_MOST_TO_REPLAY = 32


class NgramLookup:
    def __init__(self, shortest: int, longest: int) -> None:
        # How often its next token has been right of late. It guesses whether or not the guess is
        # run, so it learns for free that a stream has begun to quote.
        self.hit_rate = 0.5
        self._lengths = range(shortest, longest + 1)
        self._text = ""  # a character for each token, because str.rfind is a fast search
        self._source: int | None = None  # the index of the token that it expects next

    def follow(self, tokens: Sequence[int]) -> None:
        """Catches up with the sequence. `tokens` is all of it, and it only grows."""
        new = "".join(map(chr, tokens[len(self._text) :]))
        if not self._text or len(new) > _MOST_TO_REPLAY:
            self._text += new
            self._source = self._search()
            return
        for token in new:
            self._text += token
            if self._source is not None:
                hit = self._text[self._source] == token
                self.hit_rate += (hit - self.hit_rate) * _LEARNING_RATE
                if hit:
                    self._source += 1
                    continue
            self._source = self._search()

    def guess(self, count: int) -> list[int]:
        """Returns the next `count` tokens, or none if the last few have not appeared before."""
        if self._source is None:
            return []
        # A source near the end runs into the guess itself, so the sequence is taken to be looping.
        ahead = self._text[self._source : self._source + count]
        return [ord(ahead[index % len(ahead)]) for index in range(count)]

    def _search(self) -> int | None:
        """Finds where the latest of the longest matches ends, in about one pass over the text."""
        text = self._text
        source = None
        for length in self._lengths:
            # A longer match ends where a shorter one does, so never after the latest of those.
            start = text.rfind(text[-length:], 0, source or len(text) - 1)
            if start < 0:
                break
            source = start + length
        return source
