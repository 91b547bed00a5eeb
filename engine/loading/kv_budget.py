"""How much KV a node holds, and so how long a sequence can be."""

import logging
import math
from typing import NamedTuple

from engine.kv.spec import CacheSpec
from engine.settings import EngineSettings
from kvrelay.internal.errors import SetupError
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.internal.units import format_size

log = logging.getLogger(__name__)

# Of the memory that the weights leave. The rest is for activations and for everyone else.
DEFAULT_SHARE = 0.5
# Nodes that claim memory cannot know how many will follow. Each takes a part of what is left of a
# larger share: 27%, 18%, 12% and so on.
_CLAIMABLE_SHARE = 0.8
_CLAIMED_PART = 1 / 3
# Of the cache of a model with recurrent layers, for its sequences' states and for snapshots.
_STATE_SHARE = 0.5
_LEAST_STATE_SLOTS = 8


class HostMemory(NamedTuple):
    free_bytes: int  # before the first of its nodes began, less the others' own copies of weights
    claimed_bytes: int  # by the others' KV caches


class KvBudget(NamedTuple):
    tokens: int  # that have KV in every layer
    max_model_len: int
    state_slots: int = 0
    state_bytes: int = 0  # of those slots
    why_shrunk: str = ""  # for the log, if memory and no flag keeps max_model_len below the model's


def plan_budget(
    settings: EngineSettings,
    model_limit: int,
    spec: CacheSpec,
    weight_bytes: int,
    free_bytes: int,
    host: HostMemory | None = None,
) -> KvBudget:
    token_bytes = spec.full_token_bytes
    weight_bytes += settings.draft_memory_bytes * settings.weight_copies
    left = free_bytes - weight_bytes
    if left <= 0:
        raise SetupError(
            f"The weights{and_draft(settings)} take {format_size(weight_bytes)}, but "
            f"{format_size(free_bytes)} of memory is free. Try --quantization int8 or int4."
        )
    default = left * DEFAULT_SHARE / settings.local_nodes
    takers = "the weights"
    if host:
        shared = host.free_bytes - weight_bytes
        unclaimed = shared * _CLAIMABLE_SHARE - host.claimed_bytes
        one_sequence = sequence_bytes(settings, spec, settings.max_model_len or BLOCK_TOKENS)
        one_sequence += BLOCK_TOKENS * token_bytes
        default = min(default, unclaimed, max(unclaimed * _CLAIMED_PART, one_sequence))
        left = max(min(left, shared - host.claimed_bytes), 0)
        takers = "the weights and other nodes"
    allowed = settings.kv_cache_memory_bytes or max(int(default), 0)
    if allowed * settings.local_nodes > left:
        raise SetupError(
            f"--kv-cache-memory-bytes comes to {format_size(allowed * settings.local_nodes)} "
            f"on this host, but {takers} leave {format_size(left)} free."
        )
    state_slots = _state_slots(settings, spec, allowed)
    state_bytes = _bytes_of_slots(spec, state_slots)
    tokens = max(allowed - state_bytes, 0) // (token_bytes * BLOCK_TOKENS) * BLOCK_TOKENS
    longest = tokens
    if chunk := settings.paged_chunk_tokens:  # windows let a sequence be longer than that
        longest = max(tokens, spec.longest_within(tokens * token_bytes, chunk, model_limit))
    wanted = settings.max_model_len or min(model_limit, max(longest, BLOCK_TOKENS))
    if wanted > model_limit:
        raise SetupError(
            f"--max-model-len is {wanted:,}, but the model's limit is {model_limit:,}. "
            "Lower it, or, if the model is made to go further, give its RoPE scaling or "
            f"""its length: --hf-overrides '{{"max_position_embeddings": {wanted}}}'."""
        )
    if wanted > longest:
        beside = f" beside {format_size(state_bytes)} of recurrent states" if state_slots else ""
        raise SetupError(
            f"A KV cache of {format_size(allowed)} holds {longest:,} tokens{beside}, "
            f"and one sequence may need {wanted:,}. "
            "Raise --kv-cache-memory-bytes, or lower --max-model-len."
        )
    why_shrunk = ""
    if wanted < model_limit and not settings.max_model_len:
        why_shrunk = (
            f"The context is {wanted:,} tokens, and not the model's {model_limit:,}, because a KV "
            f"cache of {format_size(allowed)} holds no more. Raise --kv-cache-memory-bytes: the "
            f"whole context needs {_mebibytes_for(settings, spec, model_limit)}MiB."
        )
    return KvBudget(tokens, wanted, state_slots, state_bytes, why_shrunk)


def log_states(budget: KvBudget) -> None:
    if budget.state_slots:
        size = format_size(budget.state_bytes)
        log.info("Recurrent states and snapshots %s (%s slots)", size, f"{budget.state_slots:,}")


def and_draft(settings: EngineSettings) -> str:
    """Returns the words that add a draft model, if there is one, to a message about memory."""
    return " and the draft model" if settings.draft_memory_bytes else ""


def sequence_bytes(settings: EngineSettings, spec: CacheSpec, length: int) -> int:
    """Returns the smallest budget that takes a sequence this long."""
    return _kv_bytes(settings, spec, length) + _bytes_of_slots(spec, _LEAST_STATE_SLOTS)


def _mebibytes_for(settings: EngineSettings, spec: CacheSpec, length: int) -> int:
    """Returns a budget that gives a context this long without --max-model-len."""
    kv_share = 1 - _STATE_SHARE if spec.state_bytes else 1
    beside_states = _kv_bytes(settings, spec, length) / kv_share
    return math.ceil(max(beside_states, sequence_bytes(settings, spec, length)) / 2**20)


def _state_slots(settings: EngineSettings, spec: CacheSpec, allowed: int) -> int:
    """Gives recurrent states their share of the budget, less what --max-model-len needs of it."""
    if not spec.state_bytes:
        return 0
    left = allowed - _kv_bytes(settings, spec, settings.max_model_len or 0)
    share = min(int(allowed * _STATE_SHARE), left)
    return max(share // spec.state_bytes - 1, _LEAST_STATE_SLOTS)


def _bytes_of_slots(spec: CacheSpec, slots: int) -> int:
    return (1 + slots) * spec.state_bytes  # the state of zeros takes one too


def _kv_bytes(settings: EngineSettings, spec: CacheSpec, length: int) -> int:
    """Returns the whole blocks' worth of bytes that the KV of a sequence this long takes."""
    block_bytes = BLOCK_TOKENS * spec.full_token_bytes
    blocks = -(-length // BLOCK_TOKENS)
    if chunk := settings.paged_chunk_tokens:
        blocks = min(blocks, -(-spec.bytes_for(length, chunk) // block_bytes))
    return blocks * block_bytes
