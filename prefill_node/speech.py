"""The prefill node of a model that transcribes. It runs the encoder, and keeps nothing."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import grpc
from torch import Tensor

from engine.loading.speech import LoadedWhisper
from engine.speech.encoder import SpeechEncoder
from engine.speech.wire import read_samples, write_states
from kvrelay.internal.checkpoint.speech import PIECE_POSITIONS
from kvrelay.internal.node.base import Context
from kvrelay.internal.node.pieces import Job, PieceNode, PieceWorker
from kvrelay.v1.node_pb2 import NODE_ROLE_PREFILL, NodeStatus
from kvrelay.v1.speech_pb2 import EncodePieceRequest, EncodePieceResponse
from kvrelay.v1.speech_pb2_grpc import SpeechEncoderServicer, add_SpeechEncoderServicer_to_server
from prefill_node.links import core_pool
from prefill_node.settings import PrefillSettings


class Encoding:
    """One piece's pass through the encoder."""

    states: Tensor  # once `tiles` has ended

    def __init__(self, encoder: SpeechEncoder, samples: Tensor) -> None:
        self.tiles = self._run(encoder, samples)

    def _run(self, encoder: SpeechEncoder, samples: Tensor) -> Iterator[None]:
        self.states = yield from encoder.run(samples)


class EncoderWorker(PieceWorker[Encoding]):
    """Finishes one piece before it begins the next."""

    def advance(self) -> tuple[Sequence[Job[Encoding]], Sequence[Job[Encoding]]]:
        job = self.running[0] if self.running else self.begin_next()
        if not next(job.work.tiles, True):
            return [job], []
        self.count_tokens(PIECE_POSITIONS)
        return [job], [job]


class SpeechEncoderNode(PieceNode[Encoding], SpeechEncoderServicer):
    def __init__(self, model: LoadedWhisper, settings: PrefillSettings) -> None:
        self._model = model
        self._core_pool = core_pool(settings)
        host = model.host
        max_tokens = model.spec.max_tokens
        worker = EncoderWorker()
        super().__init__(settings, model.fingerprint, max_tokens, worker, host.pool, host.progress)

    def services(self) -> dict[str, Callable[[grpc.aio.Server], None]]:
        own = {"kvrelay.v1.SpeechEncoder": partial(add_SpeechEncoderServicer_to_server, self)}
        return super().services() | own

    def load(self) -> NodeStatus:
        status = super().load()
        status.role = NODE_ROLE_PREFILL
        status.kernels = self._model.kernels
        status.core_pool = self._core_pool
        return status

    async def EncodePiece(
        self, request: EncodePieceRequest, context: Context
    ) -> EncodePieceResponse:
        def read_work() -> Encoding:
            return Encoding(self._model.encoder, read_samples(request.samples))

        job = await self.run("encode", context, request.call, read_work, places=1)
        states = write_states(job.work.states)
        return EncodePieceResponse(states=states, waited_seconds=job.waited_seconds)
