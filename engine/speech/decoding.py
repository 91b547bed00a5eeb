"""One piece's way through the decoder: its prompt, and Whisper's rules for what may come next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine.graph.batch import Entry, SamplingParams
from kvrelay.internal.checkpoint.speech import ENGLISH, SpeechSpec

Logits = NDArray[np.float32]


@dataclass(frozen=True, kw_only=True)
class DecodingOptions:
    language: str = ""  # empty to detect it
    translate: bool = False
    timestamps: bool = False
    prompt: Sequence[int] = ()
    temperature: float = 0.0
    seed: int = 0


class Decoding:
    """Its first step has only the start token, whose logits show the language, or silence.

    The second starts again from position 0, with the whole prompt.
    """

    def __init__(self, spec: SpeechSpec, options: DecodingOptions) -> None:
        self.language = options.language
        self.no_speech_prob = 0.0
        self.output: list[int] = []  # without the end token
        self.has_ended = False
        self._spec = spec
        self._options = options
        self._sampling = SamplingParams(options.temperature, seed=options.seed)
        self._suppressed = np.array(spec.suppressed, np.intp)
        self._prompt: list[int] = []  # empty until the language is known
        self._logprob = 0.0

    @property
    def is_finished(self) -> bool:
        return self.has_ended or len(self._prompt) + len(self.output) >= self._spec.max_tokens

    @property
    def avg_logprob(self) -> float:
        return self._logprob / (len(self.output) + 1)

    def next_entry(self, table: Sequence[int]) -> Entry:
        if not self.output:
            return Entry(self._prompt or [self._spec.start], 0, table, self._sampling)
        position = len(self._prompt) + len(self.output) - 1
        return Entry(self.output[-1:], position, table, self._sampling)

    def restrict(self, logits: Logits) -> None:
        """Bans the tokens that may not come next, in place."""
        if not self._prompt:
            return
        logits[self._suppressed] = -np.inf
        if not self.output:
            logits[list(self._spec.suppressed_first)] = -np.inf
        if self._options.timestamps:
            self._restrict_timestamps(logits)

    def accept(self, token: int, logits: Logits) -> None:
        """Takes a step's result: its restricted logits, and the token that was drawn from them."""
        if not self._prompt:
            self._begin(logits)
            return
        self._logprob += float(logits[token]) - _logsumexp(logits)
        if token == self._spec.end:
            self.has_ended = True
        else:
            self.output.append(token)

    def _begin(self, logits: Logits) -> None:
        spec = self._spec
        options = self._options
        self.no_speech_prob = math.exp(float(logits[spec.no_speech]) - _logsumexp(logits))
        if not self.language:
            languages = spec.languages
            self.language = max(languages, key=lambda x: logits[languages[x]], default=ENGLISH)
        if options.prompt:
            self._prompt += [spec.previous, *options.prompt]
        self._prompt.append(spec.start)
        if spec.languages:
            self._prompt.append(spec.languages[self.language])
            self._prompt.append(spec.translate if options.translate else spec.transcribe)
        if not options.timestamps:
            self._prompt.append(spec.no_timestamps)

    def _restrict_timestamps(self, logits: Logits) -> None:
        """Keeps the output to segments of a start time, text and an end time, in rising order."""
        spec = self._spec
        first = spec.first_timestamp
        output = self.output
        logits[spec.no_timestamps] = -np.inf
        if not output:
            logits[:first] = -np.inf
            logits[spec.latest_first_timestamp + 1 :] = -np.inf
        elif output[-1] < first:  # within a segment, which must end later than it began
            logits[first : max(output) + 1] = -np.inf
        elif len(output) == 1 or output[-2] >= first:  # one has just begun
            logits[first:] = -np.inf
        else:  # one has just ended
            logits[: spec.end] = -np.inf
            logits[first : output[-1]] = -np.inf
        # The odds of a time are spread over many tokens, so they count together.
        if _logsumexp(logits[first:]) > logits[:first].max():
            logits[:first] = -np.inf


def _logsumexp(logits: Logits) -> float:
    highest = float(logits.max(initial=-np.inf))
    if not math.isfinite(highest):
        return highest
    return highest + math.log(np.exp(logits - highest).sum())
