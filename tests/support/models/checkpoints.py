"""Checkpoints for tests, and transformers as their oracle."""

import copy
import json
import shutil

from kvrelay.internal.checkpoint.checkpoint import Checkpoint

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

TINY = {
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 144,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "initializer_range": 0.2,  # large enough that the output depends on the whole context
}
QUICK_VOCABULARY = 2048
_TINY_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 32,
    "patch_size": 16,
}


def save_tiny(folder, model_type, *, seed=0, shard_size="1GB", **config):
    """A random model as transformers saves it, with no tokenizer."""
    import torch
    from transformers import AutoConfig

    config = copy.deepcopy(TINY | config)  # transformers writes into it
    if model_type == "gemma3":
        config = {"text_config": config, "vision_config": _TINY_VISION, "mm_tokens_per_image": 4}
    elif model_type in ("gemma4", "gemma4_unified"):
        config = {"text_config": config}
    elif model_type in ("qwen3_5", "qwen3_5_moe"):
        tied = config.get("tie_word_embeddings", False)
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
        config = {"text_config": config, "vision_config": vision, "tie_word_embeddings": tied}
    elif model_type in ("mistral3", "llama4"):
        config["model_type"] = config.pop("text_model_type", "llama4_text")
        config = {"text_config": config, "vision_config": _TINY_VISION}
    elif model_type in ("phi3", "glm", "glm4", "smollm3"):
        config["pad_token_id"] = None  # the default is outside a small vocabulary
    torch.manual_seed(seed)
    model = _auto_class(model_type).from_config(AutoConfig.for_model(model_type, **config))
    for name, tensor in model.state_dict().items():
        # Norms start as ones and biases as zeros, which would hide a mix-up.
        if tensor.ndim == 1 or name.endswith("_bias"):
            tensor += torch.randn_like(tensor) * 0.2
        if name.endswith("gate_up_proj_bias"):  # so that gpt-oss clamps some of its gates
            tensor *= 20
        if name.endswith("A_log"):  # a state would otherwise be forgotten within a few tokens
            tensor.copy_(torch.linspace(-7, 1, len(tensor)))
    model.save_pretrained(folder, max_shard_size=shard_size)
    return folder


def _auto_class(model_type):
    """The class that keeps a multimodal model's wrapper."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    is_wrapped = model_type in ("qwen3_5", "qwen3_5_moe", "mistral3", "llama4")
    return AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM


def save_tiny_llama(folder, **options):
    return add_tokenizer(save_tiny(folder, "llama", **options))


def save_quick_llama(folder, **options):
    """The tiny Llama with only the first tokens of its vocabulary.

    With all 49,152, the output layer is most of a step, and the tokenizer much of a server's start.
    """
    save_tiny_llama(folder, vocab_size=QUICK_VOCABULARY, **options)
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    bpe = tokenizer["model"]
    bpe["vocab"] = {token: id_ for token, id_ in bpe["vocab"].items() if id_ < QUICK_VOCABULARY}
    pairs = [merge.split(" ") for merge in bpe["merges"]]
    bpe["merges"] = [f"{a} {b}" for a, b in pairs if {a, b, a + b} <= bpe["vocab"].keys()]
    path.write_text(json.dumps(tokenizer))
    return folder


def add_tokenizer(folder):
    for path in Checkpoint.find(SMOLLM2, weights=False).folder.glob("tokenizer*.json"):
        shutil.copy(path, folder)
    return folder


def load_oracle(folder, dtype="float32"):
    from transformers import AutoConfig

    auto_class = _auto_class(AutoConfig.from_pretrained(folder).model_type)
    return auto_class.from_pretrained(folder, dtype=dtype).eval().requires_grad_(False)


def oracle_logprobs(oracle, prompt, output):
    """[len(output), vocabulary]: what the oracle gives at each position of `output`."""
    import torch

    logits = oracle(torch.tensor([prompt + output[:-1]]), logits_to_keep=len(output)).logits
    return logits[0].float().log_softmax(-1)
