"""The time that a stretch of prompt takes, as nodes and routers both reckon it."""

from kvrelay.v1.node_pb2 import CostModel


def compute_seconds(cost: CostModel, begin: int, end: int) -> float:
    """The time to compute positions [begin, end) when the KV before them is there."""
    linear = cost.per_token_seconds * (end - begin)
    return linear + cost.per_token_squared_seconds * (end * end - begin * begin)
