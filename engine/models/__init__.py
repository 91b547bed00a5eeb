"""The table of architectures. Each is a function that reads config.json into a ModelConfig."""

from typing import Any

from engine.graph.program import Program
from engine.models.common import FULL, Family, layer_count, multimodal
from engine.models.config import ModelConfig
from engine.models.config_file import ConfigFile
from engine.models.families import gpt_oss, phi, smollm3
from engine.models.families.gemma import gemma3, gemma4
from engine.models.families.glm import glm, glm4_moe
from engine.models.families.granite import granite, granite_hybrid
from engine.models.families.llama import idefics3, llama, llama4
from engine.models.families.mistral import mistral, mistral3
from engine.models.families.qwen import qwen, qwen3_5, qwen_vl
from kvrelay.internal.checkpoint.limits import text_model
from kvrelay.internal.checkpoint.task import BIDIRECTIONAL
from kvrelay.internal.errors import SetupError

ARCHITECTURES: dict[str, Family] = {
    "llama": llama.llama,
    "llama4_text": llama4.llama4_text,
    "llama4": multimodal(llama4.llama4_text),
    "idefics3": idefics3.idefics3,
    "smollm3": smollm3.smollm3,
    "mistral": mistral.mistral,
    "mixtral": mistral.mixtral,
    "ministral3": mistral3.ministral3,
    "mistral3": multimodal(mistral3.mistral3_text),
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen2_5_vl": qwen_vl.qwen2_5_vl,
    "qwen3_vl": multimodal(qwen_vl.qwen3_vl_text),
    "qwen3_vl_moe": multimodal(qwen_vl.qwen3_vl_moe_text),
    "qwen3_next": qwen3_5.qwen3_next,
    "qwen3_5_text": qwen3_5.qwen3_5_text,
    "qwen3_5": multimodal(qwen3_5.qwen3_5_text),
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe_text,
    "qwen3_5_moe": multimodal(qwen3_5.qwen3_5_moe_text),
    "granite": granite.granite,
    "granitemoe": granite.granite_moe,
    "granitemoehybrid": granite_hybrid.granite_moe_hybrid,
    "phi3": phi.phi3,
    "phi4mm": phi.phi4_multimodal,
    "phi4_multimodal": phi.phi4_multimodal,
    "glm": glm.glm,
    "glm4": glm.glm4,
    "glm4_moe": glm4_moe.glm4_moe,
    "gemma3_text": gemma3.gemma3_text,
    "gemma3": multimodal(gemma3.gemma3_text),
    "gemma4_text": gemma4.gemma4_text,
    "gemma4": multimodal(gemma4.gemma4_text),
    "gemma4_unified_text": gemma4.gemma4_unified_text,
    "gemma4_unified": multimodal(gemma4.gemma4_unified_text),
    "gpt_oss": gpt_oss.gpt_oss,
}
# Heads that share a model_type with a language model, and do not predict tokens.
_OTHER_HEADS = ("Classification", "QuestionAnswering", "RewardModel")


def read_config(raw: dict[str, Any]) -> ModelConfig:
    """Reads the content of config.json, or raises SetupError if it cannot generate."""
    if raw.get("model_type") in BIDIRECTIONAL:
        raise encoder_error()
    if any(head in str(raw.get("architectures")) for head in _OTHER_HEADS):
        raise SetupError(
            f"The architecture {raw['architectures']} does not generate text. "
            "Use a causal language model."
        )
    return read_language_model(raw)


def read_language_model(raw: dict[str, Any]) -> ModelConfig:
    """Does the same whatever head the model has."""
    model_type = str(raw.get("model_type"))
    if model_type not in ARCHITECTURES:
        hint = " For GLM-4, use the checkpoint whose name ends in -hf." * (model_type == "chatglm")
        raise SetupError(
            f"The architecture {model_type!r} is not supported. "
            f"Use a model whose model_type is one of: {', '.join(ARCHITECTURES)}.{hint} "
            f"To embed or to score, it may also be one of: {', '.join(BIDIRECTIONAL)}. "
            "To transcribe, it must be whisper."
        )
    text = text_model(raw)
    file = ConfigFile(text.config | {"context_limit": text.context_limit})
    config = ARCHITECTURES[model_type](file)
    file.refuse_unread(layer_types=[FULL] * layer_count(file))
    return config


def encoder_error() -> SetupError:
    return SetupError(
        "This model embeds or scores, and does not generate text. "
        "It runs on prefill nodes alone, and needs no decode node."
    )


def record_model(raw: dict[str, Any]) -> tuple[ModelConfig, Program]:
    """Reads the content of config.json, and records the model's `decode` program."""
    config = read_config(raw)
    return config, config.record()
