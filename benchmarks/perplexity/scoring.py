"""Computes the logprobs of the second half of each piece of a text."""

import asyncio
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from benchmarks.lib.client import kvrelay_node
from decode_node.settings import DecodeSettings
from engine.graph.backend import Capacity, run_whole
from engine.graph.batch import Batch, Entry, SamplingParams
from engine.kv.paged import PagedKv
from engine.kv.transfer.receiver import Receiver
from engine.loading.loader import load_model
from kvrelay.internal.net.rpc import open_channel
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.v1.node_pb2 import WatchRequest
from kvrelay.v1.node_pb2_grpc import NodeStub
from kvrelay.v1.prefill_pb2 import PrefillRequest
from kvrelay.v1.prefill_pb2_grpc import PrefillStub

PIECE = 512
PROMPT = PIECE // 2  # tokens whose logits are not scored
# Few enough for the kernels that decode, and enough that a step is not all waiting for weights.
_STEP_ROWS = 8


class Storage(NamedTuple):
    """How the weights and the decode node's KV are held."""

    quantization: Literal["int8", "int4"] | None = None
    kv_cache_dtype: Literal["auto", "int8"] = "auto"


def in_float32(model: str, pieces: list[list[int]]) -> Iterator[Tensor]:
    """Yields each piece's logprobs, from one process that rounds nothing."""
    decoder = _Decoder(DecodeSettings(model=model, device="cpu", dtype="float32"), PIECE)
    for piece in pieces:
        yield decoder.logprobs(piece[:-1], first=0)[PROMPT:]


def through_prefill_node(model: str, storage: Storage, pieces: list[list[int]]) -> Iterator[Tensor]:
    """Yields each piece's logprobs. A prefill node computes its first half, and sends the KV."""
    settings = DecodeSettings(
        model=model,
        device="cpu",
        quantization=storage.quantization,
        kv_cache_dtype=storage.kv_cache_dtype,
    )
    decoder = _Decoder(settings, _STEP_ROWS)
    flags = [f"--quantization={storage.quantization}"] if storage.quantization else []
    with kvrelay_node("prefill", model, f"--max-model-len={PIECE}", *flags) as address:
        for piece in pieces:
            asyncio.run(decoder.fetch_kv(address, piece[:PROMPT]))
            yield decoder.logprobs(piece[:-1], first=PROMPT)


class _Decoder:
    """A decode node's engine and cache, fed with a text's own tokens instead of sampled ones."""

    def __init__(self, settings: DecodeSettings, step_rows: int) -> None:
        self._engine = load_model(settings)
        self._step_rows = step_rows
        self._table = range(PIECE // BLOCK_TOKENS)
        self._kv = PagedKv(self._engine.cache_spec.without_windows(), len(self._table))
        capacity = Capacity(step_rows, step_rows, sequences=step_rows, samples=step_rows)
        self._workspace = self._engine.backend.workspace(capacity)

    async def fetch_kv(self, address: str, prompt: list[int]) -> None:
        receiver = Receiver(self._kv, self._table, range(len(prompt)))
        async with open_channel(address, bulk=True) as channel:
            status = await anext(aiter(NodeStub(channel).Watch(WatchRequest())))
            request = PrefillRequest(expected=status.identity, token_ids=prompt)
            async for response in PrefillStub(channel).Prefill(request):
                if response.HasField("chunk"):
                    receiver.write(response.chunk)
        receiver.commit()

    def logprobs(self, tokens: list[int], first: int) -> Tensor:
        """Returns [position from `first` on, vocabulary]. The cache holds the KV before `first`."""
        backend = self._engine.backend
        logits = self._workspace.view(backend.program.output)
        steps = []
        for start in range(first, len(tokens), self._step_rows):
            some = tokens[start : start + self._step_rows]
            entry = Entry(some, start, self._table, SamplingParams(), logit_rows=len(some))
            run_whole(backend, self._workspace, Batch([entry]), self._kv.tensor)
            steps.append(logits[: len(some)].log_softmax(-1))
        self._engine.host.pool.rest()
        return torch.cat(steps)
