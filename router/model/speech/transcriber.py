"""How to ask Whisper for a transcript, and how to read its tokens."""

import re
import secrets
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.internal.checkpoint.speech import POSITION_SAMPLES, SpeechSpec
from kvrelay.v1.speech_pb2 import DecodePieceRequest
from router.errors import InvalidRequest
from router.model.speech.languages import language_code
from router.model.tokenizer import Tokenizer
from router.requests.transcription import TranscribeOptions

_PROMPT_CHARACTERS = 4096  # more than the tokens that are kept of it
_INSIDE_SPECIAL_TOKEN = re.compile(r"(?<=<)(?=\|)")


class Span(NamedTuple):
    """Some text of a piece. Times are in samples from the piece's start."""

    begin: int
    end: int
    token_ids: list[int]


class Reading(NamedTuple):
    spans: list[Span]
    heard: int  # the samples that they account for. The model left any others for another pass


@dataclass(frozen=True)
class Transcriber:
    spec: SpeechSpec
    tokenizer: Tokenizer

    def request_for(self, options: TranscribeOptions) -> DecodePieceRequest:
        """Returns what the calls for all of a recording's pieces have in common."""
        language = language_code(options.language)
        if language and not self.spec.knows(language):
            known = ", ".join(sorted(self.spec.languages)) or "only en"
            message = f"language: This model does not know {language[:20]!r}. It knows {known}."
            raise InvalidRequest(message, param="language")
        if options.translate and not self.spec.languages:
            message = "This model knows only English, and cannot translate."
            raise InvalidRequest(message, param="model", code="model_not_supported")
        return DecodePieceRequest(
            language=language,
            translate=options.translate,
            timestamps=options.timestamps,
            prompt_token_ids=self._prompt_token_ids(options.prompt),
            temperature=options.temperature,
            seed=secrets.randbits(64) if options.seed is None else options.seed % 2**64,
        )

    def text(self, token_ids: Sequence[int]) -> str:
        return self.tokenizer.decode([each for each in token_ids if each < self.spec.end])

    def read(self, token_ids: Sequence[int], length: int, *, timestamps: bool) -> Reading:
        """Cuts the output for a piece of `length` samples into segments.

        A segment is a start time, text and an end time. If the output ends in one that has begun
        and not ended, the model has not heard that one out, and it is left for another pass.
        """
        if not timestamps:
            return Reading([Span(0, length, list(token_ids))], length)
        spans: list[Span] = []
        unfinished: list[int] = []
        for token in token_ids:
            unfinished.append(token)
            if token >= self.spec.first_timestamp and len(unfinished) > 1:
                begin, end = (min(self._time(each), length) for each in (unfinished[0], token))
                spans.append(Span(begin, end, unfinished))
                unfinished = []
        if not spans:
            begin = min(self._time(unfinished[0]), length) if unfinished else 0
            return Reading([Span(begin, length, unfinished)], length)
        return Reading(spans, spans[-1].end if unfinished else length)

    def _time(self, token: int) -> int:
        return max(token - self.spec.first_timestamp, 0) * POSITION_SAMPLES

    def _prompt_token_ids(self, prompt: str) -> list[int]:
        """Returns the prompt's last tokens. Text that spells a special token stays text."""
        if not (text := prompt.strip()[-_PROMPT_CHARACTERS:]):
            return []
        parts = _INSIDE_SPECIAL_TOKEN.split(f" {text}")
        token_ids = self.tokenizer.encode_pieces(parts, add_special_tokens=False)
        return token_ids[-self.spec.max_prompt_tokens :]


def compression_ratio(text: str) -> float:
    """Whisper's measure of repetition. Ordinary speech is below 2.4."""
    data = text.encode()
    return len(data) / len(zlib.compress(data))
