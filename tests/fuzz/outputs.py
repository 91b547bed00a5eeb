"""What the targets for tool calls and reasoning share: a model's output, cut in several ways."""

import itertools
import random

from tests.router.model.dialect.support import parse


def parse_every_way(dialect, text, tools, **options):
    """Returns what is found, which must not depend on how the text is cut into pieces."""
    cuts = sorted(random.Random(text).choices(range(len(text) + 1), k=6))
    pieces = [text[begin:end] for begin, end in itertools.pairwise([0, *cuts, len(text)])]
    whole = parse(dialect, [text], tools, **options)
    assert parse(dialect, pieces, tools, **options) == whole
    assert parse(dialect, list(text), tools, **options) == whole
    # A reply is UTF-8, in which half of a surrogate pair cannot be sent.
    "".join([whole.reasoning, whole.text, *itertools.chain(*whole.calls)]).encode()
    return whole


def greek(text):
    """Returns the Greek letters, which are no part of any markup."""
    return [letter for letter in text if "α" <= letter <= "ω"]  # noqa: RUF001
