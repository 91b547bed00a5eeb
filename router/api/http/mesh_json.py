"""The models and the nodes as `GET /mesh` shows them."""

from kvrelay.v1.node_pb2 import PassStatus, StoreStatus
from router.catalogue import Catalogue
from router.deployment import Deployment
from router.mesh.nodes.expectation import Role
from router.mesh.nodes.ledger import Ledger
from router.mesh.nodes.node import State
from router.mesh.nodes.pool import NodePool
from router.requests.schema import Json


def mesh_json(pool: NodePool, catalogue: Catalogue) -> Json:
    # A node that two deployments share has the first one's name, and a refused one its own.
    names = {node: each.model.name for each in reversed(list(catalogue)) for node in each.registry}
    nodes = [
        {"model": names.get(node) or node.model or None}
        | _entry(node.ledger, node.role, node.state, node.reason, node.recent.means())
        | {"routes": node.routes.describe()}
        for node in pool
    ]
    nodes += [
        {"model": None} | _entry(Ledger(name), role, "down", reason) | {"routes": []}
        for (role, name), reason in pool.unresolved.items()
    ]
    named = catalogue.by_name().values()
    return {"models": [_model(each, each in named) for each in catalogue], "nodes": nodes}


def _model(deployment: Deployment, has_name: bool) -> Json:
    is_outgoing = not has_name and deployment.state == "ready"
    return {
        "name": deployment.model.name,
        "root": deployment.model.root,
        "adapters": {name: each.digest for name, each in deployment.model.adapters.items()},
        "task": deployment.model.task,
        "state": "draining" if is_outgoing else deployment.state,
        "reason": deployment.listing.failure or None,
        "open_requests": deployment.open_requests,
        "nodes": [node.address for node in deployment.registry],
        "timeline": deployment.metrics.activity.timeline(),
        "first_tokens": deployment.metrics.activity.first_tokens(),
    }


def _entry(
    ledger: Ledger, role: Role, state: State, reason: str | None, recent: Json | None = None
) -> Json:
    status = ledger.status
    return {
        "address": ledger.address,
        "role": role,
        "state": state,
        "reason": reason,
        "release": status.release,
        "device": status.device,
        "kernels": status.kernels,
        "cpus": status.cpus,
        "max_model_len": status.max_model_len,
        "running": status.running,
        "waiting": status.waiting,
        "backlog_seconds": ledger.backlog_seconds,
        "cost": {
            "fixed_seconds": status.cost.fixed_seconds,
            "per_token_seconds": status.cost.per_token_seconds,
            "per_token_squared_seconds": status.cost.per_token_squared_seconds,
        },
        "link_token_seconds": dict(ledger.links.link_token_seconds),
        "failed_links": dict(ledger.links.failed_links),
        "chains": status.chains,
        "adapters": list(status.adapters),
        "takes_pictures": ledger.takes_pictures,
        "picture_refusal": status.prefill.picture_refusal or None,
        "passes": [_pass(each) for each in status.passes],
        "kv_tokens_held": status.kv_tokens_held,
        "kv_tokens_cached": status.kv_tokens_cached,
        "kv_tokens_total": status.kv_tokens_total,
        "snapshots": ledger.num_snapshots,
        "computed_tokens": status.counters.computed_tokens,
        "encoded_pictures": status.counters.encoded_pictures,
        "kv_bytes": status.counters.kv_bytes,
        "exposed_transfer_seconds": status.counters.exposed_transfer_seconds,
        "preemptions": status.counters.preemptions,
        "busy_seconds": status.counters.busy_seconds,
        "prompt_seconds": status.counters.prompt_seconds,
        "waited_seconds": status.counters.waited_seconds,
        "memory_hit_tokens": status.counters.memory_hit_tokens,
        "disk_hit_tokens": status.counters.disk_hit_tokens,
        "peer_hit_tokens": status.counters.peer_hit_tokens,
        "store": _store(status.store) if status.HasField("store") else None,
        "recent": recent,
    }


def _store(status: StoreStatus) -> Json:
    return {
        "stored_bytes": status.stored_bytes,
        "max_bytes": status.max_bytes,
        "limit_bytes": status.limit_bytes,
        "load_token_seconds": status.load_token_seconds,
        "read_bytes": status.read_bytes,
        "written_bytes": status.written_bytes,
        "pending_writes": status.pending_writes,
        "dropped_writes": status.dropped_writes,
        "faults": status.faults,
        "failure": status.failure or None,
    }


def _pass(status: PassStatus) -> Json:
    known = status.state in PassStatus.State.values()
    state = PassStatus.State.Name(status.state if known else PassStatus.STATE_UNSPECIFIED)
    return {
        "request_id": status.request_id,
        "state": state.removeprefix("STATE_").lower(),
        "begin": status.begin,
        "end": status.end,
        "share": status.share,
        "remaining_seconds": status.remaining_seconds,
    }
