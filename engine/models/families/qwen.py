"""Qwen2, Qwen2.5 and QwQ have biases on Q, K and V. Qwen3 and Qwen3-MoE normalise Q and K."""

from dataclasses import replace

from engine.models.common import (
    expert_counts,
    plain_decoder,
    separate_experts,
    with_attention_bias,
    with_windows,
)
from engine.models.config import Mixture, ModelConfig
from engine.models.config_file import ConfigFile


def qwen2(file: ConfigFile) -> ModelConfig:
    file.expect("attention_bias", True)
    file.expect("qkv_bias", True)
    file.defaults(num_key_value_heads=32)
    return replace(_qwen(file, file.size("max_window_layers", 28, least=0)), qkv_bias=True)


def qwen3(file: ConfigFile) -> ModelConfig:
    file.defaults(num_key_value_heads=32, head_dim=128)
    return _qwen3(file, file.size("max_window_layers", 28, least=0))


def qwen3_moe(file: ConfigFile) -> ModelConfig:
    file.defaults(num_key_value_heads=4)
    c = _qwen3(file, full_layers=0)
    count, active = expert_counts(file, 128, 8)
    inner, every = file.size("moe_intermediate_size", 768), file.size("decoder_sparse_step", 1)
    dense = file.get("mlp_only_layers", [])
    if type(dense) is not list:
        file.lacks("mlp_only_layers", "a list of layers' numbers")

    def mixture(layer: int) -> Mixture | None:
        if layer in dense or (layer + 1) % every:
            return None
        block, names = f"model.layers.{layer}.mlp", ("gate_proj", "up_proj", "down_proj")
        experts = separate_experts(block, names, count, c.hidden_size, inner)
        return Mixture(f"{block}.gate.weight", *experts, active, file.flag("norm_topk_prob"))

    return replace(c, mixtures=tuple(map(mixture, range(c.layers))))


def _qwen3(file: ConfigFile, full_layers: int) -> ModelConfig:
    file.expect("use_qk_norm", True)
    return replace(with_attention_bias(file, _qwen(file, full_layers)), qk_norm=True)


def _qwen(file: ConfigFile, full_layers: int) -> ModelConfig:
    """Checkpoints name a window even when it is switched off."""
    file.defaults(sliding_window=4096)
    c = plain_decoder(file)
    windowed = with_windows(file, c, lambda layer: layer >= full_layers)
    return windowed if file.flag("use_sliding_window") else c
