"""Checkpoints for tests, and transformers as their oracle."""

import shutil

from kvrelay.internal.checkpoint import Checkpoint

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


def save_tiny_llama(folder, *, seed=0, shard_size="1GB", **config):
    """A random Llama as transformers saves it, with SmolLM2's tokenizer."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    model = LlamaForCausalLM(LlamaConfig(**TINY | config))
    for parameter in model.parameters():
        if (
            parameter.ndim == 1
        ):  # norms start as ones and biases as zeros, which would hide a mix-up
            parameter.data += torch.randn_like(parameter) * 0.2
    model.save_pretrained(folder, max_shard_size=shard_size)
    for path in Checkpoint.find(SMOLLM2, weights=False).folder.glob("tokenizer*.json"):
        shutil.copy(path, folder)
    return folder


def load_oracle(folder, dtype="float32"):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval().requires_grad_(False)


def oracle_logprobs(oracle, prompt, output):
    """[len(output), vocabulary]: what the oracle gives at each position of `output`."""
    import torch

    logits = oracle(torch.tensor([prompt + output[:-1]]), logits_to_keep=len(output)).logits
    return logits[0].float().log_softmax(-1)
