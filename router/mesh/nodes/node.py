"""One prefill or decode node: its status stream, and the calls that depend on it."""

import asyncio
import logging
import math
import re
import time
from collections.abc import Callable, Mapping
from typing import Literal

import grpc
from opentelemetry.trace import Span

from kvrelay.internal.host import awake
from kvrelay.internal.net.membership import Membership
from kvrelay.internal.telemetry import traces
from kvrelay.v1 import node_pb2
from kvrelay.v1.decode_pb2 import DecodeRequest, Interruption
from kvrelay.v1.decode_pb2_grpc import DecodeStub
from kvrelay.v1.node_pb2 import NodeStatus
from kvrelay.v1.node_pb2_grpc import NodeStub
from kvrelay.v1.prefill_pb2 import EncodeRequest, EncodeResponse, TimeLinkRequest
from kvrelay.v1.prefill_pb2_grpc import PrefillStub
from kvrelay.v1.speech_pb2 import (
    DecodePieceRequest,
    DecodePieceResponse,
    EncodePieceRequest,
    EncodePieceResponse,
)
from kvrelay.v1.speech_pb2_grpc import SpeechDecoderStub, SpeechEncoderStub
from router.errors import ShuttingDown
from router.mesh.nodes import discovery
from router.mesh.nodes.call import Call, GenerateCall, Hung, UnaryCall
from router.mesh.nodes.expectation import Role
from router.mesh.nodes.ledger import Ledger
from router.mesh.nodes.open_routes import OpenRoutes
from router.mesh.nodes.recent import RecentRequests

logger = logging.getLogger(__name__)

State = Literal["ready", "draining", "down"]

# Statuses come twice a second. Pings would miss a node whose Python hangs, since C answers them.
SILENCE_SECONDS = 6.0
_POLL_SECONDS = 0.5
_RECONNECT_SECONDS = 0.2
_TIME_LINK_SECONDS = 15.0


