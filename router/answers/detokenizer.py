"""Token ids to text, one token at a time."""

import codecs
from collections.abc import Container, Sequence

from router.model.tokenizer import Tokenizer


class Detokenizer:
    """Turns a stream of tokens into text.

    It works on bytes, so a token costs the same however long the text or a broken character is. The
    library's DecodeStream cannot give up what it holds when a stream ends in mid-character.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        preceding: Sequence[int] = (),
        visible_special_ids: Container[int] = (),
        *,
        keep_first_space: bool = False,
    ) -> None:
        """`preceding` is the prompt, if the text continues it. Other special tokens are skipped."""
        self._visible_special_ids = visible_special_ids
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        starts_the_text = not keep_first_space and tokenizer.special_ids.issuperset(preceding)
        self._drop_first_space = starts_the_text and tokenizer.drops_first_space

    def push(self, token_id: int) -> str:
        """Returns the characters that this token completes."""
        if token_id in self._tokenizer.special_ids and token_id not in self._visible_special_ids:
            return ""
        data = self._tokenizer.token_bytes(token_id)
        if self._drop_first_space:
            data = data.removeprefix(b" ")
            self._drop_first_space = False
        return self._utf8.decode(data)

    def flush(self) -> str:
        """Ends the text. Returns U+FFFD if the tokens ended in mid-character."""
        return self._utf8.decode(b"", final=True)
