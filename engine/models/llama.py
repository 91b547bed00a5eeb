"""Llama, and the models that share its layout, such as SmolLM2."""

from engine.config import ModelConfig
from engine.models.rope import rope_frequencies
from engine.ops.program import Matrix, Value, Vector
from engine.ops.recorder import Ops


def llama(ops: Ops, c: ModelConfig) -> Value:
    embeddings = _vocabulary(c, "model.embed_tokens")
    angles = ops.rope_angles(rope_frequencies(c.rope, c.head_dim))
    x = ops.embed(embeddings)
    for layer in range(c.layers):
        x = _attention(ops, c, layer, x, angles)
        x = _mlp(ops, c, layer, x)
    x = _norm(ops, c, "model.norm", ops.sample_rows(x))
    return ops.linear(x, embeddings if c.tied_embeddings else _vocabulary(c, "lm_head"))


def _attention(ops: Ops, c: ModelConfig, layer: int, x: Value, angles: Value) -> Value:
    name = f"model.layers.{layer}.self_attn"
    q_size, kv_size = c.heads * c.head_dim, c.kv_heads * c.head_dim
    sizes = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}

    h = _norm(ops, c, f"model.layers.{layer}.input_layernorm", x)
    q, k, v = _project(ops, name, sizes, h, c.attention_bias).split(*sizes.values())
    ops.store_kv(ops.rope(k, angles), v, layer)
    h = ops.attention(ops.rope(q, angles), layer, scale=c.head_dim**-0.5)
    return _project(ops, name, {"o_proj": c.hidden_size}, h, c.attention_bias, residual=x)


def _mlp(ops: Ops, c: ModelConfig, layer: int, x: Value) -> Value:
    name = f"model.layers.{layer}.mlp"
    sizes = {"gate_proj": c.intermediate_size, "up_proj": c.intermediate_size}

    h = _norm(ops, c, f"model.layers.{layer}.post_attention_layernorm", x)
    h = ops.silu_mul(*_project(ops, name, sizes, h, c.mlp_bias).split(*sizes.values()))
    return _project(ops, name, {"down_proj": c.hidden_size}, h, c.mlp_bias, residual=x)


def _norm(ops: Ops, c: ModelConfig, name: str, x: Value) -> Value:
    return ops.rms_norm(x, Vector(((f"{name}.weight", x.width),)), c.norm_eps)


def _project(
    ops: Ops, name: str, sizes: dict[str, int], x: Value, bias: bool, residual: Value | None = None
) -> Value:
    """Several projections of one input, as one linear."""
    weight = Matrix(tuple((f"{name}.{key}.weight", n) for key, n in sizes.items()), x.width)
    biases = Vector(tuple((f"{name}.{key}.bias", n) for key, n in sizes.items()))
    return ops.linear(x, weight, biases if bias else None, residual)


def _vocabulary(c: ModelConfig, name: str) -> Matrix:
    return Matrix(((f"{name}.weight", c.vocab_size),), c.hidden_size, sensitive=True)
