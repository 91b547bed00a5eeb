"""A node's place in a chain: checks the links before it, and fetches their KV into its slot.

Links send each other every position of a windowed layer, since the last caches the whole prefix.
Of a recurrent layer they send the state at their end, from which the next link goes on.
"""

import itertools
import time
from collections.abc import Callable

import grpc
from opentelemetry.trace import Span

from engine.kv.static import StaticKv
from engine.kv.transfer.receiver import BadTransferError, Receiver
from kvrelay.internal.node.failed_links import LINK_FAULTS, failed_link_of
from kvrelay.internal.scheduling.pictures import outside_pictures, overlapping
from kvrelay.internal.settings import parse_address
from kvrelay.internal.telemetry import traces
from kvrelay.v1.common_pb2 import NodeIdentity
from kvrelay.v1.prefill_pb2 import (
    KV_DTYPE_INT8,
    KV_DTYPE_UNSPECIFIED,
    Commit,
    PrefillRequest,
)
from kvrelay.v1.prefill_pb2_grpc import PrefillStub
from prefill_node.links import Links


class LinkError(Exception):
    """The link before this one did not deliver its KV."""

    def __init__(self, message: str, address: str) -> None:
        """`address` is that of the link at fault, which may be an earlier one still."""
        super().__init__(message)
        self.address = address


def check_chain(request: PrefillRequest, own: NodeIdentity) -> None:
    """Raises ValueError, with a message for the caller, if the request's chain is malformed."""
    bounds = [0, *(link.end for link in request.chain), len(request.token_ids)]
    if any(begin >= end for begin, end in itertools.pairwise(bounds)):
        raise ValueError("Every node of a chain must get at least one token, in order.")
    for index, link in enumerate(request.chain):
        if outside_pictures(request.pictures, link.end) != link.end:
            raise ValueError(f"Link {index} of the chain ends inside a picture.")
        if link.expected.fingerprint != own.fingerprint:
            raise ValueError(f"Link {index} of the chain has another model's fingerprint.")
        try:
            parse_address(link.address)
        except ValueError as error:
            raise ValueError(f"Link {index} of the chain has a bad address: {error}.") from error


class Upstream:
    """The call to the link before this node, for one request."""

    def __init__(self, request: PrefillRequest, links: Links, span: Span, *, as_int8: bool) -> None:
        *earlier, link = request.chain
        self._address = link.address
        self._links = links
        self._metadata = links.membership.metadata + traces.metadata(span)
        self._arrival = time.monotonic() - request.age_seconds
        self._request = PrefillRequest(
            request_id=request.request_id,
            expected=link.expected,
            token_ids=request.token_ids[: link.end],
            priority=request.priority,
            tenant=request.tenant,
            cache_salt=request.cache_salt,
            adapter=request.adapter,
            dtype=KV_DTYPE_INT8 if as_int8 else KV_DTYPE_UNSPECIFIED,
            chain=earlier,
            from_link=True,
            fork_points=request.fork_points,
            pictures=overlapping(request.pictures, 0, link.end),
        )

    async def fetch(
        self,
        kv: StaticKv,
        slot: int,
        state_slot: int,
        cached: int,
        on_chunk: Callable[[int, int], None],
    ) -> Commit:
        """Fills the slot from its `cached` tokens to the link's end, or raises LinkError.

        `on_chunk` is told how many layers are complete, and the position that the next has reached.
        It never counts the last layer, which only the commit completes. Nothing but this coroutine
        writes, so cancelling it ends the writes.
        """
        self._request.held_tokens = cached
        self._request.age_seconds = time.monotonic() - self._arrival
        wanted = range(cached, len(self._request.token_ids))
        receiver = Receiver(kv, [slot], wanted, state_slot=state_slot)
        address = self._address
        links = self._links
        try:
            # A connection for each transfer, as on a decode node. Closing it cancels the call.
            async with links.membership.open_channel(address, bulk=True) as channel:
                layers = 0
                last_chunk_at = time.monotonic()
                call = PrefillStub(channel).Prefill(self._request, metadata=self._metadata)
                async for response in call:
                    if response.HasField("commit"):
                        receiver.commit()
                        return response.commit
                    if response.HasField("chunk"):
                        now = time.monotonic()
                        receiver.write(response.chunk)
                        if response.chunk.back_to_back:
                            tokens = receiver.tokens_in(response.chunk)
                            links.timings.note(address, now - last_chunk_at, tokens, now)
                        last_chunk_at = now
                    if response.HasField("state"):
                        receiver.write_state(response.state)
                        last_chunk_at = time.monotonic()
                    while layers + 1 < kv.spec.layers and receiver.filled(layers) == wanted.stop:
                        layers += 1
                    on_chunk(layers, receiver.filled(layers))
            raise BadTransferError("the stream ended without a commit")
        except BadTransferError as error:
            raise LinkError(f"The link at {address} failed: {error}.", address) from error
        except grpc.aio.AioRpcError as error:
            detail = f"{error.code().name}: {error.details()}"
            if error.code() in LINK_FAULTS:
                links.failed.add(address, detail)
            at_fault = failed_link_of(error) or address
            raise LinkError(f"The link at {address} failed: {detail}", at_fault) from error
