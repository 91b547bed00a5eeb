"""Gemma 3's text model. Most layers have a window, and a RoPE of their own."""

from dataclasses import replace

from engine.models.common import FULL, SLIDING, plain_decoder, with_attention_bias, with_windows
from engine.models.config import ModelConfig, Norms
from engine.models.config_file import ConfigFile
from engine.models.rope import make_rope, rope_parameters

_GELU = "gelu_pytorch_tanh"
_NEUTRAL = (None, "default")  # values that may stand beside the two kinds of RoPE


def gemma3_text(file: ConfigFile) -> ModelConfig:
    # A multimodal checkpoint leaves out whatever equals these, sizes included.
    file.defaults(hidden_size=2304, intermediate_size=9216, num_hidden_layers=26)
    file.defaults(num_attention_heads=8, num_key_value_heads=4, head_dim=256)
    file.defaults(tie_word_embeddings=True, sliding_window=4096, rope_theta=1e6)
    file.expect("hidden_activation", _GELU)
    ropes = ConfigFile(file.section("rope_parameters"), "rope_parameters in config.json")
    said = {k for k, value in file.section("rope_parameters").items() if value not in _NEUTRAL}
    if said - {FULL, SLIDING}:
        file.lacks("rope_parameters", f"an object with only the keys {FULL} and {SLIDING}")

    c = plain_decoder(file, rope=rope_parameters(file, ropes.section(FULL)), activations=(_GELU,))
    every = file.size("sliding_window_pattern", 6)
    c = with_windows(file, with_attention_bias(file, c), lambda layer: (layer + 1) % every > 0)
    if not file.get("sliding_window"):
        file.lacks("sliding_window", "a positive whole number")
    local = {"rope_theta": file.number("rope_local_base_freq", 10_000)} | ropes.section(SLIDING)
    positions = file.size("max_position_embeddings")
    return replace(
        c,
        window_rope=make_rope(local, c.head_dim, positions, c.max_positions, partial=False),
        overflows_float16=True,
        qk_norm=True,
        activation="gelu",
        norm_offset=1,
        attention_norms=Norms("input_layernorm", "post_attention_layernorm"),
        mlp_norms=Norms("pre_feedforward_layernorm", "post_feedforward_layernorm"),
        attention_scale=file.number("query_pre_attn_scalar", 256) ** -0.5,
        embedding_scale=c.hidden_size**0.5,
    )


def gemma3(file: ConfigFile) -> ModelConfig:
    """The text model of a multimodal checkpoint."""
    return replace(gemma3_text(file), prefix="language_model.")
