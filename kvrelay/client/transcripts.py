"""From a recording to the messages of TranscribeStream, and from its replies to one transcript."""

import io
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO, TypeAlias, TypedDict

from kvrelay.v1 import inference_pb2 as pb

Audio: TypeAlias = bytes | str | os.PathLike[str] | IO[bytes]  # a file's content, path or object

_PART_BYTES = 256 << 10


class TranscribeOptions(TypedDict, total=False):
    model: str
    language: str
    prompt: str
    temperature: float
    seed: int
    translate: bool
    timestamps: bool
    priority: int


def open_audio(audio: Audio) -> AbstractContextManager[IO[bytes]]:
    if isinstance(audio, bytes):
        return io.BytesIO(audio)
    return Path(audio).open("rb") if isinstance(audio, str | os.PathLike) else nullcontext(audio)


def parts(file: IO[bytes], options: TranscribeOptions) -> Iterator[pb.TranscribeRequest]:
    """Makes the first part at once, since gRPC would hide an error in it. The rest are lazy."""
    first = pb.TranscribeRequest(audio=file.read(_PART_BYTES), **options)
    rest = iter(lambda: file.read(_PART_BYTES), b"")
    return itertools.chain([first], (pb.TranscribeRequest(audio=part) for part in rest))


def joined(messages: Sequence[pb.Transcript]) -> pb.Transcript:
    whole = pb.Transcript()
    for message in messages:
        whole.MergeFrom(message)
    whole.text = "".join(message.text for message in messages)
    return whole
