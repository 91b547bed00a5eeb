"""Any output is split into thought and answer without an error, and alike however it is cut.

No word is lost or moved, and the thought ends at its first closing marker. An input is a byte for
the style, a byte of options, and the model's output.
"""

import functools

from router.model.dialect import Dialect
from router.model.dialect.formats import hermes
from router.model.dialect.reasoning import STYLES
from router.model.tokenizer import Tokenizer
from tests.fuzz.outputs import greek, parse_every_way
from tests.router.model.dialect.support import SPELLINGS, backend


def _example(style):
    opener, closer, *_ = *style.answer_tags, "", ""
    return f"\n{style.openers[0]}\nλέξη.\n{style.closers[0]}\n\n{opener}ψυχή {closer}".encode()


SEEDS = [
    bytes([index, options]) + _example(style)
    for index, style in enumerate(STYLES)
    for options in (0, 3, 8)
]
WORDS = [
    *(word for style in STYLES for word in style.openers + style.closers + style.answer_tags),
    *("λ", "ψ", "\n", " ", "\u2003", "<tool_call>", "</"),
]


@functools.cache
def _dialect(style, spelling):
    return Dialect(hermes.FORMAT, style, "", Tokenizer(backend(spelling)))


def check(data):
    style, options = data[:2].ljust(2, b"\0")
    style = STYLES[style % len(STYLES)]
    spelling = SPELLINGS[(options >> 2) % len(SPELLINGS)]
    tail = style.openers[0] if options & 1 else ""  # the prompt may have opened the thought
    text = data[2:].decode(errors="replace")

    found = parse_every_way(
        _dialect(style, spelling), text, None, tail=tail, constrained=bool(options & 2)
    )
    assert not found.calls
    assert greek(found.reasoning + found.text) == greek(text)
    if tail or text.lstrip().startswith(style.openers):
        thought = min((text.partition(closer)[0] for closer in style.closers), key=len)
        assert greek(found.reasoning) == greek(thought)
    else:
        assert not found.reasoning
        assert spelling == "special" or found.text == text
