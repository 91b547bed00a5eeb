"""Starts real nodes for a model with recurrent layers, and asks them over gRPC."""

from contextlib import asynccontextmanager
from dataclasses import replace

from prefill_node.service import PrefillNode
from prefill_node.settings import PrefillSettings
from tests.decode_node.sampling.harness import decode_node
from tests.states.harness import (
    PROMPT,
    VOCABULARY,
)
from tests.support.scripted import until

STEP_TOKENS = 200  # so that snapshots fall within steps
WARM = {"temperature": 1, "seed": 5}


@asynccontextmanager
async def prefill_node(engine, kind=PrefillNode, **settings):
    node = kind(engine, PrefillSettings(model="", **settings))
    async with node.serving("127.0.0.1", 0) as address:
        node.target = {"address": address, "expected": node.identity}
        yield node
        await until(lambda: not node.unfinished_work())


def decoder(engine, **settings):
    return decode_node(engine, None, max_num_batched_tokens=STEP_TOKENS, **settings)


def ask(decode, prompt=PROMPT, prefill=None, sampling=None, **fields):
    usual = {"max_tokens": 4, "top_logprobs": VOCABULARY, "prefill": prefill and prefill.target}
    return decode.generate(sampling, prompt_token_ids=prompt, **usual | fields)


async def computed(*nodes):
    """Counts the tokens that the nodes have computed, once they are idle."""
    nodes = [getattr(each, "node", each) for each in nodes]
    await until(lambda: not any(node.load().request_ids for node in nodes))
    return sum(node.load().counters.computed_tokens for node in nodes)


def with_room(engine, **budget):
    return replace(engine, budget=engine.budget._replace(**budget))
