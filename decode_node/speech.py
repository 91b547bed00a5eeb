"""The decode node of a model that transcribes. It decodes the pieces of all calls in one batch."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import grpc
from torch import Tensor

from decode_node.settings import DecodeSettings
from engine.loading.speech import LoadedWhisper
from engine.speech.decoder import SpeechDecoder
from engine.speech.decoding import Decoding, DecodingOptions
from engine.speech.encoder import SpeechEncoder
from engine.speech.wire import DamagedStatesError, read_samples, read_states
from kvrelay.internal.checkpoint.speech import PIECE_POSITIONS, SpeechSpec
from kvrelay.internal.node.base import Context
from kvrelay.internal.node.pieces import Job, PieceNode, PieceWorker
from kvrelay.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from kvrelay.v1.node_pb2 import NODE_ROLE_DECODE, NodeStatus
from kvrelay.v1.speech_pb2 import DecodePieceRequest, DecodePieceResponse
from kvrelay.v1.speech_pb2_grpc import SpeechDecoderServicer, add_SpeechDecoderServicer_to_server

# New pieces go first, since a larger batch is cheaper for all. Once they have held the batch up
# for this long, they get only half of the time.
_MAX_STALL_SECONDS = 2.0


class Piece(NamedTuple):
    decoding: Decoding
    sound: Tensor  # the encoder's states, or else samples
    is_encoded: bool


Jobs = Sequence[Job[Piece]]


class DecoderWorker(PieceWorker[Piece]):
    """Alternates between giving one new piece its KV, and steps of all that have theirs."""

    def __init__(self, encoder: SpeechEncoder, decoder: SpeechDecoder) -> None:
        super().__init__()
        self._encoder = encoder
        self._decoder = decoder
        self._joining: tuple[Job[Piece], Iterator[None]] | None = None
        self._stall_seconds = 0.0

    def advance(self) -> tuple[Jobs, Jobs]:
        if not self._joining and self._may_admit():
            job = self.begin_next()
            self._joining = job, self._join(job.work)
        started = time.monotonic()
        if self._joining:
            job, tiles = self._joining
            if next(tiles, True):
                self._joining = None
            if len(self.running) > 1:
                self._stall_seconds += time.monotonic() - started
            return [job], []
        self._decoder.step()
        self.count_tokens(len(self.running))
        self._stall_seconds = max(self._stall_seconds - (time.monotonic() - started), 0)
        return self.running, [job for job in self.running if job.work.decoding.is_finished]

    def free(self, job: Job[Piece]) -> None:
        self._decoder.remove(job.work.decoding)
        if self._joining and self._joining[0] is job:
            self._joining = None
        if not self.running:
            self._stall_seconds = 0

    def _may_admit(self) -> bool:
        has_room = len(self.running) < self._decoder.slots
        return bool(self.waiting) and has_room and self._stall_seconds < _MAX_STALL_SECONDS

    def _join(self, piece: Piece) -> Iterator[None]:
        states = piece.sound if piece.is_encoded else (yield from self._encoder.run(piece.sound))
        yield from self._decoder.add(piece.decoding, states)
        self.count_tokens(PIECE_POSITIONS)


class SpeechDecoderNode(PieceNode[Piece], SpeechDecoderServicer):
    def __init__(self, model: LoadedWhisper, settings: DecodeSettings) -> None:
        assert model.decoder
        self._model = model
        self._decoder = model.decoder
        host = model.host
        max_tokens = model.spec.max_tokens
        worker = DecoderWorker(model.encoder, model.decoder)
        super().__init__(settings, model.fingerprint, max_tokens, worker, host.pool, host.progress)

    def services(self) -> dict[str, Callable[[grpc.aio.Server], None]]:
        own = {"kvrelay.v1.SpeechDecoder": partial(add_SpeechDecoderServicer_to_server, self)}
        return super().services() | own

    def load(self) -> NodeStatus:
        status = super().load()
        status.role = NODE_ROLE_DECODE
        status.kernels = self._model.kernels
        slot_tokens = PIECE_POSITIONS + self.max_model_len
        status.kv_tokens_held = status.running * slot_tokens
        status.kv_tokens_total = self._decoder.slots * slot_tokens
        return status

    async def DecodePiece(
        self, request: DecodePieceRequest, context: Context
    ) -> DecodePieceResponse:
        read_work = partial(self._read_piece, request)
        try:
            job = await self.run("decode", context, request.call, read_work, self._decoder.slots)
        except DamagedStatesError as error:
            await context.abort(grpc.StatusCode.DATA_LOSS, str(error))
        decoding = job.work.decoding
        return DecodePieceResponse(
            token_ids=decoding.output,
            finish_reason=FINISH_REASON_STOP if decoding.has_ended else FINISH_REASON_LENGTH,
            language=decoding.language,
            avg_logprob=decoding.avg_logprob,
            no_speech_prob=decoding.no_speech_prob,
            waited_seconds=job.waited_seconds,
        )

    def _read_piece(self, request: DecodePieceRequest) -> Piece:
        spec = self._model.spec
        decoding = Decoding(spec, _read_options(request, spec))
        if request.HasField("states"):
            return Piece(decoding, read_states(request.states, self._decoder.width), True)
        return Piece(decoding, read_samples(request.samples), False)


def _read_options(request: DecodePieceRequest, spec: SpeechSpec) -> DecodingOptions:
    """Raises ValueError, with a message for the caller, if the model cannot follow them."""
    prompt = list(request.prompt_token_ids)
    if len(prompt) > spec.max_prompt_tokens or max(prompt, default=0) >= spec.end:
        raise ValueError(f"Expected at most {spec.max_prompt_tokens} prompt tokens, all of text.")
    if request.language and not spec.knows(request.language):
        raise ValueError("The model does not know that language.")
    if not 0 <= request.temperature < math.inf:
        raise ValueError("temperature must be at least 0.")
    return DecodingOptions(
        language=request.language,
        translate=request.translate,
        timestamps=request.timestamps,
        prompt=prompt,
        temperature=request.temperature,
        seed=request.seed,
    )
