"""What a model computes, under one set of names. engine/models/ fills it in from config.json."""

from dataclasses import dataclass
from typing import Literal

from engine.graph.program import Experts


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, for each pair of channels that turns
    magnitude: float = 1.0


@dataclass(frozen=True)
class Mixture:
    """A layer's experts."""

    router: str  # the name of its weight
    gate_up: Experts
    down: Experts
    active: int  # for each token
    normalize: bool  # whether the weights of the active experts are scaled to sum to 1


@dataclass(frozen=True)
class Norms:
    """The names of the norms around a block."""

    before: str
    after: str | None = None


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The defaults are Llama's."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int  # the context limit, with what RoPE scaling adds
    norm_eps: float
    saved_dtype: str | None
    overflows_float16: bool = False  # its activations can, and a GPU holds them in --dtype

    rope: Rope
    window_rope: Rope | None = None  # of the layers with a window, if it differs
    rope_interleaved: bool = False
    windows: tuple[int, ...]  # [layer], 0 for none
    mixtures: tuple[Mixture | None, ...]  # [layer], None for a dense MLP

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    activation: Literal["silu", "gelu"] = "silu"
    norm_offset: float = 0
    attention_norms: Norms = Norms("input_layernorm")
    mlp_norms: Norms = Norms("post_attention_layernorm")

    attention_scale: float
    embedding_scale: float = 1
    residual_scale: float = 1
    logit_scale: float = 1

    # How the checkpoint stores its tensors.
    prefix: str = ""
    embeddings: str = "model.embed_tokens"
    head: str = "lm_head"  # the output layer, which is tied if it has the embeddings' name
    fused_qkv: bool = False
    fused_gate_up: bool = False
