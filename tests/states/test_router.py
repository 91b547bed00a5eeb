"""What a router makes of recurrent state: where prompts fork, and what a node can resume from."""

import pytest

from kvrelay.internal.scheduling.prefix_keys import block_keys
from kvrelay.internal.scheduling.stored_prefixes import short_key, snapshot_key
from kvrelay.v1.node_pb2 import NodeStatus
from router.mesh.nodes.ledger import Ledger
from router.mesh.routing.candidate import Demand
from router.mesh.routing.estimate import prefill_leg
from router.model.fork_points import fork_points
from tests.states.harness import PROMPT, PROMPT_END

EOS = 0
SYSTEM = b"Be brief.\0"
DOCUMENT = b"A line of the report.\n" * 20 + b"The end."
OPENING = b"\0\nAI:\n"


def before_forks(text):
    """Each byte is a token."""
    return [text[:end] for end in fork_points(list(text), {EOS}, lambda token: bytes([token]))]


def test_a_chat_forks_after_its_system_message_and_after_its_document():
    forks = before_forks(SYSTEM + DOCUMENT + b"\n\nWhy?" + OPENING)
    assert SYSTEM in forks
    assert SYSTEM + DOCUMENT in forks


def test_a_completion_forks_before_its_question():
    assert DOCUMENT in before_forks(DOCUMENT + b"\n\nQuestion: why?\nAnswer:")


def test_a_short_last_message_has_no_document():
    history = SYSTEM + DOCUMENT + b"\0"
    assert before_forks(history + b"So.\0Two\nlines" + OPENING) == [SYSTEM, history]


@pytest.mark.parametrize(
    ("in_memory", "on_disk", "cached"), [([], [], 0), ([15], [], 512), ([15], [7, 31], 1024)]
)
def test_a_prefix_is_predicted_only_up_to_a_snapshot(in_memory, on_disk, cached):
    keys = block_keys(PROMPT, b"")
    status = NodeStatus(state_tokens=100, cost={"per_token_seconds": 0.01})
    status.prefixes.added.extend(keys)
    status.window_prefixes.added.extend(keys[block] for block in in_memory)
    status.store.added.extend([*map(short_key, keys), *(snapshot_key(keys[b]) for b in on_disk)])
    ledger = Ledger("node:1")
    ledger.update(status, now=0)
    leg = prefill_leg(ledger.candidate(), Demand(tokens=len(PROMPT), length=2000, keys=keys), 0)
    assert (leg.cached_tokens, leg.end) == (cached, PROMPT_END)
