"""Qwen2, Qwen2.5 and QwQ have biases on Q, K and V. Qwen3 and Qwen3-MoE normalise Q and K."""

from dataclasses import replace
from typing import Any

from engine.models.blocks import Attention, DecoderLayer, FeedForward, SparseMoe
from engine.models.common import (
    causal_lm,
    expert_counts,
    layer_count,
    read_attention,
    read_mlp,
    read_norm,
    read_windows,
    with_attention_bias,
    with_window,
)
from engine.models.config import ModelConfig
from engine.models.config_file import ConfigFile


def qwen2(file: ConfigFile, rope: dict[str, Any] | None = None) -> ModelConfig:
    file.expect("attention_bias", True)
    file.expect("qkv_bias", True)
    file.defaults(num_key_value_heads=32)
    return _dense_model(file, replace(read_attention(file, rope=rope), qkv_bias=True))


def qwen3(file: ConfigFile, rope: dict[str, Any] | None = None) -> ModelConfig:
    file.defaults(num_key_value_heads=32, head_dim=128)
    return _dense_model(file, _qwen3_attention(file, rope))


def qwen3_moe(file: ConfigFile, rope: dict[str, Any] | None = None) -> ModelConfig:
    file.defaults(num_key_value_heads=4)
    experts, top_k = expert_counts(file, 128, 8)
    size = file.size("moe_intermediate_size", 768)
    moe = SparseMoe(experts, top_k, size, normalize=file.flag("norm_topk_prob"))
    dense = read_mlp(file)
    mlps: list[FeedForward] = [moe if is_sparse else dense for is_sparse in sparse_layers(file)]
    return _model(file, _qwen3_attention(file, rope), mlps, full_layers=0)


def sparse_layers(file: ConfigFile) -> list[bool]:
    """Says of each layer whether it has experts, and not one MLP."""
    every = file.size("decoder_sparse_step", 1)
    dense = file.get("mlp_only_layers", [])
    if type(dense) is not list:
        file.lacks("mlp_only_layers", "a list of layers' numbers")
    return [layer not in dense and (layer + 1) % every == 0 for layer in range(layer_count(file))]


def _qwen3_attention(file: ConfigFile, rope: dict[str, Any] | None) -> Attention:
    file.expect("use_qk_norm", True)
    attention = with_attention_bias(file, read_attention(file, rope=rope))
    return replace(attention, qk_norm=read_norm(file))


def _dense_model(file: ConfigFile, attention: Attention) -> ModelConfig:
    mlps: list[FeedForward] = [read_mlp(file)] * layer_count(file)
    return _model(file, attention, mlps, file.size("max_window_layers", 28, least=0))


def _model(
    file: ConfigFile, attention: Attention, mlps: list[FeedForward], full_layers: int
) -> ModelConfig:
    """Builds the layers. The first `full_layers` of them never have a window."""
    file.defaults(sliding_window=4096)
    windows = read_windows(file, lambda layer: layer >= full_layers)
    if not file.flag("use_sliding_window"):  # checkpoints name a window even when it is off
        windows = [0] * len(windows)
    layers = [
        DecoderLayer(with_window(file, attention, window), mlp, read_norm(file))
        for window, mlp in zip(windows, mlps, strict=True)
    ]
    return causal_lm(file, layers)
