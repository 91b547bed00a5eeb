"""Any output is parsed without an error, and alike however it is cut.

What makes no call stays text, nothing is sent twice, and any text survives as an argument. An input
is a byte for the format, a byte of options, and the model's output.
"""

import dataclasses
import json
from collections import Counter

from tests.fuzz.outputs import greek, parse_every_way
from tests.router.model.dialect.support import AUTO, SPELLINGS, TEMPLATES, dialect, parse
from tests.router.model.dialect.test_calls import BARE, MARKED
from tests.router.model.dialect.test_properties import FRAGMENTS

_FAMILIES = list(TEMPLATES)
_EXAMPLES = dict(reversed(MARKED))  # each asks for the weather in Oslo

SEEDS = [
    bytes([_FAMILIES.index(family), options]) + f"{before}{output}".encode()
    for family, output in MARKED + BARE
    for options, before in [(0, ""), (8, "λόγος ")]
]
WORDS = [*FRAGMENTS, '"parameters":', '"id":', '"type":', r"\ud800", r"\"", "NaN", "True", "λ"]


def check(data):
    family, options = data[:2].ljust(2, b"\0")
    family = _FAMILIES[family % len(_FAMILIES)]
    spelling = SPELLINGS[(options >> 2) % len(SPELLINGS)]
    tools = dataclasses.replace(AUTO, parallel=not options & 1)
    text = data[2:].decode(errors="replace")

    found = parse_every_way(
        dialect(family, spelling), text, tools, tail="</think>", constrained=bool(options & 2)
    )
    assert not found.reasoning
    assert tools.parallel or len(found.calls) <= 1
    if not found.calls and spelling != "special":  # special tokens are kept from the text
        assert found.text == text
    if "\\" not in text:  # an escape may spell a letter
        sent = found.text + "".join(name + arguments for name, arguments in found.calls)
        assert Counter(greek(sent)) <= Counter(greek(text))
    _check_as_an_argument(family, spelling, text)


def _check_as_an_argument(family, spelling, city):
    example = _EXAMPLES[family]
    if '"Oslo"' in example:
        output = example.replace('"Oslo"', json.dumps(city, ensure_ascii=False))
    else:  # a format of tags cannot carry its own tags
        city = f"({city.replace('<', '')})"
        output = example.replace("Oslo", city)
    found = parse(dialect(family, spelling), [output])
    assert found.decoded[0] == ("weather", {"city": city, "days": 2})
