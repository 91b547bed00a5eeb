"""Text to token ids, and each token to the bytes that it stands for."""

import functools
import itertools
import json
import re
from typing import Any

import tokenizers

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.tokenizer_spec import tokenizer_spec
from kvrelay.internal.errors import SetupError
from router.model.long_text import encode_in_slices

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SLICE = 1 << 19  # characters


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a visible byte as itself, and the others as U+0100 onwards."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + i): b for i, b in enumerate(others)}


_BYTE_OF_LETTER = _byte_level_alphabet()


# From 1.0 on, the library's Tokenizer is only a description. What it compiles to does the work.
_LIBRARY_COMPILES = hasattr(tokenizers.Tokenizer, "compile")


def _make_ready(described: Any) -> Any:
    """Returns what encodes and decodes, without the truncation and padding left from training."""
    if _LIBRARY_COMPILES:
        described.truncation = None
        described.padding = None
        return described.compile()
    described.no_truncation()
    described.no_padding()
    return described


class Tokenizer:
    """Wraps the `tokenizers` library, and hides how its releases 0.x and 1.x differ."""

    def __init__(self, described: tokenizers.Tokenizer) -> None:
        backend = _make_ready(described)
        self._backend = backend
        self.size: int = backend.get_vocab_size()
        self._longest_token = max(map(len, backend.get_vocab()))  # in characters
        added = backend.added_tokens if _LIBRARY_COMPILES else backend.get_added_tokens_decoder()
        self.added_tokens: dict[int, str] = {id_: token.content for id_, token in added.items()}
        self.special_ids = frozenset(id_ for id_, token in added.items() if token.special)
        # Decoders treat a text's first token specially, so a token is decoded behind this anchor.
        self._anchor = self.encode("a", add_special_tokens=False)
        self._anchor_text = backend.decode(self._anchor)
        # SentencePiece puts a space before the first word, and takes it off again when decoding.
        self.drops_first_space = self._decode_after_anchor(self._anchor) == " " + self._anchor_text
        self.token_bytes = functools.cache(self._token_bytes)

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> "Tokenizer":
        path = checkpoint.folder / "tokenizer.json"
        try:
            return cls(tokenizers.Tokenizer.from_str(json.dumps(tokenizer_spec(checkpoint))))
        except Exception as error:  # the library raises nothing narrower
            raise SetupError(f"Cannot read {path}: {error}") from error

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Returns the text's token ids. It releases the GIL."""
        if len(text) <= _SLICE:
            return self._encode_whole(text, add_special_tokens)
        token_ids = encode_in_slices(text, self._encode_whole, self.decode)
        if not add_special_tokens:
            return token_ids
        framed = self._encode_whole("a", add_special_tokens=True)
        start = framed.index(self._anchor[0])
        return framed[:start] + token_ids + framed[start + len(self._anchor) :]

    def _encode_whole(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if _LIBRARY_COMPILES:
            encoding = self._backend.encode(text, add_special_tokens=add_special_tokens)
        else:
            # Only the batch forms release the GIL, and the fast one computes no offsets.
            batch = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
            encoding = batch[0]
        token_ids: list[int] = encoding.ids
        return token_ids

    def encode_pair(self, first: str, second: str) -> tuple[list[int], list[int]]:
        """Returns the token ids of two short texts with the special tokens, and their types."""
        if _LIBRARY_COMPILES:
            encoding = self._backend.encode((first, second))
        else:
            encoding = self._backend.encode(first, second)
        return encoding.ids, encoding.type_ids

    def encode_pieces(self, pieces: list[str], *, add_special_tokens: bool) -> list[int]:
        """Returns the token ids of a text in pieces. No token spans two of them."""
        token_ids = self.encode(pieces[0], add_special_tokens=add_special_tokens)
        # Behind a line break, a later piece does not get the space that begins a text.
        lead = "\n" if self.drops_first_space else ""
        lead_length = len(self.encode(lead, add_special_tokens=False))
        for piece in pieces[1:]:
            token_ids += self.encode(lead + piece, add_special_tokens=False)[lead_length:]
        return token_ids

    def decode(self, token_ids: list[int]) -> str:
        """Returns the tokens' text, special tokens included. It releases the GIL."""
        if _LIBRARY_COMPILES:
            return str(self._backend.decode(token_ids, skip_special_tokens=False))
        return str(self._backend.decode_batch([token_ids], skip_special_tokens=False)[0])

    def spelling(self, token_id: int) -> str | None:
        """Returns the token as the vocabulary writes it, such as "Ġthe" or "<0x0A>"."""
        spelling: str | None = self._backend.id_to_token(token_id)
        return spelling

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Whether the text certainly has more than so many tokens.

        It spares tokenising the largest body whole, which takes many seconds, and gigabytes.
        """
        if len(text) > tokens * self._longest_token:
            return True
        slices = (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
        counts = (len(self.encode(each, add_special_tokens=False)) for each in slices)
        # A cut changes the count a little, hence the margin.
        return len(text) > 2 * _SLICE and any(n > 2 * tokens for n in itertools.accumulate(counts))

    def token_id(self, spelling: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(spelling)
        return token_id

    def _decode_after_anchor(self, token_ids: list[int]) -> str:
        text: str = self._backend.decode(self._anchor + token_ids, skip_special_tokens=False)
        return text.removeprefix(self._anchor_text)

    def _token_bytes(self, token_id: int) -> bytes:
        text = self._decode_after_anchor([token_id])
        if "\ufffd" in text:
            # Part of a character: only the token's spelling tells which bytes.
            spelling = self.spelling(token_id) or ""
            if match := _BYTE_TOKEN.fullmatch(spelling):
                return bytes.fromhex(match[1])
            if all(letter in _BYTE_OF_LETTER for letter in spelling):
                return bytes(_BYTE_OF_LETTER[letter] for letter in spelling)
        return text.encode()
