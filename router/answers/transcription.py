"""The answer to a request to transcribe.

Pieces go to the mesh in groups. A group is decoded once all of it is encoded, so that its pieces
share their steps, and meanwhile the next group is encoded. Only a few groups are out at a time,
which bounds the memory for a recording of any length.
"""

import asyncio
import itertools
import math
from collections import deque
from collections.abc import AsyncGenerator, Coroutine, Iterable
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from kvrelay.internal.checkpoint.speech import PIECE_SAMPLES, SAMPLE_RATE
from kvrelay.v1.common_pb2 import FINISH_REASON_STOP
from kvrelay.v1.speech_pb2 import DecodePieceRequest, DecodePieceResponse, EncoderStates
from router.errors import ApiError
from router.media.pauses import Piece, is_silent
from router.mesh.dispatch.speech import SpeechDispatch
from router.model.speech.transcriber import Transcriber, compression_ratio
from router.telemetry.speech_report import SpeechReport

T = TypeVar("T")

_GROUP_SIZES = (1, 4, 8)  # the last repeats. Small ones come first, so that text comes soon
# These three are the thresholds that Whisper was published with.
_NO_SPEECH_PROB = 0.6
_UNSURE_LOGPROB = -1.0
_REPETITIVE_RATIO = 2.4
_SURELY_NO_SPEECH_PROB = 0.8
_STOCK_PHRASE_CHARACTERS = 30
_FALLBACK_TEMPERATURES = (0.4, 0.8)
_LEAST_PROGRESS = SAMPLE_RATE  # of a pass over a piece, which bounds their number
_SHORTEST_REST = SAMPLE_RATE // 2  # in less, the model hears only words that are not there


@dataclass(frozen=True, kw_only=True)
class Segment:
    start: float  # in seconds
    end: float
    text: str  # with any space before it
    token_ids: list[int]
    # These are of its piece.
    piece_start: float
    temperature: float
    avg_logprob: float
    no_speech_prob: float
    compression_ratio: float


class _Encoded(NamedTuple):
    piece: Piece
    states: EncoderStates | None  # None if the decode node is to compute them


