"""What `serve` does about nodes that its router refuses. test_serve.py has real processes."""

from unittest import mock

import pytest

from kvrelay.internal.errors import SetupError
from launcher.processes import serve
from launcher.processes.router_client import NodeState
from router.settings import RouterSettings

READY, GONE, REFUSED = "", "unreachable: connection refused", "refused: its config digest is 1"
ROLES = {"p:1": "prefill", "d:1": "decode", "d:2": "decode"}


def supervise(*looks):
    """Returns how often all were restarted. A look has a reason for each node, or no answer."""
    client = mock.Mock(settings=RouterSettings(model="m", prefill=("p:1",), decode=("d:1", "d:2")))
    client.nodes.side_effect = [
        [
            NodeState(role, address, not reason, reason)
            for (address, role), reason in zip(ROLES.items(), look, strict=False)
        ]
        for look in looks
    ]
    children = mock.Mock()
    with pytest.raises(StopIteration):  # the looks have run out
        serve._supervise(client, children)
    return children.restart_all.call_count


def test_all_are_restarted_only_when_every_decode_node_is_refused():
    ready = [READY] * 3
    assert supervise(ready, [], [REFUSED, REFUSED, READY], [READY, REFUSED, GONE]) == 0
    assert supervise(ready, [READY, REFUSED, REFUSED], [], [GONE] * 3, ready, ready) == 1


def test_a_refusal_during_a_start_is_an_error():
    with pytest.raises(SetupError, match="prefill node p:1 is refused: its config digest"):
        supervise([GONE] * 3, [REFUSED, READY, READY])
