"""From --speculative-config to a draft model that is ready to be loaded."""

from dataclasses import replace
from typing import Any

from decode_node.speculation.checkpoint import about_draft, fetch_draft
from decode_node.speculation.config import DraftModelConfig
from engine.backends.reference.ipex import IPEX
from engine.loading.draft import DraftLoader
from engine.loading.opened_model import supported_config
from engine.loading.selection import REFERENCE
from engine.settings import DeviceSettings


def open_draft(settings: DeviceSettings, config: DraftModelConfig, step_tokens: int) -> DraftLoader:
    """Checks and opens the draft model for a node whose device has been settled."""
    fetched = fetch_draft(settings, config, supported_config)
    own = replace(
        settings,
        model=fetched.model,
        revision=None,
        hf_overrides=None,
        lora_modules=(),
        quantization=_quantization(settings, config),
        max_model_len=config.max_model_len,
        kv_cache_dtype="auto",
    )
    with about_draft(config.model):
        return DraftLoader(own, step_tokens)


def _quantization(settings: DeviceSettings, config: DraftModelConfig) -> Any:
    """Settles the draft's --quantization.

    On the CPU's own kernels a draft step's time goes on reading the weights, and rounding them
    costs few accepted tokens.
    """
    if config.quantization != "auto":
        return None if config.quantization == "none" else config.quantization
    is_native = settings.device == "cpu" and settings.kernels not in (REFERENCE, IPEX)
    return "int4" if is_native else None
