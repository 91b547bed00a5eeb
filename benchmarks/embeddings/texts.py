"""Texts of mixed length, cut from the prose of this project's docs."""

import random
import re
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.task import encoder_spec

_DOCS = Path(__file__).parents[2] / "docs"
_SHORTEST = 8
_LONGEST = 256
_SPARE_TOKENS = 6  # for the special ones, and for a word that is cut


class Texts(NamedTuple):
    texts: list[str]
    tokens: int

    def __str__(self) -> str:
        return f"{len(self.texts)} texts, {self.tokens} tokens"


def mixed_texts(model: str, count: int) -> Texts:
    """Returns texts of 8 to 256 tokens, evenly spread, or up to the model's limit."""
    checkpoint = Checkpoint.find(model, weights=False)
    spec = encoder_spec(checkpoint)
    longest = min((spec and spec.max_tokens) or _LONGEST, _LONGEST)
    tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()

    pages = "\n".join(path.read_text() for path in sorted(_DOCS.glob("*.md")))
    prose = " ".join(re.findall(r"^[A-Z][^|]{60,}?$", pages, re.MULTILINE)).replace("\n", " ")
    offsets = tokenizer.encode(prose, add_special_tokens=False).offsets
    rng = random.Random(0)
    texts = []
    for _ in range(count):
        length = rng.randint(_SHORTEST, longest - _SPARE_TOKENS)
        first = rng.randrange(len(offsets) - length)
        texts.append(prose[offsets[first][0] : offsets[first + length - 1][1]].strip())
    return Texts(texts, sum(map(len, tokenizer.encode_batch(texts))))
