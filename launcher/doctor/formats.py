"""The formats that a node would hold a checkpoint's matrices in, told without its weights."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from engine.graph.ops import cost_of
from engine.graph.program import Matrix
from engine.loading.opened_model import OpenedModel, open_source
from engine.weights.formats.format import WeightFormat
from engine.weights.formats.precision import Precision
from engine.weights.formats.stored import Floats, Stored
from engine.weights.held import held_formats
from engine.weights.sources.source import RandomWeights
from engine.weights.unfusing import unfuse_mixed

_EXPERT = re.compile(r"\.experts\.\d+\.")
_VOCABULARY = re.compile(r"embed_tokens|lm_head")
_SKIP_LISTS = ("modules_to_not_convert", "ignore", "ignored_layers")


def saved_format(model: OpenedModel) -> WeightFormat | None:
    """Returns the format of a checkpoint's quantised modules, as far as its config.json tells."""
    if not (options := model.checkpoint.config.get("quantization_config")):
        return None
    if options.get("quant_method") == "mxfp4":
        return WeightFormat.MXFP4
    has_4_bits = re.search(r'"awq"|bits?": 4\b', json.dumps(options).lower())
    return WeightFormat.INT4 if has_4_bits else WeightFormat.INT8


def estimated_formats(model: OpenedModel, precision: Precision) -> dict[Matrix, WeightFormat]:
    if model.checkpoint.gguf:  # whose header has every tensor's type
        source = open_source(model.checkpoint)
        return held_formats(unfuse_mixed(model.program, source), source, precision)
    return held_formats(model.program, _AsConfigured(model), precision)


def busiest_format(model: OpenedModel, precision: Precision) -> WeightFormat:
    """Returns the format in which a prompt's tokens meet the most weights."""
    formats = estimated_formats(model, precision)
    by_part = {part: format for matrix, format in formats.items() for part in matrix.parts}
    weights = Counter[WeightFormat]()
    for instruction in model.program.instructions:
        share = cost_of(instruction).used_share
        for matrix in (each for each in instruction.matrices if not each.sensitive):
            for name, outputs in matrix.parts:
                weights[by_part[name, outputs]] += round(share * outputs * matrix.inputs)
    return max(weights, key=weights.__getitem__)


class _AsConfigured(RandomWeights):
    """Weights that claim the formats which quantization_config gives their modules."""

    def __init__(self, model: OpenedModel) -> None:
        self._format = saved_format(model)
        options = model.checkpoint.config.get("quantization_config") or {}
        self._skipped = list(_skip_patterns(options))
        self._cached_format_of = cache(self._format_of)

    def open(self, name: str, shape: tuple[int, int], index: int | None = None) -> Stored:
        module = _EXPERT.sub(".experts.0.", name.removesuffix(".weight"))  # all are alike
        return Floats(torch.zeros_like, self._cached_format_of(module))

    def _format_of(self, module: str) -> WeightFormat | None:
        if self._format is WeightFormat.MXFP4:
            return self._format if _EXPERT.search(module) else None
        # A multimodal model's modules go by any of these names.
        old = "language_model.model."
        names = {module, *(module.replace(old, new) for new in ("model.language_model.", "model."))}
        is_skipped = any(pattern.search(name) for pattern in self._skipped for name in names)
        return None if is_skipped or _VOCABULARY.search(module) else self._format


def _skip_patterns(options: dict[str, Any]) -> Iterator[re.Pattern[str]]:
    """Yields a pattern for each kind of module that was left as floats."""
    lists = (options[key] for key in _SKIP_LISTS if isinstance(options.get(key), list))
    entries = [str(entry) for listed in lists for entry in listed]
    entries += [key for key in options.get("dynamic") or () if key.startswith("-:")]  # GPTQ's
    for entry in entries:
        if entry.startswith(("re:", "-:")):
            with suppress(re.error):
                yield re.compile(f"^(?:{entry.partition(':')[2]})")
        else:
            words = re.escape(entry.strip(".")).replace(r"\*", ".*")
            yield re.compile(rf"(?:^|\.){words}(?:$|\.)")
