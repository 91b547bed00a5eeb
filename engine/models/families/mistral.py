"""Mistral, which is Llama with a sliding window, and Mixtral, which has experts too."""

from dataclasses import replace

from engine.models.common import expert_counts, plain_decoder, separate_experts, with_windows
from engine.models.config import Mixture, ModelConfig
from engine.models.config_file import ConfigFile


def mistral(file: ConfigFile) -> ModelConfig:
    file.defaults(num_key_value_heads=8, sliding_window=4096)
    return with_windows(file, plain_decoder(file))


def mixtral(file: ConfigFile) -> ModelConfig:
    file.defaults(sliding_window=None, rope_theta=1e6, rms_norm_eps=1e-5)
    c = mistral(file)
    count, active = expert_counts(file, 8, 2)

    def mixture(layer: int) -> Mixture:
        block, names = f"model.layers.{layer}.block_sparse_moe", ("w1", "w3", "w2")
        experts = separate_experts(block, names, count, c.hidden_size, c.intermediate_size)
        return Mixture(f"{block}.gate.weight", *experts, active, normalize=True)

    return replace(c, mixtures=tuple(map(mixture, range(c.layers))))