class Node:
    def __init__(
        self,
        address: str,
        role: Role,
        admit: Callable[["Node", NodeStatus], str | None],
        membership: Membership,
        clock: awake.Clock,
        on_change: Callable[[], None],
    ) -> None:
        """`admit` sees each status, and returns why the node is refused, if it is."""
        self.address = address
        self.role = role
        self.ledger = Ledger(address)
        self.recent = RecentRequests()
        self.calls: set[Call] = set()  # cancelled if this node hangs
        self.routes = OpenRoutes()  # of the calls that it decodes
        self.listed = True  # a name still resolves to it
        self.reason: str | None = "not reached yet"  # why it is down
        # These outlast the status stream.
        self.model = ""  # as the node itself names it
        self.boot_id = ""
        self.weights = ""
        self.adapters = {""}  # the digests of those that it can apply. "" is the base model
        self.max_model_len = 0
        self.takes_pictures = False
        self.last_up = -math.inf  # by `clock`

        self._state: State = "down"
        self._quiet_seconds = 0.0
        self._logged: tuple[State, str | None] | None = None
        self._admit = admit
        self._metadata = membership.metadata
        self._clock = clock
        self._on_change = on_change
        self._channel = membership.open_channel(address)
        self._decode = DecodeStub(self._channel)
        self._prefill = PrefillStub(self._channel)
        self._watcher = asyncio.create_task(self._watch())

    @property
    def state(self) -> State:
        return "draining" if self._state == "ready" and not self.listed else self._state

    @property
    def is_refused(self) -> bool:
        return bool(self.reason and self.reason.startswith("refused"))

    @property
    def failed_links(self) -> Mapping[str, str]:
        return self.ledger.links.failed_links

    @property
    def is_on_loopback(self) -> bool:
        """Whether other nodes know it by an address that only its own host can use."""
        return discovery.is_loopback(self.ledger.peer_address)

    def generate(self, request: DecodeRequest, span: Span) -> GenerateCall:
        metadata = self._metadata + traces.metadata(span)
        return GenerateCall(self._decode.Generate(request, metadata=metadata))

    def encode(self, request: EncodeRequest, span: Span) -> UnaryCall[EncodeResponse]:
        metadata = self._metadata + traces.metadata(span)
        return UnaryCall(self._prefill.Encode(request, metadata=metadata))

    def encode_piece(
        self, request: EncodePieceRequest, span: Span
    ) -> UnaryCall[EncodePieceResponse]:
        metadata = self._metadata + traces.metadata(span)
        return UnaryCall(SpeechEncoderStub(self._channel).EncodePiece(request, metadata=metadata))

    def decode_piece(
        self, request: DecodePieceRequest, span: Span
    ) -> UnaryCall[DecodePieceResponse]:
        metadata = self._metadata + traces.metadata(span)
        return UnaryCall(SpeechDecoderStub(self._channel).DecodePiece(request, metadata=metadata))

    async def time_link_from(self, peer_address: str) -> None:
        """Has this prefill node time its link from another. Its status then has the result."""
        request = TimeLinkRequest(address=peer_address)
        await self._prefill.TimeLink(request, metadata=self._metadata, timeout=_TIME_LINK_SECONDS)

    async def close(self) -> None:
        self._watcher.cancel()
        for call in self.calls:
            call.cancel(ShuttingDown())
        await asyncio.wait([self._watcher])
        await self._channel.close()

    async def _watch(self) -> None:
        """Follows the node's status stream, and opens it again whenever it ends."""
        while True:
            try:
                await self._read_statuses()
                self._set_state("down", "its status stream ended")
            except TimeoutError:
                self._give_up(f"silent: no status for {SILENCE_SECONDS:g} s")
            except grpc.aio.AioRpcError as error:
                refused = error.code() is grpc.StatusCode.UNAUTHENTICATED
                kind = "refused" if refused else "unreachable"
                self._set_state("down", f"{kind}: {error.details()}")
            except Exception:  # or it would keep its last state for ever
                logger.exception("The status of %s cannot be used", self.address)
                self._give_up("unreadable: its status cannot be used")
                await asyncio.sleep(SILENCE_SECONDS)
            self.ledger.reset()
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _read_statuses(self) -> None:
        statuses = NodeStub(self._channel).Watch(node_pb2.WatchRequest(), metadata=self._metadata)
        self._quiet_seconds = 0
        async with asyncio.timeout(None) as silence:
            timer = asyncio.create_task(self._expire_in_silence(silence))
            try:
                has_skipped = False
                async for status in statuses:
                    self._quiet_seconds = 0
                    self.model = status.model
                    if refusal := self._admit(self, status):
                        self._set_state("down", f"refused: {refusal}")
                        has_skipped = True
                    elif has_skipped:  # its model has been added. A new stream has its whole cache
                        return
                    else:
                        self._on_status(status)
            finally:
                timer.cancel()
                statuses.cancel()

    async def _expire_in_silence(self, silence: asyncio.Timeout) -> None:
        """Ends the stream once it has been silent for too long.

        It counts its own sleeps and reads no clock, so that a router that was itself held up does
        not blame its nodes.
        """
        while self._quiet_seconds < SILENCE_SECONDS:
            await asyncio.sleep(_POLL_SECONDS)
            self._quiet_seconds += _POLL_SECONDS
        silence.reschedule(0)

    def _on_status(self, status: NodeStatus) -> None:
        failed_before = set(self.failed_links)
        self.ledger.update(status, time.monotonic())
        self.boot_id = status.identity.boot_id
        self.weights = status.identity.fingerprint.weights
        self.adapters = {"", *status.adapters}
        self.max_model_len = status.max_model_len
        self.takes_pictures = self.ledger.takes_pictures
        for peer in set(self.failed_links) - failed_before:
            reason = self.failed_links[peer]
            logger.warning("The link from %s to prefill %s fails: %s", self.address, peer, reason)
        if status.state == node_pb2.NODE_STATE_STUCK:
            self._give_up("stuck: it has work, and its compute threads get nowhere")
            return
        if self.listed:
            self.last_up = self._clock.now()
        self._set_state("ready" if status.state == node_pb2.NODE_STATE_READY else "draining")

    def _give_up(self, reason: str) -> None:
        """Marks the node as down and cancels its calls, which would not fail by themselves."""
        self._set_state("down", reason)
        interruption = Interruption(detail=f"{self.address} is {reason}")
        if self.role == "prefill":
            interruption.cause = Interruption.CAUSE_PREFILL_UNREACHABLE
            interruption.failed_link = self.ledger.peer_address
        for call in self.calls:
            call.cancel(Hung(interruption))

    def _set_state(self, state: State, reason: str | None = None) -> None:
        previous = self._state
        self._state = state
        self.reason = reason
        if state != previous:
            self._on_change()
        self._log_if_news(previous, state, reason)

    def _log_if_news(self, previous: State, state: State, reason: str | None) -> None:
        # The wording of a failure to connect changes from try to try, and is no news.
        refusal = reason if self.is_refused else None
        if reason and re.search("tls|ssl|certificate|peer name", reason, re.IGNORECASE):
            refusal = "TLS"
        if (state, refusal) == self._logged:
            return
        self._logged = state, refusal
        # Processes start in any order, and a node that has drained is expected to go.
        if refusal or (reason and previous == "ready"):
            logger.warning("The %s node %s: %s", self.role, self.address, reason)
        else:
            news: str = "awaited" if reason else state
            if self.model and not reason:
                news += f", with {self.model}"
            logger.info("The %s node %s: %s", self.role, self.address, news)
