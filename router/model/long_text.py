"""Tokenises and detokenises in slices. The library takes over 100 bytes for each character."""

from collections.abc import Callable, Sequence

WINDOW = 1 << 18  # characters
# The last tokens of a window could change with the text that follows, so they are done again.
_REDONE_TOKENS = range(256, 288)
_DECODED_TOKENS = 1 << 14
_CONTEXT_TOKENS = 16

Encode = Callable[[str], list[int]]
Decode = Callable[[list[int]], str]


def encode_in_slices(text: str, encode: Encode, decode: Decode) -> list[int]:
    """Returns `encode(text)`, for an `encode` that adds no special tokens.

    A window ends at a token from which the rest encodes alike on its own. If it has no such token,
    it is widened.
    """
    token_ids: list[int] = []
    start = 0
    width = WINDOW
    while start + width < len(text):
        window = text[start : start + width]
        window_ids = encode(window)
        for count in _REDONE_TOKENS:
            tail = decode(window_ids[-count:])
            ends_window = 0 < len(tail) < width // 2 and window.endswith(tail)
            if ends_window and encode(tail) == window_ids[-count:]:
                token_ids += window_ids[:-count]
                start += width - len(tail)
                width = WINDOW
                break
        else:
            width *= 2
    return token_ids + encode(text[start:])


def decode_in_slices(token_ids: Sequence[int], decode: Decode) -> str:
    """Returns `decode(token_ids)`.

    A slice ends after a whole character, and is decoded behind the tokens before it, since decoders
    treat a text's first token specially.
    """
    pieces = []
    start = 0
    context: list[int] = []
    while start < len(token_ids):
        end = start + _DECODED_TOKENS
        last = min(end + _CONTEXT_TOKENS, len(token_ids))
        while end < last and not _whole_ending(token_ids[end - _CONTEXT_TOKENS : end], decode):
            end += 1
        pieces.append(decode([*context, *token_ids[start:end]]).removeprefix(decode(context)))
        context = _whole_ending(token_ids[end - _CONTEXT_TOKENS : end], decode)
        start = end
    return "".join(pieces)


def _whole_ending(token_ids: Sequence[int], decode: Decode) -> list[int]:
    """Returns the fewest last tokens that spell only whole characters, if any do."""
    endings = (list(token_ids[-count:]) for count in range(1, len(token_ids) + 1))
    return next((each for each in endings if "\ufffd" not in decode(each)), [])
