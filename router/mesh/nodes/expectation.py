"""What a node must be to join a model's registry."""

from typing import Literal

from kvrelay.internal.checkpoint.task import ENCODER_TASKS
from kvrelay.internal.net.rpc import PROTOCOL_VERSION
from kvrelay.v1 import node_pb2
from kvrelay.v1.common_pb2 import Fingerprint

Role = Literal["prefill", "decode"]

_ROLES = {node_pb2.NODE_ROLE_PREFILL: "prefill", node_pb2.NODE_ROLE_DECODE: "decode"}


class Expectation:
    """The protocol and the model that every node must have."""

    def __init__(self, own: Fingerprint, source: str) -> None:
        self.source = source  # MODEL, with its revision
        self._own = own
        # The nodes that the router calls. A model that embeds or scores has no decode node.
        self.serving_role: Role = "prefill" if own.encoder.startswith(ENCODER_TASKS) else "decode"
        # A router reads a sample of the weights at most, so the first such node sets this.
        self.weights = ""
        self._weights_from = ""

    def adopt_weights(self, address: str, status: node_pb2.NodeStatus) -> None:
        """Expects this node's weights of all nodes, unless some are expected already."""
        if not self.weights:
            self.weights = status.identity.fingerprint.weights
            self._weights_from = address

    def is_certain_of(self, status: node_pb2.NodeStatus) -> bool:
        """Whether more than its config and its tokenizer shows that a node which fits has it."""
        return bool(self._own.weight_sample or self.weights) or status.model == self.source

    def mismatch(self, role: Role, status: node_pb2.NodeStatus) -> str | None:
        """Says why the node may not join, or returns None if it may."""
        theirs = status.identity.fingerprint
        checks = [
            ("protocol version", status.protocol_version, PROTOCOL_VERSION),
            ("role", _ROLES.get(status.role, "unknown"), role),
            ("config digest", theirs.config, self._own.config),
            ("tokenizer digest", theirs.tokenizer, self._own.tokenizer),
            ("task", theirs.encoder or "generate", self._own.encoder or "generate"),
        ]
        if self._own.weight_sample:
            sample = theirs.weight_sample or "none"  # as with dummy weights
            checks.append(("checkpoint's weight sample", sample, self._own.weight_sample))
        for what, found, expected in checks:
            if found != expected:
                return f"its {what} is {found}, and this router expects {expected}"
        if self.weights not in ("", theirs.weights):
            return (
                f"its checkpoint's weights digest is {theirs.weights}, and this router expects "
                f"{self.weights}, as {self._weights_from} had. Restart the router to change that"
            )
        return None
