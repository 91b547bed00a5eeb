"""Tiny models with recurrent layers, and the prompts that their tests share."""

import random

from tests.engine.families import CASES
from tests.support.models.checkpoints import save_tiny

VOCABULARY = 301
TOLERANCE = 5e-4


def tokens(count, seed):
    return random.Random(seed).choices(range(VOCABULARY), k=count)


PROMPT = tokens(1150, 0)
PROMPT_END = 1120  # its snapshot
OTHER = tokens(90, 1)


def save_hybrid(folder, case="qwen3_5_text", **more):
    model_type, config = CASES[case]
    return save_tiny(folder, model_type, **config | {"vocab_size": VOCABULARY} | more)
