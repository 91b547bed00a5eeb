"""Mistral, which is Llama with a sliding window, and Mixtral, which has experts too."""

from engine.models.blocks import DecoderLayer, FeedForward, SparseMoe
from engine.models.common import (
    causal_lm,
    expert_counts,
    read_attention,
    read_mlp,
    read_norm,
    read_windows,
    with_window,
)
from engine.models.config import ModelConfig
from engine.models.config_file import ConfigFile


class MixtralMoe(SparseMoe):
    module = "block_sparse_moe"
    projections = ("w1", "w3", "w2")


def mistral(file: ConfigFile) -> ModelConfig:
    file.defaults(sliding_window=4096)
    return _model(file, read_mlp(file))


def mixtral(file: ConfigFile) -> ModelConfig:
    file.defaults(rope_theta=1e6, rms_norm_eps=1e-5)
    experts, top_k = expert_counts(file, 8, 2)
    return _model(file, MixtralMoe(experts, top_k, read_mlp(file).size))


def _model(file: ConfigFile, mlp: FeedForward) -> ModelConfig:
    file.defaults(num_key_value_heads=8)
    attention = read_attention(file)
    layers = [
        DecoderLayer(with_window(file, attention, window), mlp, read_norm(file))
        for window in read_windows(file)
    ]
    return causal_lm(file, layers)
