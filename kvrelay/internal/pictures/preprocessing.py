"""Finds a checkpoint's processor."""

import json
from hashlib import sha256
from typing import Any, NamedTuple

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.vision_lora import open_vision_lora
from kvrelay.internal.errors import SetupError
from kvrelay.internal.pictures.families import PROCESSORS
from kvrelay.internal.pictures.picture import Picture
from kvrelay.internal.pictures.processor import Processor
from kvrelay.internal.settings import CommonSettings

NO_TOWER_IN_GGUF = (
    "No mmproj is read beside a GGUF file. If the model has one, serve its safetensors."
)


class Preprocessing(NamedTuple):
    processor: Processor
    settings_digest: bytes
    adapter: str = ""  # the digest of the model's own LoRA adapter for requests with pictures

    def digest_of(self, picture: Picture) -> bytes:
        """Names a picture's features. A model's fingerprint does not cover its preprocessing."""
        return sha256(self.settings_digest + picture.digest).digest()


def read_preprocessing(checkpoint: Checkpoint, flags: CommonSettings) -> Preprocessing | None:
    """Returns None for a model of text alone. Raises SetupError if it cannot take pictures here."""
    read = PROCESSORS.get(str(checkpoint.config.get("model_type")))
    if read is None:
        return None
    if flags.language_model_only:
        raise SetupError("It was started with --language-model-only.")
    if checkpoint.gguf:
        raise SetupError(NO_TOWER_IN_GGUF)
    if checkpoint.config.get("vision_config", {}) is None:
        raise SetupError("Its config.json has no vision_config.")
    settings = _changed(_settings(checkpoint), json.loads(flags.mm_processor_kwargs or "{}"))
    try:
        processor = read(checkpoint.config, settings)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        and_flag = " with --mm-processor-kwargs" if flags.mm_processor_kwargs else ""
        raise SetupError(f"Cannot use preprocessor_config.json{and_flag}: {error!r}.") from error
    digest = sha256(json.dumps(settings, sort_keys=True).encode()).digest()
    adapter = open_vision_lora(checkpoint)
    return Preprocessing(processor, digest, adapter.digest if adapter else "")


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Joins the two files. Newer checkpoints have the second as a section of the first."""
    outer = checkpoint.read_json("processor_config.json", required=False)
    inner = outer.pop("image_processor", None)
    if not isinstance(inner, dict):
        inner = checkpoint.read_json("preprocessor_config.json")
    return {"image_token": _image_token(checkpoint), **outer, **inner}


def _image_token(checkpoint: Checkpoint) -> Any:
    """Returns the tokenizer's name for a picture's token, in either spelling, or None."""
    tokens = checkpoint.read_json("tokenizer_config.json", required=False)
    extra = tokens.get("extra_special_tokens")
    return (tokens | extra if isinstance(extra, dict) else tokens).get("image_token")


def _changed(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Applies --mm-processor-kwargs, and drops what is null."""
    if "size" in changes:  # over which Qwen's older spelling would win
        settings = settings | dict.fromkeys(("min_pixels", "max_pixels"))
    return {key: value for key, value in (settings | changes).items() if value is not None}
