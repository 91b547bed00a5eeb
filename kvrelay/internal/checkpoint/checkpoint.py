"""Finds a model's files, in a folder or on Hugging Face, and reads the small ones."""

import glob
import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvrelay.internal.checkpoint import model_files
from kvrelay.internal.checkpoint.model_files import (
    WEIGHT_INDEX,
    refuse_lfs_pointer,
    refuse_other_formats,
)
from kvrelay.internal.checkpoint.overrides import apply_overrides
from kvrelay.internal.errors import SetupError
from kvrelay.internal.paths import user_path
from kvrelay.internal.settings import CommonSettings

if TYPE_CHECKING:
    from kvrelay.internal.checkpoint.gguf.file import GgufFile

# OWNER/REPO:QUANT or OWNER/REPO/FILE.gguf, perhaps after the host's name, as Ollama has it.
_REMOTE_GGUF = re.compile(
    r"(?:hf\.co/|huggingface\.co/)?(\w[\w.-]*/[\w.-]+)(?::|/(?=.+\.gguf$))(.+)", re.IGNORECASE
)
# Keys of config.json that record how it was saved, not what the model computes.
_INCIDENTAL_KEYS = {"_name_or_path", "transformers_version", "torch_dtype", "dtype", "use_cache"}
# Is given config.json before any weights are downloaded, and raises if they would be of no use.
Check = Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path  # or a GGUF file, which stands for the folder that it was converted from
    overrides: str | None = None  # of config.json, as JSON

    @classmethod
    def of(
        cls, settings: CommonSettings, *, weights: bool, check: Check | None = None
    ) -> "Checkpoint":
        """Finds the model that the settings name."""
        return cls.find(
            settings.model,
            settings.revision,
            weights=weights,
            overrides=settings.hf_overrides,
            check=check,
        )

    @classmethod
    def find(
        cls,
        model: str,
        revision: str | None = None,
        *,
        weights: bool,
        overrides: str | None = None,
        check: Check | None = None,
    ) -> "Checkpoint":
        """Opens a folder or a GGUF file, or downloads one. A router passes `weights=False`."""
        path = user_path(model)
        if path.is_dir():
            return cls(path.resolve(), overrides)
        if path.is_file():
            # Links are not followed, since a split model's other files are found by their names.
            return _opened_gguf(cls(path.absolute(), overrides), weights)
        if remote := _REMOTE_GGUF.fullmatch(model):
            return _download_gguf(remote[1], remote[2], revision, weights, overrides, check)
        if model.lower().endswith(".gguf"):
            raise SetupError(f"The file {model} does not exist.")
        if model.startswith((".", "/", "~")):
            raise SetupError(f"The model folder {model} does not exist.")
        return _download(model, revision, weights, overrides, check)

    @cached_property
    def gguf(self) -> "GgufFile | None":
        """The GGUF file's header, if the checkpoint is one."""
        if not self.folder.is_file():
            return None
        # Imported late: other models need neither the `gguf` package nor NumPy here.
        from kvrelay.internal.checkpoint.gguf.file import GgufFile

        return GgufFile(self.folder)

    def read_json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        if self.gguf and (made := self.gguf.read_json(name)) is not None:
            return made
        path = self.folder / name
        if not path.exists():
            if required:
                refuse_other_formats(str(self.folder), self.file_names())
                raise model_files.missing_file_error(str(self.folder), name)
            return {}
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            refuse_lfs_pointer(path)
            raise SetupError(f"Cannot read {path}: {error}. Download it again.") from error
        if not isinstance(content, dict):
            raise SetupError(f"{path} does not hold a JSON object.")
        return content

    def file_names(self) -> list[str]:
        return [path.name for path in self.folder.glob("*")]

    def shard_names(self) -> list[str]:
        """Returns the files that the index lists. There are none if the weights are in one."""
        shards = self.read_json(WEIGHT_INDEX, required=False).get("weight_map", {})
        if not isinstance(shards, dict) or not all(isinstance(n, str) for n in shards.values()):
            raise SetupError(f"{self.folder / WEIGHT_INDEX} lists no files. Download it again.")
        return sorted(set(shards.values()))

    def weight_paths(self) -> list[Path]:
        """Returns where the weights should be. Some files may be missing.

        A quantised model often has its original's index by mistake, so a lone file may win.
        """
        if self.gguf:
            return self.gguf.paths
        shards = [self.folder / name for name in self.shard_names()]
        lone = self.folder / model_files.lone_weight_file(self.file_names())
        stale = lone.exists() and not any(path.exists() for path in shards)
        return shards if shards and not stale else [lone]

    @cached_property
    def config(self) -> dict[str, Any]:
        """config.json, with the overrides."""
        config = self.read_json("config.json")
        if "compression_config" in config:  # compressed-tensors' first name for it
            config.setdefault("quantization_config", config.pop("compression_config"))
        for name, method in model_files.QUANTIZATION_FILES.items():
            if "quantization_config" not in config and (self.folder / name).exists():
                config["quantization_config"] = {"quant_method": method} | self.read_json(name)
        return apply_overrides(config, json.loads(self.overrides)) if self.overrides else config

    def config_digest(self) -> str:
        return _digest({k: v for k, v in self.config.items() if k not in _INCIDENTAL_KEYS})

    def tokenizer_digest(self) -> str:
        return _digest(self.read_json("tokenizer.json"))


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]


def _opened_gguf(checkpoint: Checkpoint, weights: bool) -> Checkpoint:
    """Reads the header, and with `weights` checks that the file has all that it lists."""
    if checkpoint.gguf and weights:
        checkpoint.gguf.check_whole()
    return checkpoint


def _download_gguf(
    repo: str,
    quant: str,
    revision: str | None,
    weights: bool,
    overrides: str | None,
    check: Check | None,
) -> Checkpoint:
    from kvrelay.internal.checkpoint.gguf import remote

    def check_header(path: Path) -> None:
        config = Checkpoint(path, overrides).config
        if check:
            check(config)

    path = remote.find(repo, quant, revision, weights=weights, check=check_header)
    return _opened_gguf(Checkpoint(path, overrides), weights)


def _download(
    model: str, revision: str | None, weights: bool, overrides: str | None, check: Check | None
) -> Checkpoint:
    """Downloads a model. Of its weights it takes those in the index: some have a second copy."""
    # Imported late: a node that is given a folder need not load the Hub's library.
    from kvrelay.internal.checkpoint import hub

    small = [*model_files.SMALL_FILES, WEIGHT_INDEX] if weights else model_files.SMALL_FILES
    checkpoint = Checkpoint(hub.download(model, revision, small), overrides)
    if "config.json" not in checkpoint.file_names():
        refuse_other_formats(model, hub.list_files(model, revision))
        raise model_files.missing_file_error(model, "config.json")
    if checkpoint.config.get("model_type") == "phi4_multimodal":
        hub.download(model, checkpoint.folder.name, [f"{model_files.VISION_LORA}/adapter_*"])
    if weights and not all(path.exists() for path in checkpoint.weight_paths()):
        if check:
            check(checkpoint.config)
        if shards := checkpoint.shard_names():
            hub.download(model, checkpoint.folder.name, [glob.escape(name) for name in shards])
        if not any(path.exists() for path in checkpoint.weight_paths()):
            hub.download(model, checkpoint.folder.name, model_files.LONE_WEIGHT_FILES)
    names = checkpoint.file_names()
    if "tokenizer.json" not in names or (weights and not any(".safetensors" in n for n in names)):
        refuse_other_formats(model, hub.list_files(model, revision))
    return checkpoint
