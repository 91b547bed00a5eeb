"""Keeps the KV caches of the nodes that share a --claims-dir within their host's memory."""

from collections.abc import Callable

from engine.kv.budget import Host, KvBudget
from kvrelay.internal.cgroup import host_free_bytes
from kvrelay.internal.claims import Claims


def claim_budget(claims: Claims, plan: Callable[[Host], KvBudget], token_bytes: int) -> KvBudget:
    """A cache is touched on demand, so the system's count of free memory does not show it."""
    with claims.deciding() as others:
        # Now, part of what the others have claimed is no longer free, and would count twice.
        free = others[0]["host_free_bytes"] if others else host_free_bytes()
        budget = plan(Host(free, sum(claim["kv_bytes"] for claim in others)))
        claims.hold({"host_free_bytes": free, "kv_bytes": budget.tokens * token_bytes})
    return budget
