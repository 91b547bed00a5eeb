"""A transcript in each `response_format`."""

import html
import math
from collections.abc import Sequence

from kvrelay.internal.checkpoint.speech import ENGLISH
from router.answers.transcription import Segment, Transcription
from router.api.http.audio.body import AudioBody
from router.api.http.base.format import encode, encode_long
from router.model.speech.languages import NAMES
from router.requests.schema import Json

_JSON = "application/json"
_PLAIN = "text/plain; charset=utf-8"


def write_reply(
    body: AudioBody, transcription: Transcription, segments: Sequence[Segment]
) -> tuple[bytes, str]:
    """Returns the content and its type."""
    text = "".join(segment.text for segment in segments)
    usage = {"type": "duration", "seconds": math.ceil(transcription.duration)}
    match body.response_format:
        case "json":
            return encode({"text": text, "usage": usage}), _JSON
        case "text":
            return (f"{text}\n" if text else "").encode(), _PLAIN
        case "srt":
            return "".join(_srt_cue(*each) for each in enumerate(segments, 1)).encode(), _PLAIN
        case "vtt":
            cues = "".join(map(_vtt_cue, segments))
            return f"WEBVTT\n\n{cues}".encode(), "text/vtt; charset=utf-8"
        case "verbose_json":
            language = ENGLISH if body.translate else transcription.language
            fields = {
                "task": "translate" if body.translate else "transcribe",
                "language": NAMES.get(language, language),
                "duration": transcription.duration,
                "text": text,
                "segments": [_segment_fields(*each) for each in enumerate(segments)],
                "usage": usage,
            }
            return encode_long(fields), _JSON


def _segment_fields(index: int, segment: Segment) -> Json:
    return {
        "id": index,
        "seek": round(100 * segment.piece_start),
        "start": round(segment.start, 3),
        "end": round(segment.end, 3),
        "text": segment.text,
        "tokens": segment.token_ids,
        "temperature": round(segment.temperature, 6),
        "avg_logprob": segment.avg_logprob,
        "compression_ratio": segment.compression_ratio,
        "no_speech_prob": segment.no_speech_prob,
    }


def _srt_cue(number: int, segment: Segment) -> str:
    text = _one_line(segment).replace("-->", "->")
    return f"{number}\n{_times(segment).replace('.', ',')}\n{text}\n\n"


def _vtt_cue(segment: Segment) -> str:
    return f"{_times(segment)}\n{html.escape(_one_line(segment), quote=False)}\n\n"


def _one_line(segment: Segment) -> str:
    """A blank line would end the cue."""
    return " ".join(segment.text.split())


def _times(segment: Segment) -> str:
    return f"{_clock(segment.start)} --> {_clock(segment.end)}"


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
