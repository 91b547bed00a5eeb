"""How much KV a node holds, and so how long a sequence can be."""

from typing import NamedTuple

from engine.settings import EngineSettings
from kvrelay.internal.errors import SetupError
from kvrelay.internal.prefix import BLOCK_TOKENS

# Of the memory that the weights leave. The rest is for activations and for everyone else.
DEFAULT_SHARE = 0.5


class KvBudget(NamedTuple):
    tokens: int
    max_model_len: int


def plan_budget(
    settings: EngineSettings, model_limit: int, token_bytes: int, weight_bytes: int, free_bytes: int
) -> KvBudget:
    left = free_bytes - weight_bytes
    if left <= 0:
        raise SetupError(
            f"The weights take {size(weight_bytes)}, but {size(free_bytes)} of memory is free. "
            "Try --quantization int8 or int4."
        )
    allowed = settings.kv_cache_memory_bytes or int(left * DEFAULT_SHARE / settings.local_nodes)
    if allowed * settings.local_nodes > left:
        raise SetupError(
            f"--kv-cache-memory-bytes comes to {size(allowed * settings.local_nodes)} on this "
            f"host, but the weights leave {size(left)} free."
        )
    tokens = allowed // (token_bytes * BLOCK_TOKENS) * BLOCK_TOKENS
    wanted = settings.max_model_len or min(model_limit, max(tokens, BLOCK_TOKENS))
    if wanted > model_limit:
        raise SetupError(
            f"--max-model-len is {wanted:,}, but the model's limit is {model_limit:,}."
        )
    if wanted > tokens:
        raise SetupError(
            f"A KV cache of {size(allowed)} holds {tokens:,} tokens, and one sequence may need "
            f"{wanted:,}. Raise --kv-cache-memory-bytes, or lower --max-model-len."
        )
    return KvBudget(tokens, wanted)


def size(count: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} bytes"
