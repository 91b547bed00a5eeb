"""What routers and nodes both know of a Whisper model: its sound and its special tokens."""

from dataclasses import dataclass
from typing import Any

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.tokenizer_spec import tokenizer_spec
from kvrelay.internal.errors import SetupError

SAMPLE_RATE = 16_000
PIECE_SAMPLES = 30 * SAMPLE_RATE  # the encoder always takes so many, padded with silence
POSITION_SAMPLES = 320  # in one of its positions, and from one timestamp token to the next
PIECE_POSITIONS = PIECE_SAMPLES // POSITION_SAMPLES
ENGLISH = "en"
TRANSCRIBE = "transcribe"  # its Fingerprint.encoder

_GENERATION = "generation_config.json"
_MULTILINGUAL_VOCABULARY = 51_865  # English-only models have one token fewer
_FIRST_TIMESTAMPS = 50  # so the first segment begins within a second


@dataclass(frozen=True, kw_only=True)
class SpeechSpec:
    """Token ids lie in this order: text, `end`, the other special tokens, and timestamps."""

    max_tokens: int  # of the decoder, with the prompt
    end: int
    start: int
    languages: dict[str, int]  # by their codes. Empty if it knows only English
    translate: int
    transcribe: int
    previous: int  # goes before a prompt's text
    no_speech: int
    no_timestamps: int
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]  # only as the output's first token
    latest_first_timestamp: int

    @property
    def first_timestamp(self) -> int:
        """The token for the start of a piece."""
        return self.no_timestamps + 1

    @property
    def max_prompt_tokens(self) -> int:
        return self.max_tokens // 2 - 1

    def knows(self, language: str) -> bool:
        return language in (self.languages or [ENGLISH])


def is_whisper(config: dict[str, Any]) -> bool:
    return config.get("model_type") == "whisper"


def speech_spec(checkpoint: Checkpoint) -> SpeechSpec:
    """Reads the tokens from the tokenizer, since fine-tunes often lack them in their configs."""
    config = checkpoint.config
    generation = config | checkpoint.read_json(_GENERATION, required=False)
    added = {token["content"]: token["id"] for token in tokenizer_spec(checkpoint)["added_tokens"]}
    vocab_size = _whole_number(config, "vocab_size")

    def token(*names: str) -> int:
        for name in names:
            if added.get(f"<|{name}|>", vocab_size) < vocab_size:
                return int(added[f"<|{name}|>"])
        raise SetupError(f"The tokenizer lacks Whisper's token <|{names[0]}|>.")

    def token_list(key: str) -> tuple[int, ...]:
        listed = generation.get(key) or []
        if type(listed) is not list or any(type(each) is not int for each in listed):
            raise SetupError(f"{_GENERATION} needs {key}, as a list of token ids.")
        return tuple(each for each in listed if 0 <= each < vocab_size)

    start = token("startoftranscript")
    translate = token("translate")
    no_timestamps = token("notimestamps")
    languages = {text[2:-2]: id_ for text, id_ in added.items() if start < id_ < translate}
    is_multilingual = generation.get("is_multilingual", vocab_size >= _MULTILINGUAL_VOCABULARY)
    first_timestamps = _whole_number(generation, "max_initial_timestamp_index", _FIRST_TIMESTAMPS)
    return SpeechSpec(
        max_tokens=_whole_number(config, "max_target_positions", 448),
        end=token("endoftext"),
        start=start,
        languages=languages if is_multilingual else {},
        translate=translate,
        transcribe=token("transcribe"),
        previous=token("startofprev"),
        no_speech=token("nospeech", "nocaptions"),
        no_timestamps=no_timestamps,
        suppressed=token_list("suppress_tokens"),
        suppressed_first=token_list("begin_suppress_tokens"),
        latest_first_timestamp=no_timestamps + 1 + first_timestamps,
    )


def _whole_number(settings: dict[str, Any], key: str, default: int | None = None) -> int:
    value = default if settings.get(key) is None else settings[key]
    if type(value) is not int or value < 0:
        raise SetupError(f"The model's config needs {key}, as a whole number.")
    return value
