"""Fetches a prompt's KV from a prefill node."""

import logging

import grpc

from decode_node.receiver import BadTransferError, Receiver
from decode_node.stream import Stream
from engine.kv.paged import PagedKv
from kvrelay.internal.rpc import open_channel
from kvrelay.v1.decode_pb2 import Interruption, PrefillTarget
from kvrelay.v1.node_pb2 import NodeCounters
from kvrelay.v1.prefill_pb2 import PrefillRequest
from kvrelay.v1.prefill_pb2_grpc import PrefillStub

log = logging.getLogger(__name__)


async def fetch_kv(
    stream: Stream, target: PrefillTarget, kv: PagedKv, counters: NodeCounters
) -> Interruption | None:
    """Fills the stream's pages for all tokens but the last, or says why it could not.

    Pages are written only from this coroutine, so once it has ended nothing touches them.
    """
    tokens = stream.tokens[:-1]
    receiver = Receiver(kv, stream.blocks, range(len(tokens)))
    request = PrefillRequest(
        request_id=stream.request_id, expected=target.expected, token_ids=tokens
    )
    # A connection for each transfer costs about a millisecond. In return no transfer queues behind
    # another, none inherits a dead node's reconnect delay, and closing it cancels the call.
    try:
        async with open_channel(target.address) as channel:
            async for response in PrefillStub(channel).Prefill(request):
                if response.HasField("chunk"):
                    counters.kv_bytes += receiver.write(response.chunk)
                elif response.HasField("commit"):
                    receiver.commit()
                    return None
        raise BadTransferError("the stream ended without a commit")
    except BadTransferError as error:
        cause, detail = Interruption.CAUSE_PREFILL_FAILED, str(error)
    except grpc.aio.AioRpcError as error:
        lost = error.code() is grpc.StatusCode.UNAVAILABLE
        cause = (
            Interruption.CAUSE_PREFILL_UNREACHABLE if lost else Interruption.CAUSE_PREFILL_FAILED
        )
        detail = f"{error.code().name}: {error.details()}"
    except Exception as error:  # nobody awaits this task, and the request would wait for ever
        log.exception("The transfer for request %s failed", stream.request_id)
        cause, detail = Interruption.CAUSE_PREFILL_FAILED, repr(error)
    return Interruption(cause=cause, detail=f"{target.address}: {detail}")
