"""Guesses where later prompts will part from this one, for models that need snapshots there."""

import contextlib
from collections.abc import Callable, Set

_FIRST_MESSAGES = 2  # the system message, and then a task or a document
_ANSWER_OPENING_TOKENS = 16  # the most that a template adds after the last message
_LEAST_DOCUMENT_TOKENS = 256
_MOST_QUESTION_TOKENS = 256
_QUESTION_LINES = 2  # as in "Question: ...", and then "Answer:"


def fork_points(
    token_ids: list[int], eos_ids: Set[int], token_bytes: Callable[[int], bytes]
) -> list[int]:
    """Returns the ends of the first messages, and of any document in the last.

    Templates end a message with an EOS token. A document is a long text before a line or two.
    """
    return [*_message_ends(token_ids, eos_ids), *_document_ends(token_ids, eos_ids, token_bytes)]


def _message_ends(token_ids: list[int], eos_ids: Set[int]) -> list[int]:
    ends = []
    for eos in eos_ids:
        end = 0
        with contextlib.suppress(ValueError):
            for _ in range(_FIRST_MESSAGES):
                end = token_ids.index(eos, end) + 1
                ends.append(end)
    return sorted(ends)[:_FIRST_MESSAGES]


def _document_ends(
    token_ids: list[int], eos_ids: Set[int], token_bytes: Callable[[int], bytes]
) -> list[int]:
    """Finds the line breaks before the last message's last lines, if much text comes first."""
    length = len(token_ids)
    opening = range(max(length - _ANSWER_OPENING_TOKENS, 0), length)
    end = next((index for index in reversed(opening) if token_ids[index] in eos_ids), length)
    question = range(max(end - _MOST_QUESTION_TOKENS, _LEAST_DOCUMENT_TOKENS), end)
    breaks = [index for index in question if b"\n" in token_bytes(token_ids[index])]
    # A break is left out of the prefix, since it may join the next token.
    starts = [index for index in breaks if index - 1 not in breaks][-_QUESTION_LINES:]
    return [
        index
        for index in starts
        if eos_ids.isdisjoint(token_ids[index - _LEAST_DOCUMENT_TOKENS : end])
    ]
