"""The table of processors, by config.json's model_type."""

from collections.abc import Callable
from typing import Any

from kvrelay.internal.pictures.families import gemma3, gemma4, idefics3, llama4, phi4, qwen
from kvrelay.internal.pictures.processor import Processor

# Each is given config.json, and the settings of the checkpoint's processor and image processor.
PROCESSORS: dict[str, Callable[[dict[str, Any], dict[str, Any]], Processor]] = {
    "idefics3": idefics3.Idefics3Processor.read,
    "qwen2_5_vl": qwen.QwenProcessor.read,
    "qwen3_vl": qwen.QwenProcessor.read,
    "qwen3_vl_moe": qwen.QwenProcessor.read,
    "qwen3_5": qwen.QwenProcessor.read,
    "qwen3_5_moe": qwen.QwenProcessor.read,
    "gemma3": gemma3.Gemma3Processor.read,
    "gemma4": gemma4.Gemma4Processor.read,
    "gemma4_unified": gemma4.Gemma4Processor.read,
    "llama4": llama4.Llama4Processor.read,
    "phi4mm": phi4.Phi4Processor.read,
    "phi4_multimodal": phi4.Phi4Processor.read,
}
