"""LoRA adapters in PEFT's format, as far as they can be known without torch."""

import hashlib
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.model_files import refuse_lfs_pointer
from kvrelay.internal.checkpoint.stamp import files_stamp
from kvrelay.internal.checkpoint.weight_files import Entry, read_header, refuse_cut_off
from kvrelay.internal.errors import SetupError
from kvrelay.internal.paths import user_path

MAX_RANK = 512  # kMaxLoraRank in the kernels
MERGE_INSTEAD = "Merge it into its base model with PEFT's merge_and_unload, and serve the result."

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_FLOATS = ("F32", "BF16", "F16")
# target_modules such as q_proj match in these too. Text never goes through them.
_FOR_PICTURES = re.compile(
    r"(model\.)*(vision_tower|vision_model|visual|multi_modal_projector|connector|embed_vision)\."
)
_FOR_SOUND = re.compile(r"(model\.)*(audio_tower|embed_audio)\.")

# PEFT's variants of LoRA are each turned on by a `use_` switch or a `_config`, or by one of these.
_OTHER_VARIANTS = {
    "alora_invocation_tokens",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
}
_PLAIN_VARIANTS = {"use_rslora", "eva_config", "megatron_config", "runtime_config"}
# Values of init_lora_weights that leave the base model's weights alone, as PiSSA and LoftQ do not.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")


class LoraModule(NamedTuple):
    """An adapter's change to one linear: scale * B @ A is added to its weight."""

    a: str  # the name of the tensor [rank, inputs]
    b: str  # the name of the tensor [outputs, rank]
    rank: int
    inputs: int
    outputs: int
    scale: float


@dataclass(frozen=True)
class Adapter:
    name: str  # that requests give as their model
    root: str  # the Hugging Face id or the folder
    weights: Path | None  # None if its tensors are among the model's own
    modules: Mapping[str, LoraModule]  # by the names of their linears in transformers
    digest: str  # of all that decides its results. Routers and nodes know it by this
    stamp: object = None  # of its weights, from before the digest was taken

    @property
    def text_modules(self) -> dict[str, LoraModule]:
        """The modules of the language model, which are the only ones that are applied."""
        return {
            name: module
            for name, module in self.modules.items()
            if not (_FOR_PICTURES.match(name) or _FOR_SOUND.match(name))
        }

    @property
    def changes_tower(self) -> bool:
        return any(map(_FOR_PICTURES.match, self.modules))

    def check_unchanged(self) -> None:
        """Raises if its weights may no longer be those of its digest, by which KV is shared."""
        if files_stamp(str(self.weights)) != self.stamp:
            raise self.error("changed while it was loaded. Start again once it has been saved.")

    def error(self, complaint: str) -> SetupError:
        return _error(self.name, complaint)


def open_adapters(lora_modules: Iterable[str]) -> list[Adapter]:
    """Finds or downloads the adapters of --lora-modules, and refuses any that is not plain LoRA."""
    roots: dict[str, str] = {}
    for name, _, root in (each.partition("=") for each in lora_modules):
        if roots.setdefault(name, root) != root:
            raise SetupError(f"--lora-modules gives two adapters the name {name}. Rename one.")
    return [_open(name, root) for name, root in roots.items()]


def refuse_adapters(lora_modules: Collection[str]) -> None:
    """Raises if a model that embeds, scores or transcribes is given any adapter."""
    if lora_modules:
        raise SetupError("--lora-modules is only for models that generate. Merge the adapter in.")


def _open(name: str, root: str) -> Adapter:
    folder = _find_folder(name, root)
    if not (folder / _CONFIG).exists():
        raise _error(name, f"has no {_CONFIG} in {root}. Give the folder that PEFT saved.")
    config = Checkpoint(folder).read_json(_CONFIG)
    weights = folder / _WEIGHTS
    stamp = files_stamp(str(weights))
    try:
        _refuse_variants(name, config)
        modules = _read_modules(name, config, _read_entries(name, weights))
    except (AttributeError, OverflowError, TypeError, ValueError, re.error) as error:
        raise _error(name, f"has a malformed {_CONFIG}: {error}.") from error
    return Adapter(name, root, weights, modules, _digest(weights, modules), stamp)


