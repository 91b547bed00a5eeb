"""The table of vision towers, by config.json's model_type."""

from collections.abc import Callable
from typing import Any

from engine.models.vision import gemma3, gemma4, gemma4_unified, idefics3, llama4, phi4
from engine.models.vision.qwen import qwen2_5_vl, qwen3_5, qwen3_vl
from engine.models.vision.tower import Tower

# Each reads the content of config.json. If it raises SetupError, the model still serves text.
TOWERS: dict[str, Callable[[dict[str, Any]], Tower]] = {
    "idefics3": idefics3.Idefics3Tower.read,
    "qwen2_5_vl": qwen2_5_vl.Qwen25VlTower.read,
    "qwen3_vl": qwen3_vl.Qwen3VlTower.read,
    "qwen3_vl_moe": qwen3_vl.Qwen3VlTower.read,
    "qwen3_5": qwen3_5.read,
    "qwen3_5_moe": qwen3_5.read,
    "gemma3": gemma3.Gemma3Tower.read,
    "gemma4": gemma4.Gemma4Tower.read,
    "gemma4_unified": gemma4_unified.Gemma4UnifiedTower.read,
    "llama4": llama4.Llama4Tower.read,
    "phi4mm": phi4.Phi4Tower.read,
    "phi4_multimodal": phi4.Phi4Tower.read,
}
