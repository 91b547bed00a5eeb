"""A model in GGUF, with the JSON files that its Hugging Face checkpoint would have had."""

import json
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from gguf.constants import PoolingType

from kvrelay.internal.checkpoint.gguf import saved_header
from kvrelay.internal.checkpoint.gguf.architecture import Architecture, Settings, common_config
from kvrelay.internal.checkpoint.gguf.architectures import ARCHITECTURES
from kvrelay.internal.checkpoint.gguf.header import Header, part_names, read_headers
from kvrelay.internal.checkpoint.gguf.vocabulary import Vocabulary
from kvrelay.internal.checkpoint.model_files import refuse_lfs_pointer
from kvrelay.internal.errors import SetupError

# generation_config.json's keys, and GGUF's.
_SAMPLING_KEYS = {key: key for key in ("top_k", "top_p", "min_p")}
_SAMPLING_KEYS |= {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_POOLINGS: dict[int, str] = {
    PoolingType.MEAN: "mean",
    PoolingType.CLS: "cls",
    PoolingType.LAST: "lasttoken",
}


class GgufFile:
    """Making it reads only the headers, and refuses what they show to be no model of ours."""

    def __init__(self, path: Path) -> None:
        """`path` is any of the model's files, or a header that remote.py has saved."""
        self.paths = [Path(name) for name in part_names(str(path))]
        self.has_tensors = not path.name.endswith(saved_header.SUFFIX)
        names = list(map(str, self.paths))
        self.header = read_headers(names, _open) if self.has_tensors else saved_header.load(path)
        self.architecture_name = self.header.get("general.architecture", str)
        self.architecture = _architecture(self.header, self.architecture_name)

    def read_json(self, name: str) -> dict[str, Any] | None:
        """Returns a new copy of a file's content, or None if no such file is made."""
        if name == "config.json":
            return self._config()
        if name == "generation_config.json":
            return self._generation_config()
        if name == "tokenizer.json":
            return dict(json.loads(self._tokenizer_text))
        return self._vocabulary.tokenizer_config() if name == "tokenizer_config.json" else None

    def sentence_modules(self) -> dict[str, dict[str, Any]]:
        """Returns sentence-transformers' modules for the file's pooling, by class name."""
        pooling = self.header.get(f"{self.architecture_name}.pooling_type", int)
        if pooling == PoolingType.RANK:
            return {"LogitScore": self._vocabulary.yes_no_ids()}
        if not pooling:
            return {}
        mode = _POOLINGS.get(pooling, f"GGUF's type {pooling}")
        return {"Pooling": {"pooling_mode": mode}, "Normalize": {}}

    def check_whole(self) -> None:
        """Raises unless every tensor lies within its file."""
        if not self.has_tensors:
            raise SetupError(f"{self.paths[0]} is only a GGUF file's header. Give the file itself.")
        for part, path in enumerate(self.paths):
            own = (tensor for tensor in self.header.tensors.values() if tensor.part == part)
            whole = max((tensor.start + tensor.size for tensor in own), default=0)
            if (size := path.stat().st_size) < whole:
                raise SetupError(
                    f"{path} is cut off, at {size:,} of {whole:,} bytes. Download it again."
                )

    def unused_prefixes(self) -> tuple[str, ...]:
        """Returns how the names begin of the tensors that a language model may leave out."""
        mtp_layers = range(self._settings.layers, self._settings.size("block_count"))
        return (
            *self.architecture.unused,
            *self.architecture.unused_for(self._config()),
            *(f"blk.{layer}." for layer in mtp_layers),
        )

    @cached_property
    def _settings(self) -> Settings:
        return Settings(self.header, self.architecture_name, self.architecture.varying)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.header)

    @cached_property
    def _tokenizer_text(self) -> str:
        return json.dumps(self._vocabulary.tokenizer())

    def _config(self) -> dict[str, Any]:
        config = common_config(self._settings)
        config |= self.architecture.config(self._settings, config)
        tensors = self.header.tensors
        types = Counter(tensor.type for tensor in tensors.values() if len(tensor.shape) > 1)
        config["vocab_size"] = tensors["token_embd.weight"].shape[0]
        config["dtype"] = "float16" if types.keys() - {"F32"} == {"F16"} else None
        config["gguf_types"] = dict(types)  # so that two quantisations have two fingerprints
        return {key: value for key, value in config.items() if value is not None}

    def _generation_config(self) -> dict[str, Any]:
        general = Settings(self.header, "general.sampling")
        sampling = {ours: general.get(theirs) for ours, theirs in _SAMPLING_KEYS.items()}
        config = {key: value for key, value in sampling.items() if value is not None}
        if suppressed := self.header.items("tokenizer.ggml.suppress_tokens", int):
            config["suppress_tokens"] = suppressed
        return config | {"eos_token_id": self._vocabulary.end_token_ids()}


def _open(name: str) -> IO[bytes]:
    path = Path(name)
    refuse_lfs_pointer(path)
    try:
        return path.open("rb")
    except FileNotFoundError as error:
        raise SetupError(f"{path} is missing. Download all the files of a split model.") from error
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error


def _architecture(header: Header, name: str | None) -> Architecture:
    kind = header.get("general.type", str, "model")
    if name == "clip" or kind == "mmproj":
        raise SetupError(
            f"{header.name} is a projector for pictures or sound, and not a language model. "
            "Give the model's main file, whose name lacks mmproj."
        )
    if kind == "adapter":
        raise SetupError(
            f"{header.name} is an adapter, and not a whole model. Give its base model, "
            "with the adapter in PEFT's format in --lora-modules."
        )
    if name is None:
        raise SetupError(f"{header.name} is a GGUF file, but names no model's architecture.")
    if name not in ARCHITECTURES:
        raise SetupError(
            f"{header.name} has the architecture {name!r}, which is not supported. "
            f"These are: {', '.join(ARCHITECTURES)}."
        )
    if "token_embd.weight" not in header.tensors:
        raise SetupError(f"{header.name} has no token_embd.weight, so it is not a whole model.")
    if "prism.hadamard.version" in header.metadata:
        raise SetupError(
            f"{header.name} has weights that are turned by a Hadamard matrix, which is not "
            "supported. Use another quantisation, such as Q4_K_M."
        )
    _check_counts(header, name)
    return ARCHITECTURES[name]


def _check_counts(header: Header, name: str) -> None:
    """Refuses more layers or experts than the file has, since recording them could take hours."""
    stacks = (tensor.shape[0] for tensor in header.tensors.values() if len(tensor.shape) > 2)
    most = {"block_count": len(header.tensors), "expert_count": max(stacks, default=0)}
    for key, limit in most.items():
        if (count := header.get(f"{name}.{key}", int, 0)) > limit:
            header.refuse(f"its {name}.{key} of {count} does not fit its tensors")
