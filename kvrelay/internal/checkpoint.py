"""Finds a model's files, in a folder or on Hugging Face, and reads the small ones."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from kvrelay.internal.errors import SetupError

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]
# Keys of config.json that record how it was saved, not what the model computes.
_INCIDENTAL_KEYS = {"_name_or_path", "transformers_version", "torch_dtype", "dtype", "use_cache"}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @classmethod
    def find(cls, model: str, revision: str | None = None, *, weights: bool) -> "Checkpoint":
        """Opens a folder, or downloads a Hugging Face id. A router passes `weights=False`."""
        path = Path(model).expanduser()
        if path.is_dir():
            return cls(path.resolve())
        if path.exists():
            raise SetupError(f"{model} is a file. Give the folder that holds config.json.")
        if model.startswith((".", "/", "~")):
            raise SetupError(f"The model folder {model} does not exist.")
        return cls(_download(model, revision, _SMALL_FILES + (_WEIGHT_FILES if weights else [])))

    def read_json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        path = self.folder / name
        if not path.exists():
            if required:
                raise SetupError(f"{self.folder} has no {name}. Is it a Hugging Face model?")
            return {}
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot read {path}: {error}") from error
        if not isinstance(content, dict):
            raise SetupError(f"{path} does not hold a JSON object.")
        return content

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.read_json("config.json")

    def config_digest(self) -> str:
        return _digest({k: v for k, v in self.config.items() if k not in _INCIDENTAL_KEYS})

    def tokenizer_digest(self) -> str:
        return _digest(self.read_json("tokenizer.json"))


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    # Imported late: nodes that are given a folder need not pay for it.
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError as error:
        raise SetupError(
            f"{model} is gated. Accept its terms on huggingface.co, and set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise SetupError(f"{model} has no revision {revision}.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise SetupError(
            f"{model} is neither a folder nor a Hugging Face model. A private one needs HF_TOKEN."
        ) from error
    except Exception as error:  # its HTTP library, and so its errors, differ by release
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise SetupError(
            f"Cannot download {model}: {reason} Check the name and the network, or give a folder."
        ) from error