def _find_folder(name: str, root: str) -> Path:
    path = user_path(root)
    if path.is_dir():
        return path.resolve()
    if root.lower().endswith(".gguf"):
        raise _error(name, "is a GGUF file. Give the PEFT folder that it was converted from.")
    if path.exists():
        raise _error(name, f"is the file {root}. Give the folder that holds {_CONFIG}.")
    if root.startswith((".", "/", "~")) or root.count("/") != 1:  # it is no OWNER/NAME
        raise _error(name, f"is in the folder {root}, which does not exist.")
    # Imported late: a node that is given folders need not load the Hub's library.
    from kvrelay.internal.checkpoint import hub

    return hub.download(root, None, [_CONFIG, _WEIGHTS])


def _refuse_variants(name: str, config: dict[str, Any]) -> None:
    """Refuses the kinds of adapter that do more than add a low-rank product to some linears."""
    if "peft_type" not in config:
        raise _error(name, f"is not in PEFT's format: its {_CONFIG} has no peft_type.")
    allowed: dict[str, tuple[Any, ...]] = {
        "peft_type": ("LORA",),
        "task_type": ("CAUSAL_LM",),
        "bias": ("none",),
        "init_lora_weights": _PLAIN_INITS,
    }
    for key, value in config.items():
        is_variant = key in _OTHER_VARIANTS or key.startswith("use_") or key.endswith("_config")
        is_plain = value in allowed[key] if key in allowed else not is_variant
        if value and not is_plain and key not in _PLAIN_VARIANTS:
            setting = f"{key} {json.dumps(value)[:100]}"
            raise _error(name, f"has {setting}, and only plain LoRA is served. {MERGE_INSTEAD}")


def _read_entries(name: str, weights: Path) -> dict[str, Entry]:
    if not weights.exists():
        raise _error(
            name,
            f"has no {_WEIGHTS}. If it has adapter_model.bin, which can run code when loaded, "
            "save it again with PEFT's save_pretrained.",
        )
    refuse_lfs_pointer(weights)
    refuse_cut_off(weights)
    with weights.open("rb") as file:
        return read_header(file)


def _read_modules(
    name: str, config: dict[str, Any], entries: dict[str, Entry]
) -> dict[str, LoraModule]:
    """Pairs the tensors up. They say which linears are adapted, so target_modules is not read."""
    factors: dict[str, dict[str, str]] = {}
    for tensor, entry in sorted(entries.items()):
        match = _FACTOR.fullmatch(tensor)
        if not match or len(entry.shape) != 2 or entry.dtype not in _FLOATS:
            raise _error(name, f"has {tensor}, which is not LoRA of a linear. {MERGE_INSTEAD}")
        factors.setdefault(match[1], {})[match[2]] = tensor
    if not factors:
        raise _error(name, f"has no tensors in its {_WEIGHTS}. Save it again.")

    modules = {}
    for module, pair in factors.items():
        if len(pair) < 2:
            raise _error(name, f"has only one of lora_A and lora_B for {module}. Save it again.")
        rank, inputs = entries[pair["A"]].shape
        outputs, b_rank = entries[pair["B"]].shape
        if not rank == b_rank == _option_of(module, config, "r", "rank_pattern"):
            raise _error(name, f"has another rank for {module} than its {_CONFIG} says.")
        if not 0 < rank <= MAX_RANK:
            raise _error(name, f"has rank {rank}, and the most is {MAX_RANK}. {MERGE_INSTEAD}")
        alpha = float(_option_of(module, config, "lora_alpha", "alpha_pattern"))
        if not math.isfinite(alpha):
            raise ValueError(f"lora_alpha is {alpha}")
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        modules[module] = LoraModule(pair["A"], pair["B"], rank, inputs, outputs, scale)
    return modules


def _option_of(module: str, config: dict[str, Any], key: str, patterns_key: str) -> Any:
    """Returns the value of the first pattern that ends the module's name, or else of `key`."""
    for pattern, value in (config.get(patterns_key) or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return value
    return config.get(key, 8)  # PEFT's default for both the rank and alpha


def _digest(weights: Path, modules: Mapping[str, LoraModule]) -> str:
    with weights.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(json.dumps([module.scale for module in modules.values()]).encode())
    return digest.hexdigest()[:32]


def _error(name: str, complaint: str) -> SetupError:
    return SetupError(f"The adapter {name} {complaint}")
