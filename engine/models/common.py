"""Reads the settings that several families spell alike. A family replaces what differs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from engine.models.blocks import Attention, DecoderLayer, GatedMlp, RmsNorm
from engine.models.config import DECODE, ModelConfig
from engine.models.config_file import ConfigFile
from engine.models.decoder import EMBEDDINGS, LM_HEAD, Decoder
from engine.models.rope import make_rope, rope_parameters
from kvrelay.internal.errors import SetupError

FULL = "full_attention"
SLIDING = "sliding_attention"

Family = Callable[[ConfigFile], ModelConfig]


def layer_count(file: ConfigFile) -> int:
    return file.size("num_hidden_layers")


def read_norm(file: ConfigFile) -> RmsNorm:
    return RmsNorm(file.number("rms_norm_eps", 1e-6))


def read_attention(
    file: ConfigFile, *, rope: dict[str, Any] | None = None, partial_rotary: bool = False
) -> Attention:
    """Reads an attention block with no biases and no window."""
    heads = file.size("num_attention_heads")
    kv_heads = file.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise SetupError("In config.json, num_key_value_heads must divide num_attention_heads.")
    head_dim = file.size("head_dim", file.size("hidden_size") // heads)
    return Attention(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rope=make_rope(file, rope or rope_parameters(file), head_dim, partial=partial_rotary),
    )


def with_attention_bias(file: ConfigFile, attention: Attention) -> Attention:
    bias = file.flag("attention_bias")
    return replace(attention, qkv_bias=bias, output_bias=bias)


def with_interleaved_rope(attention: Attention) -> Attention:
    return replace(attention, rope=attention.rope and replace(attention.rope, interleaved=True))


def read_windows(file: ConfigFile, slides: Callable[[int], bool] = lambda layer: True) -> list[int]:
    """Returns each layer's window, or 0. `slides` picks layers, unless config.json lists them."""
    layers = layer_count(file)
    window = file.size("sliding_window", 0, least=0)
    kinds = file.get("layer_types", [SLIDING if slides(i) else FULL for i in range(layers)])
    if type(kinds) is not list or len(kinds) != layers:
        file.lacks("layer_types", f"a list of {layers} names")
    if any(kind not in (FULL, SLIDING) for kind in kinds):
        file.refuse("layer_types")
    return [window if kind == SLIDING else 0 for kind in kinds]


def with_window(file: ConfigFile, attention: Attention, window: int) -> Attention:
    """Gives attention a window. One that covers the whole context hides nothing, and is dropped."""
    return replace(attention, window=window if window < file.size("context_limit") else 0)


def layers_with_rope(file: ConfigFile) -> list[bool]:
    """Returns whether each layer has RoPE. Despite its name, no_rope_layers has a 1 for those."""
    layers = layer_count(file)
    every = file.size("no_rope_layer_interval", 4)
    flags = file.get("no_rope_layers") or [(layer + 1) % every > 0 for layer in range(layers)]
    if type(flags) is not list or len(flags) < layers or any(f not in (0, 1) for f in flags):
        file.lacks("no_rope_layers", f"a list of {layers} zeros and ones")
    return [bool(flag) for flag in flags[:layers]]


def read_mlp(file: ConfigFile) -> GatedMlp:
    """Reads a SwiGLU block with no biases."""
    file.expect("hidden_act", "silu", "swish")
    return GatedMlp(file.size("intermediate_size"))


def expert_counts(file: ConfigFile, default: int, default_top_k: int) -> tuple[int, int]:
    """Returns how many experts a layer has, and how many a token uses."""
    experts = file.size("num_experts", file.size("num_local_experts", default))
    top_k = file.size("num_experts_per_tok", default_top_k)
    if top_k > experts:
        file.lacks("num_experts_per_tok", f"a number up to its {experts} experts")
    return experts, top_k


def causal_lm(
    file: ConfigFile,
    layers: Sequence[DecoderLayer],
    *,
    embedding_scale: float = 1,
    logit_scale: float = 1,
) -> ModelConfig:
    """Returns a model whose one program is a decoder over `layers`."""
    decoder = Decoder(
        vocab_size=file.size("vocab_size"),
        hidden_size=file.size("hidden_size"),
        layers=tuple(layers),
        norm=layers[-1].norm,
        embedding_scale=embedding_scale,
        logit_scale=logit_scale,
        head=EMBEDDINGS if file.flag("tie_word_embeddings") else LM_HEAD,
    )
    return ModelConfig(
        networks={DECODE: decoder},
        max_positions=file.size("context_limit"),
        saved_dtype=file.get("dtype", file.get("torch_dtype")),
    )


def multimodal(text_family: Family) -> Family:
    """Returns the family that reads only the language model of a multimodal checkpoint."""

    def family(file: ConfigFile) -> ModelConfig:
        model = text_family(file)
        return model.with_decoder(replace(model.decoder, prefix="language_model."))

    return family
