"""One prefill or decode node: its status stream, and calls to it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterable, Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import grpc

from kvrelay.internal.rpc import PROTOCOL_VERSION, open_channel
from kvrelay.v1 import node_pb2
from kvrelay.v1.common_pb2 import Fingerprint
from kvrelay.v1.decode_pb2 import DecodeRequest, DecodeResponse
from kvrelay.v1.decode_pb2_grpc import DecodeStub
from kvrelay.v1.node_pb2 import NodeStatus
from kvrelay.v1.node_pb2_grpc import NodeStub
from router.errors import Unavailable
from router.mesh.ledger import Ledger

logger = logging.getLogger(__name__)

Role = Literal["prefill", "decode"]
State = Literal["ready", "draining", "down"]

SHUTTING_DOWN = "The router is shutting down."
_RECONNECT_SECONDS = 0.2
_ROLES = {node_pb2.NODE_ROLE_PREFILL: "prefill", node_pb2.NODE_ROLE_DECODE: "decode"}


class Node:
    def __init__(
        self, address: str, role: Role, expected: Fingerprint, on_change: Callable[[], None]
    ) -> None:
        self.address = address
        self.role = role
        self.ledger = Ledger(address)
        self.boot_id = ""
        self.listed = True  # a name still resolves to it
        self.reason: str | None = "not reached yet"  # why it is down
        self._state: State = "down"
        self._expected = expected
        self._on_change = on_change
        self._channel = open_channel(address)
        self._decode = DecodeStub(self._channel)
        self._calls: set[grpc.aio.Call] = set()
        self._closed = False
        self._watcher = asyncio.create_task(self._watch())

    @property
    def state(self) -> State:
        return "draining" if self._state == "ready" and not self.listed else self._state

    @property
    def unused(self) -> bool:
        return not self._calls

    @contextmanager
    def generate(self, request: DecodeRequest) -> Iterator[AsyncIterable[DecodeResponse]]:
        """The call is the lease on the node's pages. Leaving the block ends it."""
        call = self._decode.Generate(request)
        self._calls.add(call)
        try:
            yield call
        except asyncio.CancelledError:
            # grpcio raises this for a cancelled call too, though nobody cancelled its reader.
            task = asyncio.current_task()
            if self._closed and task and not task.cancelling():
                raise Unavailable(SHUTTING_DOWN) from None
            raise
        finally:
            self._calls.discard(call)
            call.cancel()

    async def close(self) -> None:
        """Stops watching. The readers of open calls get Unavailable."""
        self._closed = True
        self._watcher.cancel()
        for call in self._calls:
            call.cancel()
        await asyncio.wait([self._watcher])
        await self._channel.close()

    async def _watch(self) -> None:
        stub = NodeStub(self._channel)
        while True:
            try:
                async for status in stub.Watch(node_pb2.WatchRequest()):
                    self._take(status)
                reason = "its status stream ended"
            except grpc.aio.AioRpcError as error:
                reason = f"unreachable: {error.details()}"
            self.ledger.forget()
            self._update("down", reason)
            await asyncio.sleep(_RECONNECT_SECONDS)

    def _take(self, status: NodeStatus) -> None:
        if mismatch := self._mismatch(status):
            self._update("down", f"refused: {mismatch}")
            return
        self.ledger.take(status, time.monotonic())
        self.boot_id = status.identity.boot_id
        self._update("ready" if status.state == node_pb2.NODE_STATE_READY else "draining")

    def _mismatch(self, status: NodeStatus) -> str | None:
        theirs, ours = status.identity.fingerprint, self._expected
        for what, found, expected in [
            ("protocol version", status.protocol_version, PROTOCOL_VERSION),
            ("role", _ROLES.get(status.role, "unknown"), self.role),
            ("config digest", theirs.config, ours.config),
            ("tokenizer digest", theirs.tokenizer, ours.tokenizer),
        ]:
            if found != expected:
                return f"its {what} is {found}, and this router expects {expected}"
        return None

    def _update(self, state: State, reason: str | None = None) -> None:
        news = (state, reason) != (self._state, self.reason)
        was_up = self._state != "down"
        self._state, self.reason = state, reason
        if not news:
            return
        # Processes start in any order, so a node that is not there yet is no cause for alarm.
        if reason and (was_up or reason.startswith("refused")):
            logger.warning("The %s node %s: %s", self.role, self.address, reason)
        else:
            logger.info(
                "The %s node %s: %s", self.role, self.address, "awaited" if reason else state
            )
        self._on_change()
