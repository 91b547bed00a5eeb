"""The Prefill RPC: queues a pass, and sends each layer as soon as its KV is there."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial

import grpc
import torch
from opentelemetry.trace import Span

from engine.graph.cache_layout import CacheLayout
from engine.kv.store.file_format import precision_name
from engine.kv.store.store import KvStore
from engine.kv.transfer.sender import layer_chunks, state_chunks
from engine.loading.loaded_model import LoadedModel
from kvrelay.internal.net.kv_wire import payload_bytes
from kvrelay.internal.net.rpc import write_all
from kvrelay.internal.node.base import Context, Node, traced
from kvrelay.internal.node.compute_thread import ComputeThread
from kvrelay.internal.node.failed_links import FAILED_LINK_KEY
from kvrelay.internal.scheduling.prefix_keys import Keys, block_keys, prefix_salt
from kvrelay.internal.settings import parse_address
from kvrelay.v1.node_pb2 import NodeCounters, NodeStatus
from kvrelay.v1.prefill_pb2 import (
    KV_DTYPE_INT8,
    Commit,
    EncodeRequest,
    EncodeResponse,
    FillerRequest,
    PrefillRequest,
    PrefillResponse,
    TimeLinkRequest,
    TimeLinkResponse,
)
from kvrelay.v1.prefill_pb2_grpc import PrefillServicer, add_PrefillServicer_to_server
from prefill_node.call import Call, NoRoomError
from prefill_node.chain import LinkError, Upstream, check_chain
from prefill_node.links import Links, core_pool, filler
from prefill_node.load import describe
from prefill_node.pictures import BadPictureError, check_pictures
from prefill_node.runner import PassRunner
from prefill_node.settings import PrefillSettings


class PrefillNode(Node, PrefillServicer):
    def __init__(self, engine: LoadedModel, settings: PrefillSettings) -> None:
        self._engine = engine
        precision = precision_name(engine.precision, settings.kv_wire_dtype)
        store = KvStore.open(settings, engine.fingerprint, precision, engine.cache_spec)
        self._runner = PassRunner(engine, precision, store, caching=settings.enable_prefix_caching)
        self._calls: set[Call] = set()
        self._counters = NodeCounters()  # of what the event loop does
        super().__init__(
            settings,
            engine.fingerprint,
            engine.config.vocab_size,
            engine.budget.max_model_len,
            ComputeThread(self._runner, engine.host.pool, engine.progress),
            self._runner.scheduler.slots.cached_keys,
            cached_window_keys=self._runner.states.cached_keys if self._runner.states else None,
            store=store,
            adapters=engine.adapters,
        )
        self._runner.submit = self.compute.submit
        self._links = Links(self.membership, engine.cache_spec.full_token_bytes)
        self._core_pool = core_pool(settings)

    def services(self) -> dict[str, Callable[[grpc.aio.Server], None]]:
        own = {"kvrelay.v1.Prefill": partial(add_PrefillServicer_to_server, self)}
        return super().services() | own

    def load(self) -> NodeStatus:
        snapshot = self._runner.snapshots.latest
        now = time.monotonic()
        status = describe(snapshot.load, self._engine.speed.cost(), now)
        self._links.add_to(status.prefill, now)
        if tower := self._engine.tower:
            status.prefill.picture_cost.CopyFrom(tower.speed.cost().message())
        status.prefill.picture_refusal = self._engine.picture_refusal
        status.prefill.cached_pictures.extend(snapshot.cached_pictures)
        status.core_pool = self._core_pool
        status.prompt_step_seconds = snapshot.piece_seconds
        status.state_tokens = self._engine.cache_spec.state_tokens
        status.device = "cpu"
        status.kernels = self._engine.backend.name
        status.counters.CopyFrom(snapshot.counters)
        status.counters.MergeFrom(self._counters)
        if self._store:
            status.store.CopyFrom(self._store.status())
        return status

    def open_calls(self) -> int:
        return len(self._calls)

    async def Prefill(self, request: PrefillRequest, context: Context) -> None:  # type: ignore[override]
        tokens = request.token_ids
        await self.check_call(context, request, tokens, len(tokens))
        try:
            _check_wanted(request, self._runner.kv.spec.layout)
            await self._check_pictures(request)
            check_chain(request, self.identity)
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        salt = prefix_salt(request.cache_salt, request.adapter)
        caching = self.settings.enable_prefix_caching
        keys = block_keys(tokens, salt, pictures=request.pictures) if caching else ()
        store = self._runner.store
        stored_end = await store.find(keys, self._engine.speed.cost()) if store else 0
        # Nothing waits from here until the call is counted, or a burst would pass these checks.
        if self.draining:
            await context.abort(grpc.StatusCode.ABORTED, "The node is draining.")
        if sum(not call.has_slot for call in self._calls) >= self.settings.max_waiting_requests:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "The queue is full.")
        try:
            with traced("prefill", context, request) as span:
                await write_all(context, self._responses(request, keys, stored_end, span))
        except NoRoomError as error:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except BadPictureError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except LinkError as error:
            # Not the link's own code, for which the caller would take this node to be at fault.
            blame = ((FAILED_LINK_KEY, error.address),)
            await context.abort(grpc.StatusCode.ABORTED, str(error), blame)

    async def Encode(self, request: EncodeRequest, context: Context) -> EncodeResponse:
        await context.abort(
            grpc.StatusCode.INVALID_ARGUMENT, "This node's model generates, and does not encode."
        )

    async def TimeLink(self, request: TimeLinkRequest, context: Context) -> TimeLinkResponse:
        try:
            parse_address(request.address)
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"A bad address: {error}.")
        await self._links.measure(request.address)
        self._announce()
        return TimeLinkResponse()

    async def Filler(self, request: FillerRequest, context: Context) -> None:  # type: ignore[override]
        await write_all(context, filler())

    async def _check_pictures(self, request: PrefillRequest) -> None:
        """Raises ValueError unless the node can encode them. It hashes their files, on a thread."""
        if not request.pictures:
            return
        tower = self._engine.tower
        if tower is None:
            raise ValueError(f"This node takes no pictures. {self._engine.picture_refusal}".strip())
        preprocessing = tower.preprocessing
        await asyncio.to_thread(check_pictures, preprocessing, request.pictures, request.token_ids)

    async def _responses(
        self, request: PrefillRequest, keys: Keys, stored_end: int, span: Span
    ) -> AsyncGenerator[PrefillResponse, None]:
        if request.held_tokens == len(request.token_ids) and not self._runner.states:
            yield PrefillResponse(commit=Commit())
            return
        prefers_int8 = self.settings.kv_wire_dtype == "int8"
        as_int8 = prefers_int8 or request.dtype == KV_DTYPE_INT8
        upstream = None
        if request.chain:
            upstream = Upstream(request, self._links, span, as_int8=prefers_int8)
        call = Call(request, keys, stored_end, self._runner, self.compute)
        self._calls.add(call)
        try:
            slot = await call.begin(upstream)
            async with aclosing(self._chunks(request, call, slot, as_int8=as_int8)) as chunks:
                async for response in chunks:
                    yield response
            commit = await call.commit()
            call.count_hits(commit, self._counters)
            self._counters.waited_seconds += max(commit.waited_seconds, 0)
            span.set_attributes({f"kvrelay.{f.name}": value for f, value in commit.ListFields()})
            yield PrefillResponse(commit=commit)
        finally:
            self._calls.remove(call)
            call.close()

    async def _chunks(
        self, request: PrefillRequest, call: Call, slot: int, *, as_int8: bool
    ) -> AsyncGenerator[PrefillResponse, None]:
        """Yields the wanted positions of each layer, as soon as they are in the slot.

        A slow reader delays only this loop, since the pass goes on into the cache.
        """
        kv = self._runner.kv
        back_to_back = False
        for layer in range(kv.spec.layers):
            if layer in kv.spec.layout.state_parts:
                end = len(request.token_ids)
                await call.wait_for(layer, end - 1)
                for response in state_chunks(kv.read_state(call.last_state, layer), layer, end):
                    floats = response.state.floats
                    self._counters.kv_bytes += (floats.end - floats.begin) * torch.float32.itemsize
                    yield response
                back_to_back = False
                continue
            group = kv.spec.layout.group_of(layer)
            sent = request.group_begins[group] if request.group_begins else request.held_tokens
            while sent < len(request.token_ids):
                if call.ready_end(layer) <= sent:
                    back_to_back = False
                await call.wait_for(layer, sent)
                ready = range(sent, call.ready_end(layer))
                values = kv.read(slot, layer, ready)
                for response in layer_chunks(values, layer, sent, as_int8=as_int8):
                    response.chunk.group = group
                    response.chunk.back_to_back = back_to_back
                    back_to_back = True
                    self._counters.kv_bytes += payload_bytes(response.chunk, values.shape[-1])
                    yield response
                sent = ready.stop


def _check_wanted(request: PrefillRequest, layout: CacheLayout) -> None:
    """Raises ValueError, with a message for the caller, if it asks for KV that cannot be."""
    num_tokens = len(request.token_ids)
    if request.held_tokens > num_tokens:
        raise ValueError("held_tokens is past the prompt.")
    if request.group_begins and len(request.group_begins) != len(layout.groups):
        raise ValueError(f"Expected group_begins for {len(layout.groups)} cache groups.")
    if not all(request.held_tokens <= begin <= num_tokens for begin in request.group_begins):
        raise ValueError("group_begins must lie between held_tokens and the end of the prompt.")
