"""The files that a model is made of, and the ones that people have in their place."""

from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path

from kvrelay.internal.errors import SetupError

WEIGHT_INDEX = "model.safetensors.index.json"
# Where AutoGPTQ and AutoAWQ wrote their options, before config.json had a place for them.
QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
VISION_LORA = "vision-lora"  # the folder of Phi-4-multimodal's adapter for pictures
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",  # of sentence-transformers' modules, such as 1_Pooling
    *QUANTIZATION_FILES,
]
# Of a model without an index. AutoGPTQ names the file for its bits and its group size.
LONE_WEIGHT_FILES = ["model.safetensors", "gptq_model-*g.safetensors"]
_LFS_POINTER = b"version https://git-lfs."


def lone_weight_file(names: Collection[str]) -> str:
    found = (name for each in LONE_WEIGHT_FILES for name in sorted(names) if fnmatch(name, each))
    return next(found, LONE_WEIGHT_FILES[0])


def missing_file_error(model: str, name: str) -> SetupError:
    if name == "tokenizer.json":
        return SetupError(
            f"{model} has no {name}. Copy it from the base model, or make it with transformers: "
            "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)."
        )
    return SetupError(f"{model} has no {name}. Is it a Hugging Face model?")


def refuse_other_formats(model: str, names: Collection[str]) -> None:
    """Raises if these file names show why a model lacks the files that are needed."""
    if "adapter_config.json" in names and "config.json" not in names:
        raise SetupError(
            f"{model} is an adapter, such as a LoRA, and not a whole model. Give its base model, "
            f"with --lora-modules NAME={model}."
        )
    if any(fnmatch(name, "*model*.safetensors") for name in names):
        return
    if ggufs := sorted(name for name in names if name.lower().endswith(".gguf")):
        raise SetupError(
            f"{model} holds GGUF files. Name one, as {model}/FILE, or on Hugging Face by its "
            f"quantisation, as OWNER/REPO:Q4_K_M. They are: {', '.join(ggufs)}."
        )
    if any(fnmatch(name, "consolidated*") for name in names):
        raise SetupError(
            f"{model} has only consolidated weights, in their publisher's own layout. "
            "Give the Hugging Face version, which has config.json and model*.safetensors."
        )
    if any(fnmatch(name, "*model*.bin") or name.endswith((".pt", ".pth")) for name in names):
        raise SetupError(
            f"{model} has only pickled weights (.bin or .pt), which can run code when loaded. Give "
            "a safetensors version, or make one with transformers' save_pretrained."
        )


def refuse_lfs_pointer(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError:
        return  # whoever reads it says so
    if start == _LFS_POINTER:
        raise SetupError(
            f"{path} is a Git LFS pointer, not the file itself. "
            f"Install git-lfs and run `git lfs pull` in {path.parent}."
        )
