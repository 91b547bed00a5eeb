"""Fetches a prompt's KV from a prefill node."""

import asyncio
import logging
import time

import grpc
from opentelemetry.trace import Span

from decode_node.rpc.links import FailedLinks
from decode_node.step.runner import Runner
from decode_node.stream import Stream
from engine.kv.transfer.receiver import BadTransferError, Receiver
from kvrelay.internal.net.membership import Membership
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.internal.telemetry import traces
from kvrelay.v1.decode_pb2 import Interruption, PrefillTarget
from kvrelay.v1.prefill_pb2 import KV_DTYPE_INT8, KV_DTYPE_UNSPECIFIED, PrefillRequest
from kvrelay.v1.prefill_pb2_grpc import PrefillStub

log = logging.getLogger(__name__)

# Any other code is the prefill node's answer to this one request.
_LINK_FAULTS = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNAUTHENTICATED)


class Fetcher:
    def __init__(self, runner: Runner, membership: Membership, *, as_int8: bool) -> None:
        self.failed_links = FailedLinks(membership)
        self._kv, self._counters, self._timings = (
            runner.pages.landing,
            runner.counters,
            runner.timings,
        )
        self._membership = membership
        self._as_int8 = as_int8

    async def fetch(self, stream: Stream, target: PrefillTarget, span: Span) -> Interruption | None:
        """Fills the stream's landing pages, or says why it could not.

        Pages are written only from this coroutine, so once it has ended nothing touches them.
        """
        cause = Interruption.CAUSE_PREFILL_FAILED
        try:
            # A connection for each transfer costs about a millisecond. In return no transfer queues
            # behind another, none inherits a dead node's reconnect delay, and closing it cancels.
            async with self._membership.open_channel(target.address, bulk=True) as channel:
                await self._receive(channel, stream, target, span)
            return None
        except BadTransferError as error:
            detail = str(error)
            self.failed_links.add(target.address, detail)
        except grpc.aio.AioRpcError as error:
            detail = f"{error.code().name}: {error.details()}"
            if error.code() in _LINK_FAULTS:
                cause = Interruption.CAUSE_PREFILL_UNREACHABLE
                self.failed_links.add(target.address, detail)
        except Exception as error:  # nobody awaits this task, and the request would wait for ever
            fields = {"request_id": stream.request_id}
            log.exception("Request %(request_id)s: the transfer failed", fields)
            detail = repr(error)
        return Interruption(cause=cause, detail=f"{target.address}: {detail}")

    async def _receive(
        self, channel: grpc.aio.Channel, stream: Stream, target: PrefillTarget, span: Span
    ) -> None:
        tokens, shape = stream.tokens[: stream.fetch_end], self._kv.shape
        receiver = Receiver(self._kv, stream.landing, range(stream.cached, len(tokens)))
        started = last = time.monotonic()
        request = PrefillRequest(
            request_id=stream.request_id,
            expected=target.expected,
            token_ids=tokens,
            held_tokens=stream.cached,
            age_seconds=started - stream.arrival,
            priority=stream.priority,
            cache_salt=stream.cache_salt,
            dtype=KV_DTYPE_INT8 if self._as_int8 else KV_DTYPE_UNSPECIFIED,
        )
        metadata = self._membership.metadata + traces.metadata(span)
        call = PrefillStub(channel).Prefill(request, metadata=metadata)
        # The first layer lands in every page. Their faults must not hold up this loop's streams.
        await asyncio.to_thread(self._kv.populate, stream.landing[stream.cached // BLOCK_TOKENS :])
        async for response in call:
            now = time.monotonic()
            if response.HasField("chunk"):
                chunk = response.chunk
                self._counters.kv_bytes += receiver.write(chunk)
                if chunk.back_to_back:
                    share = (chunk.heads.end - chunk.heads.begin) / (shape.layers * shape.heads)
                    positions = chunk.positions.end - chunk.positions.begin
                    self._timings.note_link(target.address, now - last, share * positions, now)
                last = now
            elif response.HasField("commit"):
                receiver.commit()
                commit = response.commit
                exposed = max(now - started - commit.compute_seconds - commit.waited_seconds, 0)
                self._counters.exposed_transfer_seconds += exposed
                span.set_attribute("kvrelay.exposed_transfer_seconds", exposed)
                stream.served_seconds += now - started
                stream.waited_remotely = max(commit.waited_seconds, 0)
                stream.cached_remotely = min(commit.cached_tokens, len(tokens))
                return
        raise BadTransferError("the stream ended without a commit")
