"""Gemma 3's text model. Most layers have a window, and a RoPE of their own."""

from dataclasses import replace

from engine.models.blocks import Attention, GatedMlp, RmsNorm, SandwichLayer
from engine.models.common import (
    FULL,
    SLIDING,
    causal_lm,
    read_attention,
    read_norm,
    read_windows,
    with_attention_bias,
    with_window,
)
from engine.models.config import ModelConfig
from engine.models.config_file import ConfigFile
from engine.models.rope import make_rope, rope_parameters

GELU = "gelu_pytorch_tanh"
_NEUTRAL = (None, "default")  # values that may stand beside the two kinds of RoPE


def gemma3_text(file: ConfigFile) -> ModelConfig:
    # A multimodal checkpoint leaves out whatever equals these, sizes included.
    file.defaults(hidden_size=2304, intermediate_size=9216, num_hidden_layers=26)
    file.defaults(num_attention_heads=8, num_key_value_heads=4, head_dim=256)
    file.defaults(tie_word_embeddings=True, sliding_window=4096, rope_theta=1e6)
    file.expect("hidden_activation", GELU)
    file.expect("hidden_act", GELU)
    norm = replace(read_norm(file), offset=1)
    mlp = GatedMlp(file.size("intermediate_size"), activation="gelu")
    layers = [
        SandwichLayer(
            attention,
            mlp,
            norm,
            attention_norms=("input_layernorm", "post_attention_layernorm"),
            mlp_norms=("pre_feedforward_layernorm", "post_feedforward_layernorm"),
        )
        for attention in _attentions(file, norm)
    ]
    model = causal_lm(file, layers, embedding_scale=file.size("hidden_size") ** 0.5)
    return replace(model, overflows_float16=True)


def ropes_by_kind(file: ConfigFile) -> ConfigFile:
    """Returns rope_parameters, which has a section for each kind of layer."""
    by_kind = file.section("rope_parameters")
    if {kind for kind, value in by_kind.items() if value not in _NEUTRAL} - {FULL, SLIDING}:
        file.lacks("rope_parameters", f"an object with only the keys {FULL} and {SLIDING}")
    return ConfigFile(by_kind, "rope_parameters in config.json")


def _attentions(file: ConfigFile, norm: RmsNorm) -> list[Attention]:
    """Returns each layer's attention, which is global or local."""
    ropes = ropes_by_kind(file)
    full = read_attention(file, rope=rope_parameters(file, ropes.section(FULL)))
    scale = file.number("query_pre_attn_scalar", 256) ** -0.5
    full = replace(with_attention_bias(file, full), scale=scale, qk_norm=norm)
    full = replace(full, sees_whole_pictures=True)
    local_rope = {"rope_theta": file.number("rope_local_base_freq", 10_000)}
    local_rope |= ropes.section(SLIDING)
    local = replace(full, rope=make_rope(file, local_rope, full.head_dim, partial=False))

    every = file.size("sliding_window_pattern", 6)
    windows = read_windows(file, lambda layer: (layer + 1) % every > 0)
    if not file.get("sliding_window"):
        file.lacks("sliding_window", "a positive whole number")
    return [with_window(file, local, window) if window else full for window in windows]
