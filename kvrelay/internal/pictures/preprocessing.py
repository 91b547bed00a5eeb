"""Finds a checkpoint's processor."""

import json
from hashlib import sha256
from typing import Any, NamedTuple

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.errors import SetupError
from kvrelay.internal.pictures.families import PROCESSORS
from kvrelay.internal.pictures.picture import Picture
from kvrelay.internal.pictures.processor import Processor
from kvrelay.internal.settings import CommonSettings


class Preprocessing(NamedTuple):
    processor: Processor
    settings_digest: bytes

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
        raise SetupError("A GGUF file has no tower, and no mmproj is read. Serve the safetensors.")
    settings = _settings(checkpoint)
    try:
        processor = read(checkpoint.config, settings)
    except (LookupError, TypeError, ValueError) as error:
        raise SetupError(f"Cannot use preprocessor_config.json: {error!r}.") from error
    return Preprocessing(processor, sha256(json.dumps(settings, sort_keys=True).encode()).digest())


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Joins the two files. Newer checkpoints have the second as a section of the first."""
    outer = checkpoint.read_json("processor_config.json", required=False)
    inner = outer.pop("image_processor", None)
    if not isinstance(inner, dict):
        inner = checkpoint.read_json("preprocessor_config.json")
    return {key: value for key, value in (outer | inner).items() if value is not None}
