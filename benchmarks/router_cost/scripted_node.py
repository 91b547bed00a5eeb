"""A decode node without a model, so that only the router is timed. Each message has one token.

It pauses for a request's `priority` in milliseconds after each.
"""

import argparse
import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import uvloop

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.net import rpc
from kvrelay.internal.net.membership import Membership
from kvrelay.v1 import decode_pb2_grpc, node_pb2, node_pb2_grpc
from kvrelay.v1.common_pb2 import FINISH_REASON_LENGTH
from kvrelay.v1.decode_pb2 import DecodeRequest, DecodeResponse, Tokens

CONTEXT = 131_072


class ScriptedNode:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.status = status = node_pb2.NodeStatus(
            role=node_pb2.NODE_ROLE_DECODE,
            state=node_pb2.NODE_STATE_READY,
            protocol_version=rpc.PROTOCOL_VERSION,
            max_model_len=CONTEXT,
            decode=node_pb2.DecodeLoad(room_tokens=100 * CONTEXT, room_requests=1024),
        )
        status.identity.boot_id = "scripted"
        status.identity.fingerprint.config = checkpoint.config_digest()
        status.identity.fingerprint.tokenizer = checkpoint.tokenizer_digest()
        status.identity.fingerprint.weights = "dummy"

    async def Watch(self, request: object, context: Any) -> None:
        while True:
            await context.write(self.status)
            await asyncio.sleep(0.5)

    async def Generate(self, request: DecodeRequest, context: Any) -> None:
        for index in range(request.max_tokens):
            tokens = Tokens(index=index, token_ids=[1000 + index % 5000])
            if index == request.max_tokens - 1:
                tokens.finish_reason = FINISH_REASON_LENGTH
            await context.write(DecodeResponse(tokens=tokens))
            if request.priority:
                await asyncio.sleep(request.priority / 1000)


@asynccontextmanager
async def listening(node: Any, port: int = 0) -> AsyncIterator[str]:
    """Serves a ScriptedNode on loopback, and yields its address."""
    services = {
        "kvrelay.v1.Node": partial(node_pb2_grpc.add_NodeServicer_to_server, node),
        "kvrelay.v1.Decode": partial(decode_pb2_grpc.add_DecodeServicer_to_server, node),
    }
    async with rpc.run_server("127.0.0.1", port, services, Membership().keys) as server:
        yield server.address


async def serve(model: str, port: int) -> None:
    async with listening(ScriptedNode(Checkpoint.find(model, weights=False)), port):
        print("Ready", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, required=True)
    uvloop.run(serve(**vars(parser.parse_args())))
