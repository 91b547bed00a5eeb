"""What the table of architectures is written with, and the rules that most of them share."""

import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvrelay.internal.checkpoint.gguf.header import Header
from kvrelay.internal.errors import SetupError

Config = dict[str, Any]  # the content of config.json
Floats = NDArray[np.float32]

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_QKV_PART = re.compile(r"(?<=\.attn_)[qkv](?=\.)")
# llama.cpp's key for each setting of a scaled RoPE.
_SCALING_KEYS = {
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "attn_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}


class Origin(NamedTuple):
    """Where a module of the Hugging Face checkpoint is in the file, and how to undo the move."""

    names: tuple[str, ...]  # GGUF's modules, whose rows are stacked
    rows: Callable[[Config], Sequence[int]] | None = None  # which of those each row is
    undo: Callable[[Floats], Floats] | None = None  # for a tensor that is read whole, as a norm is


class Location(NamedTuple):
    """An Origin for one tensor, whose names are complete."""

    origin: Origin
    expert: int | None  # the slice of the file's tensors, if the name has an expert's number


class Settings:
    """The metadata of a file's own architecture. `size("block_count")` reads llama.block_count."""

    def __init__(self, header: Header, architecture: str, varying: Container[str] = ()) -> None:
        self.header = header
        self._varying = varying
        self._prefix = f"{architecture}."
        shapes = (tensor.shape for tensor in header.tensors.values())
        self._largest = max(len(header.tensors), *map(max, shapes))

    def get(self, key: str, default: Any = None) -> Any:
        """Returns a value. A float32 becomes the shortest decimal, as config.json had it."""
        value = self.header.metadata.get(self._prefix + key, default)
        return float(str(np.float32(value))) if isinstance(value, float) else value

    def count(self, key: str, default: int | None = None) -> int:
        """Returns a whole number, which some files give for each layer: then the largest."""
        value = self.get(key, default)
        if isinstance(value, list) and len(set(value)) > 1 and key not in self._varying:
            raise SetupError(
                f"{self.header.name} has a different {key} in each layer, which is not supported."
            )
        value = max(value) if value and isinstance(value, list) else value
        if type(value) is not int or value < 0:
            self.header.refuse(f"it needs {self._prefix}{key}, as a whole number")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        """Returns a count of layers or channels, which the tensors must be able to bear out."""
        value = self.count(key, default)
        if not 0 < value <= self._largest:
            self.header.refuse(f"its {self._prefix}{key} of {value} does not fit its tensors")
        return value

    @property
    def layers(self) -> int:
        """The model's own layers. Any after them predict further tokens (MTP)."""
        layers = self.size("block_count") - self.count("nextn_predict_layers", 0)
        if layers < 1:
            self.header.refuse("all of its layers are for multi-token prediction")
        return layers

    def by_layer(self, key: str) -> list[int]:
        """Returns a whole number or a flag for each layer. The file may give one for all."""
        value = self.get(key)
        values = value if isinstance(value, list) else [value] * self.layers
        if len(values) < self.layers or not isinstance(values[0], int):
            self.header.refuse(f"it needs {self._prefix}{key}, for each of its layers")
        return values[: self.layers]

    def has_tensor(self, name: str) -> bool:
        return name in self.header.tensors or _QKV_PART.sub("qkv", name) in self.header.tensors


@dataclass(frozen=True)
class Architecture:
    """How to present one of llama.cpp's architectures as the checkpoint that it was made from."""

    # Returns what config.json has beyond `common_config`, whose result it is given.
    config: Callable[[Settings, Config], Config]
    # From the checkpoint's modules to GGUF's. The first {} is the layer, and a second the expert.
    # A key may also be a tensor's whole name.
    modules: Mapping[str, str | Origin]
    alternative: Mapping[str, str | Origin] | None = None  # for files that lack those
    unused: tuple[str, ...] = ()  # prefixes of tensors that are no part of the language model
    # Gives more such prefixes, which depend on the config.
    unused_for: Callable[[Config], Iterable[str]] = lambda config: ()
    varying: tuple[str, ...] = ()  # keys whose values may differ from layer to layer

    def locate(self, name: str, tensors: Container[str]) -> Location | None:
        """Finds a tensor such as model.layers.3.mlp.up_proj.weight among those of a file."""
        for modules in (self.modules, self.alternative or {}):
            location = _location(modules, name)
            if not location:
                continue
            for origin in (location.origin, _within_qkv(location.origin)):
                if all(each in tensors for each in origin.names):
                    return location._replace(origin=origin)
        return None


def _within_qkv(origin: Origin) -> Origin:
    """Returns where Q, K or V is if the file has all three in one tensor. Others are unchanged."""
    part = _QKV_PART.search(origin.names[0])
    if not part or len(origin.names) > 1:
        return origin
    index = "qkv".index(part[0])

    def rows(config: Config) -> list[int]:
        heads = [config["num_attention_heads"], *[config["num_key_value_heads"]] * 2]
        own = origin.rows(config) if origin.rows else range(heads[index] * config["head_dim"])
        first = sum(heads[:index]) * config["head_dim"]
        return [first + row for row in own]

    return Origin((_QKV_PART.sub("qkv", origin.names[0]),), rows, origin.undo)


def _location(modules: Mapping[str, str | Origin], name: str) -> Location | None:
    layer, expert, *_ = *map(int, _NUMBER.findall(name)), None, None
    pattern = _NUMBER.sub("{}", name)
    module, dot, kind = (pattern, "", "") if pattern in modules else pattern.rpartition(".")
    if module not in modules:
        return None
    origin = _origin(modules[module])
    names = tuple(each.format(layer) + dot + kind for each in origin.names)
    return Location(origin._replace(names=names), expert)


def _origin(entry: str | Origin) -> Origin:
    return Origin((entry,)) if isinstance(entry, str) else entry


def in_layers(modules: Mapping[str, str | Origin]) -> dict[str, str | Origin]:
    """Puts the layer before names that are given within one, on both sides."""

    def placed(entry: str | Origin) -> Origin:
        origin = _origin(entry)
        return origin._replace(names=tuple(f"blk.{{}}.{name}" for name in origin.names))

    return {f"model.layers.{{}}.{module}": placed(entry) for module, entry in modules.items()}


def common_config(file: Settings) -> Config:
    """Returns what the architectures spell alike. The family refuses a setting that it lacks."""
    hidden_size = file.size("embedding_length")
    heads = file.size("attention.head_count")
    head_dim = file.size("attention.key_length", hidden_size // heads)
    config = {
        "hidden_size": hidden_size,
        "num_hidden_layers": file.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": file.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "intermediate_size": file.count("feed_forward_length", 0) or None,
        "max_position_embeddings": file.count("context_length"),
        "rms_norm_eps": file.get("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": not file.has_tensor("output.weight"),
        "rope_theta": file.get("rope.freq_base"),
        "rope_scaling": _rope_scaling(file),
        "partial_rotary_factor": _rotary_share(
            file.size("rope.dimension_count", head_dim), head_dim
        ),
        "use_mrope": file.get("rope.dimension_sections") and True,
        "is_causal": file.get("attention.causal"),
        "attn_logit_softcapping": file.get("attn_logit_softcapping") or None,
        "final_logit_softcapping": file.get("final_logit_softcapping") or None,
    }
    if file.count("expert_count", 0):
        config["num_local_experts"] = file.size("expert_count")
        config["num_experts_per_tok"] = file.size("expert_used_count")
    return config


def _rotary_share(channels: int, head_dim: int) -> float:
    """Returns the factor which, times `head_dim` and rounded down, gives `channels` again."""
    share = channels / head_dim
    return share if int(share * head_dim) == channels else float(np.nextafter(share, 2))


def _rope_scaling(file: Settings) -> Config | None:
    metadata = file.header.metadata
    if factors := metadata.get("rope_freqs.weight"):
        # Llama 3's scaling is saved as its result: a divisor for each pair, as LongRoPE has.
        return _longrope(factors, factors, 1)
    if long := metadata.get("rope_factors_long.weight"):
        short = metadata.get("rope_factors_short.weight")
        return _longrope(short, long, file.get("rope.scaling.attn_factor"))
    scaling = {ours: file.get(f"rope.scaling.{key}") for ours, key in _SCALING_KEYS.items()}
    scaling["factor"] = scaling["factor"] or file.get("rope.scale_linear")  # its first name
    kind = file.get("rope.scaling.type", "linear")
    if kind == "none" or not scaling["factor"]:
        return None
    return {"rope_type": kind} | {key: value for key, value in scaling.items() if value is not None}


def _longrope(short: Any, long: Any, attention_factor: float | None) -> Config:
    factors = {"short_factor": short, "long_factor": long, "attention_factor": attention_factor}
    return {"rope_type": "longrope"} | factors
