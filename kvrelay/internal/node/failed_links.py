"""The prefill nodes that this one has failed to get KV from. Routers avoid those pairs."""

import asyncio
import contextlib
import logging

import grpc

from kvrelay.internal.host import awake
from kvrelay.internal.net.membership import Membership
from kvrelay.v1.node_pb2 import WatchRequest
from kvrelay.v1.node_pb2_grpc import NodeStub

log = logging.getLogger(__name__)

# Any other code is the prefill node's answer to one request.
LINK_FAULTS = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNAUTHENTICATED)
# In the trailing metadata of a chain that has failed: the address of the link at fault.
FAILED_LINK_KEY = "kvrelay-failed-link"

_PROBE_SECONDS = 1.0
_ANSWER_SECONDS = 5.0
_FORGET_SECONDS = 600.0  # since the address may be gone for good


def failed_link_of(error: grpc.aio.AioRpcError) -> str:
    """Returns the earlier link that a prefill node blames for its error, or "" if there is none."""
    trailers = error.trailing_metadata() or ()
    return next((str(value) for key, value in trailers if key == FAILED_LINK_KEY), "")


class FailedLinks:
    def __init__(self, membership: Membership) -> None:
        self.reasons: dict[str, str] = {}  # by the prefill node's address
        self._membership = membership
        self._probes: set[asyncio.Task[None]] = set()

    def add(self, address: str, reason: str) -> None:
        """Lists the link until a probe gets through, so that no request has to find out."""
        if address not in self.reasons:
            log.warning("The link to the prefill node %s has failed: %s", address, reason)
            probe = asyncio.create_task(self._probe(address))
            self._probes.add(probe)
            probe.add_done_callback(self._probes.remove)
        self.reasons[address] = reason

    async def _probe(self, address: str) -> None:
        with contextlib.suppress(TimeoutError):
            async with awake.timeout(_FORGET_SECONDS):
                while not await self._answers(address):
                    pass
            log.info("The prefill node %s answers again", address)
        del self.reasons[address]

    async def _answers(self, address: str) -> bool:
        await asyncio.sleep(_PROBE_SECONDS)
        with contextlib.suppress(grpc.aio.AioRpcError):
            async with self._membership.open_channel(address) as channel:
                # Unlike a health check, this tries the token too.
                async for _ in NodeStub(channel).Watch(
                    WatchRequest(), metadata=self._membership.metadata, timeout=_ANSWER_SECONDS
                ):
                    return True
        return False
