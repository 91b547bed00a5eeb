"""The messages of Transcribe, to and from the router's own types."""

from collections.abc import Sequence
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from kvrelay.internal.host import awake
from kvrelay.v1 import inference_pb2 as pb
from router.answers.transcription import Segment, Transcription
from router.api.grpc.messages import set_fields
from router.api.http.transport.connection import BODY_PAUSE_SECONDS
from router.errors import InvalidRequest, TooSlow
from router.media.sound import Recording
from router.requests.admission import PIECE_BYTES, Ticket
from router.requests.spool import Spool
from router.requests.transcription import TranscribeOptions


def read_message(raw: bytes) -> pb.TranscribeRequest:
    """It has no repeated field, so its size alone bounds the work."""
    try:
        return pb.TranscribeRequest.FromString(raw)
    except DecodeError as error:
        raise InvalidRequest("The message is not a valid TranscribeRequest.") from error


def read_transcribe_options(request: pb.TranscribeRequest) -> TranscribeOptions:
    return TranscribeOptions.parse(set_fields(request))


async def read_parts(
    ticket: Ticket, context: "grpc.aio.ServicerContext[Any, Any]"
) -> tuple[TranscribeOptions, Recording]:
    """Reads all of a stream's messages, and returns the first one's options and the file."""
    options = None
    spool = Spool(ticket)
    since_wait = 0  # as over HTTP, a client has stalled if so many bytes take it long
    ticket.begin_wait()
    while (raw := await _next_message(context)) is not None:
        part = read_message(raw)
        options = options or read_transcribe_options(part)
        audio = part.audio  # each read is a copy
        await spool.write(audio)
        since_wait += len(audio)
        if since_wait >= PIECE_BYTES:
            ticket.begin_wait()
            since_wait = 0
    ticket.end_wait()
    return options or TranscribeOptions.parse({}), spool.recording()


async def _next_message(context: "grpc.aio.ServicerContext[Any, Any]") -> bytes | None:
    try:
        async with awake.timeout(BODY_PAUSE_SECONDS):
            raw = await context.read()
    except TimeoutError:
        raise TooSlow(f"No part of the file came for {BODY_PAUSE_SECONDS:g} s.") from None
    return raw if isinstance(raw, bytes) else None


def write_transcript(
    transcription: Transcription, segments: Sequence[Segment], *, last: bool
) -> bytes:
    transcript = pb.Transcript(
        text="".join(segment.text for segment in segments),
        language=transcription.language,
        duration=transcription.duration if last else 0,
    )
    for segment in segments:
        transcript.segments.add(
            start=segment.start,
            end=segment.end,
            text=segment.text,
            token_ids=segment.token_ids,
            temperature=segment.temperature,
            avg_logprob=segment.avg_logprob,
            no_speech_prob=segment.no_speech_prob,
            compression_ratio=segment.compression_ratio,
        )
    return transcript.SerializeToString()
