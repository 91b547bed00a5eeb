"""Keeps the KV caches of the nodes that share a --claims-dir within their host's memory."""

from collections.abc import Callable

from engine.loading.kv_budget import HostMemory, KvBudget
from kvrelay.internal.host.cgroup import host_free_bytes
from kvrelay.internal.host.claims import Claims


def claim_budget(
    claims: Claims,
    plan: Callable[[HostMemory], KvBudget],
    token_bytes: int,
    weight_bytes: int,
    shared_as: str | None,
    draft_bytes: int = 0,
) -> KvBudget:
    """Plans a KV cache beside the other nodes' claims, and records this node's.

    A cache is touched on demand, so the system's count of free memory does not show it. Weights
    that are shared under one name count once. A draft model counts as part of the cache.
    """
    copy = shared_as or claims.name
    with claims.deciding() as others:
        # What is free at this moment lacks part of the others' claims, which would count twice.
        free = others[0]["host_free_bytes"] if others else host_free_bytes()
        copies = {c["weights"]: c["weight_bytes"] for c in others if c["weights"] != copy}
        budget = plan(HostMemory(free - sum(copies.values()), sum(c["kv_bytes"] for c in others)))
        kv_bytes = budget.tokens * token_bytes + budget.state_bytes + draft_bytes
        own = {"kv_bytes": kv_bytes, "weight_bytes": weight_bytes}
        claims.hold({"host_free_bytes": free, "weights": copy, **own})
    return budget
