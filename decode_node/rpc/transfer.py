"""Fetches a prompt's KV from a prefill node."""

import asyncio
import logging
import time

import grpc
from opentelemetry.trace import Span

from decode_node.rpc.link_timings import LinkTimings
from decode_node.rpc.links import FailedLinks
from decode_node.scheduling.sequence import Transfer
from decode_node.step.stream import TransferResult
from engine.kv.paged import PagedKv
from engine.kv.transfer.receiver import BadTransferError, Receiver
from kvrelay.internal.net.membership import Membership
from kvrelay.internal.telemetry import traces
from kvrelay.v1.decode_pb2 import DecodeRequest, Interruption
from kvrelay.v1.node_pb2 import NodeCounters, NodeStatus
from kvrelay.v1.prefill_pb2 import KV_DTYPE_INT8, KV_DTYPE_UNSPECIFIED, KvChunk, PrefillRequest
from kvrelay.v1.prefill_pb2_grpc import PrefillStub

log = logging.getLogger(__name__)

# Any other code is the prefill node's answer to this one request.
_LINK_FAULTS = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNAUTHENTICATED)


class Fetcher:
    """It lives on the event loop, and owns what is known of the links."""

    def __init__(self, kv: PagedKv, membership: Membership, *, as_int8: bool) -> None:
        self._kv = kv
        self._membership = membership
        self._as_int8 = as_int8
        self._failed_links = FailedLinks(membership)
        self._timings = LinkTimings(kv.spec.layers, kv.spec.full_token_bytes)
        self._counters = NodeCounters()

    def add_to(self, status: NodeStatus, now: float) -> None:
        """Fills in the status's links, and its counters of transfers."""
        status.decode.MergeFrom(self._timings.message(now))
        status.decode.failed_links.update(self._failed_links.reasons)
        status.counters.MergeFrom(self._counters)

    async def fetch(
        self, request: DecodeRequest, arrival: float, transfer: Transfer, span: Span
    ) -> TransferResult | Interruption:
        """Fills the transfer's pages, or says why it could not.

        Pages are written only from this coroutine, so once it has ended nothing touches them.
        """
        address = request.prefill.address
        cause = Interruption.CAUSE_PREFILL_FAILED
        try:
            # A connection for each transfer costs about a millisecond. In return no transfer queues
            # behind another, none inherits a dead node's reconnect delay, and closing it cancels.
            async with self._membership.open_channel(address, bulk=True) as channel:
                asked = self._prefill_request(request, arrival, transfer)
                return await self._receive(channel, address, asked, transfer, span)
        except BadTransferError as error:
            detail = str(error)
            self._failed_links.add(address, detail)
        except grpc.aio.AioRpcError as error:
            detail = f"{error.code().name}: {error.details()}"
            if error.code() in _LINK_FAULTS:
                cause = Interruption.CAUSE_PREFILL_UNREACHABLE
                self._failed_links.add(address, detail)
        except Exception as error:  # nobody awaits this task, and the request would wait for ever
            fields = {"request_id": request.request_id}
            log.exception("Request %(request_id)s: the transfer failed", fields)
            detail = repr(error)
        return Interruption(cause=cause, detail=f"{address}: {detail}")

    def _prefill_request(
        self, request: DecodeRequest, arrival: float, transfer: Transfer
    ) -> PrefillRequest:
        tokens = [*request.prompt_token_ids, *request.emitted_token_ids]
        return PrefillRequest(
            request_id=request.request_id,
            expected=request.prefill.expected,
            token_ids=tokens[: transfer.positions.stop],
            held_tokens=transfer.positions.start,
            group_begins=transfer.group_begins,
            age_seconds=time.monotonic() - arrival,
            priority=request.priority,
            tenant=request.tenant,
            cache_salt=request.cache_salt,  # that node may cache though this one does not
            dtype=KV_DTYPE_INT8 if self._as_int8 else KV_DTYPE_UNSPECIFIED,
        )

    async def _receive(
        self,
        channel: grpc.aio.Channel,
        address: str,
        request: PrefillRequest,
        transfer: Transfer,
        span: Span,
    ) -> TransferResult:
        receiver = Receiver(
            self._kv, transfer.block_table, transfer.positions, request.group_begins
        )
        started = time.monotonic()
        metadata = self._membership.metadata + traces.metadata(span)
        call = PrefillStub(channel).Prefill(request, metadata=metadata)
        # Early layers land in every page. Their faults must not hold up this loop's streams.
        await asyncio.to_thread(self._kv.populate, transfer.pages)
        last_chunk_at = started
        async for response in call:
            now = time.monotonic()
            if response.HasField("chunk"):
                chunk = response.chunk
                self._counters.kv_bytes += receiver.write(chunk)
                if chunk.back_to_back:
                    self._timings.note(address, now - last_chunk_at, self._tokens_in(chunk), now)
                last_chunk_at = now
            elif response.HasField("commit"):
                receiver.commit()
                commit = response.commit
                exposed = max(now - started - commit.compute_seconds - commit.waited_seconds, 0)
                self._counters.exposed_transfer_seconds += exposed
                span.set_attribute("kvrelay.exposed_transfer_seconds", exposed)
                return TransferResult(
                    seconds=now - started,
                    waited_seconds=max(commit.waited_seconds, 0),
                    cached_tokens=min(commit.cached_tokens, transfer.positions.stop),
                )
        raise BadTransferError("the stream ended without a commit")

    def _tokens_in(self, chunk: KvChunk) -> float:
        """Measures a chunk in tokens that have KV in every layer and head."""
        spec = self._kv.spec
        share = (chunk.heads.end - chunk.heads.begin) / (spec.layers * spec.heads)
        return share * (chunk.positions.end - chunk.positions.begin)
