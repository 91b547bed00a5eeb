"""Reads the settings that several families spell alike."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from engine.graph.program import Experts, Matrix
from engine.models.config import ModelConfig
from engine.models.config_file import ConfigFile
from engine.models.rope import make_rope, rope_parameters
from kvrelay.internal.errors import SetupError

FULL, SLIDING = "full_attention", "sliding_attention"


def plain_decoder(
    file: ConfigFile,
    *,
    rope: dict[str, Any] | None = None,
    partial_rotary: bool = False,
    activations: tuple[str, ...] = ("silu", "swish"),
) -> ModelConfig:
    """Dense, with no biases and no windows. A family replaces what it does differently."""
    file.expect("hidden_act", *activations)
    hidden_size, heads = file.size("hidden_size"), file.size("num_attention_heads")
    kv_heads = file.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise SetupError("In config.json, num_key_value_heads must divide num_attention_heads.")
    layers, head_dim = file.size("num_hidden_layers"), file.size("head_dim", hidden_size // heads)
    positions, limit = file.size("max_position_embeddings"), file.size("context_limit")
    rope = rope or rope_parameters(file)
    return ModelConfig(
        vocab_size=file.size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=file.size("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=limit,
        norm_eps=file.number("rms_norm_eps", 1e-6),
        saved_dtype=file.get("dtype", file.get("torch_dtype")),
        rope=make_rope(rope, head_dim, positions, limit, partial=partial_rotary),
        windows=(0,) * layers,
        mixtures=(None,) * layers,
        attention_scale=head_dim**-0.5,
        head=ModelConfig.embeddings if file.flag("tie_word_embeddings") else ModelConfig.head,
    )


def with_attention_bias(file: ConfigFile, c: ModelConfig) -> ModelConfig:
    bias = file.flag("attention_bias")
    return replace(c, qkv_bias=bias, output_bias=bias)


def with_windows(
    file: ConfigFile, c: ModelConfig, slides: Callable[[int], bool] = lambda layer: True
) -> ModelConfig:
    """`slides` says which layers have the window, unless config.json lists them."""
    window = file.size("sliding_window", 0, least=0)
    kinds = file.get("layer_types", [SLIDING if slides(i) else FULL for i in range(c.layers)])
    if type(kinds) is not list or len(kinds) != c.layers:
        file.lacks("layer_types", f"a list of {c.layers} names")
    if any(kind not in (FULL, SLIDING) for kind in kinds):
        file.refuse("layer_types")
    return replace(c, windows=tuple(window if kind == SLIDING else 0 for kind in kinds))


def expert_counts(file: ConfigFile, default: int, default_active: int) -> tuple[int, int]:
    """How many experts a layer has, and how many a token uses."""
    count = file.size("num_experts", file.size("num_local_experts", default))
    active = file.size("num_experts_per_tok", default_active)
    if active > count:
        file.lacks("num_experts_per_tok", f"a number up to its {count} experts")
    return count, active


def separate_experts(
    block: str, names: tuple[str, str, str], count: int, hidden: int, inner: int
) -> tuple[Experts, Experts]:
    """For a checkpoint with a tensor for each expert's gate, up and down, which `names` gives."""
    gate_up, down = [], []
    for expert in range(count):
        gate, up, out = (f"{block}.experts.{expert}.{name}.weight" for name in names)
        gate_up.append(Matrix(((gate, inner), (up, inner)), hidden))
        down.append(Matrix(((out, hidden),), inner))
    return Experts(tuple(gate_up)), Experts(tuple(down))