class Transcription:
    """A recording on its way through the mesh, which starts when `segments` is read."""

    def __init__(
        self,
        transcriber: Transcriber,
        request: DecodePieceRequest,
        pieces: AsyncGenerator[Piece, None],
        dispatch: SpeechDispatch,
        report: SpeechReport,
    ) -> None:
        """`pieces` is as from `cut_at_pauses`, and `request` what all their calls share."""
        self.arrival = dispatch.arrival
        self.language = request.language  # or else that of the first piece with speech in it
        self._samples = 0
        self._transcriber = transcriber
        self._request = request
        self._pieces = pieces
        self._dispatch = dispatch
        self._report = report

    @property
    def duration(self) -> float:
        """The recording's seconds, once all its segments have been read."""
        return self._samples / SAMPLE_RATE

    @property
    def headers(self) -> dict[str, str]:
        addresses = self._dispatch.addresses
        if "decode" not in addresses:
            return self.arrival.headers
        return self.arrival.headers | {
            "x-kvrelay-prefill": addresses.get("prefill", "local"),
            "x-kvrelay-decode": addresses["decode"],
        }

    async def segments(self) -> AsyncGenerator[Segment, None]:
        """Yields the segments, whose texts add up to the transcript. Closing it frees the nodes."""
        with self._report.open() as self._dispatch.traceparent:
            has_begun = False
            async with aclosing(self._pieces), aclosing(self._run_groups()) as groups:
                async for segments in groups:
                    for segment in segments:
                        yield segment if has_begun else replace(segment, text=segment.text.lstrip())
                        has_begun = True
            self._report.finish(self._samples)

    async def _run_groups(self) -> AsyncGenerator[list[Segment], None]:
        running: deque[asyncio.Task[list[Segment]]] = deque()
        try:
            for size in itertools.chain(_GROUP_SIZES, itertools.repeat(_GROUP_SIZES[-1])):
                if group := await self._read_pieces(size):
                    previous = running[-1] if running else None
                    running.append(asyncio.create_task(self._transcribe_group(group, previous)))
                while running and (not group or self._must_wait(running)):
                    yield await running[0]
                    running.popleft()
                if not group:
                    return
        finally:
            await _cancel(running)

    def _must_wait(self, running: deque[asyncio.Task[list[Segment]]]) -> bool:
        most = 1 + max(self._dispatch.num_nodes("prefill"), self._dispatch.num_nodes("decode"))
        return running[0].done() or len(running) >= most

    async def _read_pieces(self, count: int) -> list[Piece]:
        """Returns the next pieces, which are fewer at the recording's end.

        A long recording keeps its helper until it is transcribed. The router has only so many,
        which bounds the memory of all their pieces.
        """
        pieces: list[Piece] = []
        while len(pieces) < count and not self._samples:
            piece = await anext(self._pieces)
            if len(piece.samples):
                pieces.append(piece)
            else:
                self._samples = piece.end
        if 0 < self._samples <= PIECE_SAMPLES:
            await self._pieces.aclose()
        return pieces

    async def _transcribe_group(
        self, pieces: list[Piece], previous: asyncio.Task[list[Segment]] | None
    ) -> list[Segment]:
        left = await _gather(map(self._encode, pieces))
        if previous and not self.language:
            await asyncio.wait([previous])
        segments = []
        while left and not self.language:
            segments += await self._transcribe(left.pop(0))
        return segments + list(itertools.chain(*await _gather(map(self._transcribe, left))))

    async def _encode(self, piece: Piece) -> _Encoded:
        return _Encoded(piece, await self._dispatch.encode(_little_endian(piece)))

    async def _transcribe(self, encoded: _Encoded) -> list[Segment]:
        """Returns a piece's segments, with those of any rest that the model has left."""
        piece = encoded.piece
        result, temperature = await self._decode(encoded)
        transcriber = self._transcriber
        text = transcriber.text(result.token_ids)
        if _is_invented(result, text) or not text.strip():
            return []
        self.language = result.language
        spans, heard = transcriber.read(
            result.token_ids, len(piece.samples), timestamps=self._request.timestamps
        )
        segments = [
            Segment(
                start=(piece.begin + span.begin) / SAMPLE_RATE,
                end=(piece.begin + span.end) / SAMPLE_RATE,
                text=transcriber.text(span.token_ids),
                token_ids=span.token_ids,
                piece_start=piece.begin / SAMPLE_RATE,
                temperature=temperature,
                avg_logprob=result.avg_logprob,
                no_speech_prob=result.no_speech_prob,
                compression_ratio=compression_ratio(text),
            )
            for span in spans
        ]
        rest = piece.after(max(heard, _LEAST_PROGRESS))
        if len(rest.samples) >= _SHORTEST_REST and not is_silent(rest.samples):
            segments += await self._transcribe(await self._encode(rest))
        return [segment for segment in segments if segment.text.strip()]

    async def _decode(self, encoded: _Encoded) -> tuple[DecodePieceResponse, float]:
        """Returns the result and its temperature. Greedy output that loops is drawn again."""
        piece, states = encoded
        request = DecodePieceRequest(states=states)
        if not states:
            request.samples = _little_endian(piece)
        request.MergeFrom(self._request)
        request.language = self.language
        request.seed = (request.seed + piece.begin) % 2**64
        fallbacks = () if request.temperature else _FALLBACK_TEMPERATURES
        for temperature in (request.temperature, *fallbacks):
            request.temperature = temperature
            result = await self._dispatch.decode(request)
            if not self._is_looping(result):
                break
        self._report.add(len(piece.samples), len(result.token_ids), is_remote=bool(states))
        if not math.isfinite(result.avg_logprob + result.no_speech_prob):
            message = "The model's output is not finite. Try its nodes with --dtype float32."
            raise ApiError(message, code="not_finite")
        return result, temperature

    def _is_looping(self, result: DecodePieceResponse) -> bool:
        if result.finish_reason == FINISH_REASON_STOP:
            return False
        return compression_ratio(self._transcriber.text(result.token_ids)) > _REPETITIVE_RATIO


def _is_invented(result: DecodePieceResponse, text: str) -> bool:
    """Whether the model has written words for noise. It is often sure of a short "Thank you"."""
    if result.no_speech_prob > _NO_SPEECH_PROB and result.avg_logprob < _UNSURE_LOGPROB:
        return True
    return result.no_speech_prob > _SURELY_NO_SPEECH_PROB and len(text) <= _STOCK_PHRASE_CHARACTERS


def _little_endian(piece: Piece) -> bytes:
    return piece.samples.astype("<i2", copy=False).tobytes()


async def _gather(calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs the calls at once. The first error cancels the others, and is raised as it is."""
    tasks = [asyncio.create_task(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)


async def _cancel(tasks: Iterable[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
