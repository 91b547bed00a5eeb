"""Writes GGUF files by the rules of llama.cpp's converter, with the `gguf` package's tables."""

import json
import re

import gguf
import numpy as np
from safetensors.numpy import load_file

from tests.support.models.gguf_rules import RULES

Type = gguf.GGMLQuantizationType
_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe"}
_ARCHITECTURES |= {"glm": "chatglm", "gemma3_text": "gemma3"}
_ARCHITECTURES |= {model_type: name for model_type, (name, _) in RULES.items()}
_PERMUTED = ("llama", "granite", "granitemoe", "granitehybrid", "smollm3", "mistral3")
_KEYS = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "rope_theta": "rope.freq_base",
}
# Where each type's float16 scales are in a block, for the types that the package cannot quantise.
_SCALES_AT = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


def write_gguf(path, metadata, tensors, *, max_tensors=0):
    """A tensor is an array of floats, or its type and its bytes. Returns the first file's path."""
    metadata = dict(metadata)
    writer = gguf.GGUFWriter(
        path, metadata.pop("general.architecture"), split_max_tensors=max_tensors
    )
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        kind, content = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, np.ascontiguousarray(content), raw_dtype=kind and Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(path.parent.glob(f"{path.stem}-00001-*")) if max_tensors else path


def random_blocks(kind, shape, seed=0):
    """Returns a tensor of random bytes, whose scales are small and finite."""
    random = np.random.default_rng(seed)
    if kind in ("F32", "F16", "BF16", "MXFP4"):
        floats = random.normal(0, 0.1, shape).astype(np.float32)
        return kind, gguf.quantize(floats, Type[kind]).view(np.uint8)
    weights, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = random.integers(256, size=(*shape[:-1], shape[-1] // weights, size), dtype=np.uint8)
    halves = blocks.view(np.float16)
    for place in _SCALES_AT.get(kind, (0, 2) if kind.endswith("_1") else (0,)):
        halves[..., place // 2] = random.uniform(-1, 1, blocks.shape[:-1]) * 2**-9
    return kind, blocks.reshape(*shape[:-1], -1)


def converted(folder):
    """Returns the metadata and the tensors of a checkpoint that transformers has saved."""
    config = json.loads((folder / "config.json").read_text())
    name = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    ropes = config["rope_parameters"]
    config |= ropes.get("full_attention", ropes)
    config["head_dim"] = config.get("head_dim") or (
        config["hidden_size"] // config["num_attention_heads"]
    )
    settings = {key: config[ours] for ours, key in _KEYS.items() if config.get(ours)}
    turned = int(config["head_dim"] * (config.get("partial_rotary_factor") or 1))
    settings["rope.dimension_count"] = turned
    if config["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": config["rope_type"]}
        settings |= {"rope.scaling.factor": config["factor"]}
    if "sliding_attention" in ropes:
        settings["rope.freq_base_swa"] = ropes["sliding_attention"]["rope_theta"]
    saved = {n: t for path in folder.glob("*.safetensors") for n, t in load_file(path).items()}
    if config["model_type"] in RULES:
        _, rule = RULES[config["model_type"]]
        settings |= rule(config, saved)
    metadata = {f"{name}.{key}": value for key, value in settings.items()}
    metadata |= {"general.architecture": name} | _vocabulary(folder)
    return metadata, _tensors(saved, name, config) | _rope_tensors(config)


def _vocabulary(folder):
    if not (folder / "tokenizer.json").exists():
        return {}
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "tokenizer_config.json").read_text())
    ids = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    values = {"model": "gpt2", "pre": "smollm", "tokens": tokens}
    values["merges"] = tokenizer["model"]["merges"]
    values["token_type"] = [3 if token in special else 1 for token in tokens]
    values |= {f"{name}_token_id": ids[config[f"{name}_token"]] for name in ("bos", "eos")}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return metadata | {"tokenizer.chat_template": config["chat_template"]}


def _tensors(saved, architecture, config):
    [number] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(number, config["num_hidden_layers"])
    tensors = {}
    for name, tensor in _with_stacked_experts(saved).items():
        if architecture in _PERMUTED and re.search(r"[qk]_proj", name):
            halves = tensor.reshape(-1, 2, config["head_dim"] // 2, *tensor.shape[1:])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            tensor = tensor + 1
        tensors[names.get_name(name, (".weight", ".bias", ".scale"))] = tensor
    return tensors


def _with_stacked_experts(saved):
    tensors = {}
    for name, tensor in saved.items():
        if name.endswith("input_linear.weight"):
            layer = name.split(".")[2]
            for part, half in zip(("gate", "up"), np.split(tensor, 2, 1), strict=True):
                tensors[f"blk.{layer}.ffn_{part}_exps.weight"] = half
        elif ".experts.0." in name:
            names = (name.replace(".experts.0.", f".experts.{i}.") for i in range(len(saved)))
            stacked = name.replace(".experts.0.", ".experts.")
            stacked = re.sub(r"model\.(.*)block_sparse_moe", r"\1feed_forward", stacked)
            tensors[stacked] = np.stack([saved[each] for each in names if each in saved])
        elif ".experts." not in name:
            tensors[name] = tensor
    return tensors


def _rope_tensors(config):
    if config["rope_type"] == "longrope":
        factors = {n: np.float32(config[f"{n}_factor"]) for n in ("short", "long")}
        return {f"rope_factors_{name}.weight": each for name, each in factors.items()}
    if config["rope_type"] != "llama3":
        return {}
    dim = config["head_dim"]
    wavelengths = 2 * np.pi * config["rope_theta"] ** (np.arange(0, dim, 2) / dim)
    low, high = config["low_freq_factor"], config["high_freq_factor"]
    turns = config["original_max_position_embeddings"] / wavelengths
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return {"rope_freqs.weight": np.float32(1 / ((1 - kept) / config["factor"] + kept))}


def bare_llama(hidden_size=32, kind_of=lambda name: "F32", **more):
    """Returns the metadata and the tensors of a Llama of one layer, with random weights."""
    sizes = {"embedding_length": hidden_size, "feed_forward_length": hidden_size, "block_count": 1}
    sizes |= {"attention.head_count": 2, "context_length": 512}
    metadata = {f"llama.{key}": value for key, value in sizes.items()}
    metadata |= {"general.architecture": "llama", "tokenizer.ggml.model": "gpt2"}
    metadata |= {"tokenizer.ggml.pre": "gpt-2", "tokenizer.ggml.tokens": list("abc")}
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {f"blk.0.{name}": (hidden_size, hidden_size) for name in matrices}
    shapes["token_embd"] = (301, hidden_size)
    tensors = {
        f"{name}.weight": random_blocks(kind_of(name), shape, seed)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        tensors[f"{name}.weight"] = np.ones(hidden_size, np.float32)
    return metadata | more, tensors
