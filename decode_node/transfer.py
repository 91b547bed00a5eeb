"""Fetches a prompt's KV from a prefill node."""

import logging
import time
from dataclasses import dataclass

import grpc

from decode_node.receiver import BadTransferError, Receiver
from decode_node.stream import Stream
from decode_node.timings import Timings
from engine.kv.paged import PagedKv
from kvrelay.internal.rpc import open_channel
from kvrelay.v1.decode_pb2 import Interruption, PrefillTarget
from kvrelay.v1.node_pb2 import NodeCounters
from kvrelay.v1.prefill_pb2 import KV_DTYPE_INT8, KV_DTYPE_UNSPECIFIED, PrefillRequest
from kvrelay.v1.prefill_pb2_grpc import PrefillStub

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fetcher:
    kv: PagedKv
    counters: NodeCounters
    timings: Timings
    as_int8: bool

    async def fetch(self, stream: Stream, target: PrefillTarget) -> Interruption | None:
        """Fills the stream's pages for all tokens but the last, or says why it could not.

        Pages are written only from this coroutine, so once it has ended nothing touches them.
        """
        cause = Interruption.CAUSE_PREFILL_FAILED
        try:
            # A connection for each transfer costs about a millisecond. In return no transfer queues
            # behind another, none inherits a dead node's reconnect delay, and closing it cancels.
            async with open_channel(target.address) as channel:
                await self._receive(channel, stream, target)
            return None
        except BadTransferError as error:
            detail = str(error)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                cause = Interruption.CAUSE_PREFILL_UNREACHABLE
            detail = f"{error.code().name}: {error.details()}"
        except Exception as error:  # nobody awaits this task, and the request would wait for ever
            log.exception("The transfer for request %s failed", stream.request_id)
            detail = repr(error)
        return Interruption(cause=cause, detail=f"{target.address}: {detail}")

    async def _receive(
        self, channel: grpc.aio.Channel, stream: Stream, target: PrefillTarget
    ) -> None:
        tokens, shape = stream.tokens[:-1], self.kv.shape
        receiver = Receiver(self.kv, stream.blocks, range(stream.cached, len(tokens)))
        started = last = time.monotonic()
        request = PrefillRequest(
            request_id=stream.request_id,
            expected=target.expected,
            token_ids=tokens,
            held_tokens=stream.cached,
            age_seconds=started - stream.arrival,
            priority=stream.priority,
            cache_salt=stream.cache_salt,
            dtype=KV_DTYPE_INT8 if self.as_int8 else KV_DTYPE_UNSPECIFIED,
        )
        async for response in PrefillStub(channel).Prefill(request):
            now = time.monotonic()
            if response.HasField("chunk"):
                chunk = response.chunk
                self.counters.kv_bytes += receiver.write(chunk)
                if chunk.back_to_back:
                    share = (chunk.heads.end - chunk.heads.begin) / (shape.layers * shape.heads)
                    positions = chunk.positions.end - chunk.positions.begin
                    self.timings.note_link(target.address, now - last, share * positions, now)
                last = now
            elif response.HasField("commit"):
                receiver.commit()
                commit = response.commit
                exposed = now - started - commit.compute_seconds - commit.waited_seconds
                self.counters.exposed_transfer_seconds += max(exposed, 0)
                stream.cached_remotely = min(commit.cached_tokens, len(tokens))
                return
        raise BadTransferError("the stream ended without a commit")
