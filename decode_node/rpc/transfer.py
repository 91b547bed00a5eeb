"""Fetches a prompt's KV from a prefill node."""

import asyncio
import logging
import time
from dataclasses import dataclass

import grpc
from opentelemetry.trace import Span

from decode_node.scheduling.sequence import Transfer
from decode_node.step.stream import TransferResult
from engine.kv.paged import PagedKv
from engine.kv.transfer.receiver import BadTransferError, Receiver
from kvrelay.internal.net.membership import Membership
from kvrelay.internal.node.failed_links import LINK_FAULTS, FailedLinks, failed_link_of
from kvrelay.internal.node.link_timings import LinkTimings
from kvrelay.internal.telemetry import traces
from kvrelay.v1.decode_pb2 import DecodeRequest, Interruption
from kvrelay.v1.node_pb2 import NodeCounters, NodeStatus, PassStatus
from kvrelay.v1.prefill_pb2 import KV_DTYPE_INT8, KV_DTYPE_UNSPECIFIED, PrefillRequest
from kvrelay.v1.prefill_pb2_grpc import PrefillStub

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Incoming:
    """A transfer under way."""

    request_id: str
    address: str
    positions: range
    received: float = 0.0  # in tokens that have KV in every layer


class Fetcher:
    """It lives on the event loop, and owns what is known of the links."""

    def __init__(
        self, kv: PagedKv, membership: Membership, precision: str, *, as_int8: bool
    ) -> None:
        self._precision = precision
        self._kv = kv
        self._membership = membership
        self._as_int8 = as_int8
        self._failed_links = FailedLinks(membership)
        self._timings = LinkTimings(kv.spec.wire_token_bytes)
        self._incoming: list[_Incoming] = []
        self._counters = NodeCounters()

    def add_to(self, status: NodeStatus, now: float) -> None:
        """Fills in the status's links, its transfers and their counters."""
        load = status.decode
        self._timings.add_to(load, now)
        load.kv_layers = self._kv.spec.layers
        load.failed_links.update(self._failed_links.reasons)
        status.counters.MergeFrom(self._counters)
        for each in self._incoming:
            wanted = max(self._kv.spec.layout.windows.kv_tokens(len(each.positions)), each.received)
            link = load.link_token_seconds.get(each.address, load.default_link_token_seconds)
            status.passes.add(
                request_id=each.request_id,
                state=PassStatus.STATE_RECEIVING,
                begin=each.positions.start,
                end=each.positions.stop,
                cached_tokens=each.positions.start,
                share=each.received / wanted,
                remaining_seconds=(wanted - each.received) * link,
            )

    async def fetch(
        self, request: DecodeRequest, arrival: float, transfer: Transfer, span: Span
    ) -> TransferResult | Interruption:
        """Fills the transfer's pages, or says why it could not.

        Pages are written only from this coroutine, so once it has ended nothing touches them.
        """
        address = request.prefill.address
        cause = Interruption.CAUSE_PREFILL_FAILED
        failed_link = ""
        incoming = _Incoming(request.request_id, address, transfer.positions)
        self._incoming.append(incoming)
        try:
            # A connection for each transfer costs about a millisecond. In return no transfer queues
            # behind another, none inherits a dead node's reconnect delay, and closing it cancels.
            async with self._membership.open_channel(address, bulk=True) as channel:
                asked = self._prefill_request(request, arrival, transfer)
                return await self._receive(channel, incoming, asked, transfer, span)
        except BadTransferError as error:
            detail = str(error)
            self._failed_links.add(address, detail)
        except grpc.aio.AioRpcError as error:
            detail = f"{error.code().name}: {error.details()}"
            failed_link = failed_link_of(error)
            if error.code() in LINK_FAULTS:
                cause = Interruption.CAUSE_PREFILL_UNREACHABLE
                self._failed_links.add(address, detail)
        except Exception as error:  # nobody awaits this task, and the request would wait for ever
            fields = {"request_id": request.request_id}
            log.exception("Request %(request_id)s: the transfer failed", fields)
            detail = repr(error)
        finally:
            self._incoming.remove(incoming)
        return Interruption(cause=cause, detail=f"{address}: {detail}", failed_link=failed_link)

    def _prefill_request(
        self, request: DecodeRequest, arrival: float, transfer: Transfer
    ) -> PrefillRequest:
        tokens = [*request.prompt_token_ids, *request.emitted_token_ids]
        # A GPU's host pages may hold only a part of the prompt, which needs fewer links.
        chain = [link for link in request.prefill.chain if link.end < transfer.positions.stop]
        return PrefillRequest(
            chain=chain,
            request_id=request.request_id,
            expected=request.prefill.expected,
            token_ids=tokens[: transfer.positions.stop],
            held_tokens=transfer.positions.start,
            group_begins=transfer.group_begins,
            fork_points=request.fork_points,
            pictures=request.pictures,
            age_seconds=time.monotonic() - arrival,
            priority=request.priority,
            tenant=request.tenant,
            cache_salt=request.cache_salt,  # that node may cache though this one does not
            adapter=request.adapter,
            dtype=KV_DTYPE_INT8 if self._as_int8 else KV_DTYPE_UNSPECIFIED,
        )

    async def _receive(
        self,
        channel: grpc.aio.Channel,
        incoming: _Incoming,
        request: PrefillRequest,
        transfer: Transfer,
        span: Span,
    ) -> TransferResult:
        receiver = Receiver(
            self._kv,
            transfer.block_table,
            transfer.positions,
            request.group_begins,
            transfer.state_slot,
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
                tokens = receiver.tokens_in(chunk)
                incoming.received += tokens
                if chunk.back_to_back:
                    self._timings.note(incoming.address, now - last_chunk_at, tokens, now)
                last_chunk_at = now
            elif response.HasField("state"):
                self._counters.kv_bytes += receiver.write_state(response.state)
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
                    foreign=commit.precision != self._precision,
                )
        raise BadTransferError("the stream ended without a commit")
