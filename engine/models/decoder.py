"""The transformer that every family is a setting of."""

from collections.abc import Callable
from functools import partial

from engine.graph.program import Matrix, Value, Vector
from engine.graph.recorder import Ops
from engine.models.config import Mixture, ModelConfig, Norms

# Takes its input and, if the residual stream is to be added to its output as it is, that stream.
Block = Callable[[Value, Value | None], Value]


def decoder(ops: Ops, c: ModelConfig) -> Value:
    """Records the model's ops, and returns the logits."""
    ropes = [c.window_rope if window and c.window_rope else c.rope for window in c.windows]
    angles = {r: ops.rope_angles(list(r.frequencies), r.magnitude) for r in dict.fromkeys(ropes)}
    x = _scaled(ops, ops.embed(_vocabulary(c, c.embeddings)), c.embedding_scale)
    for layer, mixture in enumerate(c.mixtures):
        name = f"{c.prefix}model.layers.{layer}"
        attention = partial(_attention, ops, c, f"{name}.self_attn", layer, angles[ropes[layer]])
        x = _add_block(ops, c, name, c.attention_norms, attention, x)
        mlp = partial(_experts, ops, mixture) if mixture else partial(_mlp, ops, c, f"{name}.mlp")
        x = _add_block(ops, c, name, c.mlp_norms, mlp, x)
    x = _norm(ops, c, f"{c.prefix}model.norm", ops.sample_rows(x), c.hidden_size)
    x = _scaled(ops, x, c.logit_scale)  # far narrower than the logits
    return ops.linear(x, _vocabulary(c, c.head))


def _add_block(ops: Ops, c: ModelConfig, name: str, norms: Norms, block: Block, x: Value) -> Value:
    h = _norm(ops, c, f"{name}.{norms.before}", x, c.hidden_size)
    if not norms.after and c.residual_scale == 1:
        return block(h, x)  # its last linear adds the residual, which saves a pass
    h = block(h, None)
    if norms.after:
        h = _norm(ops, c, f"{name}.{norms.after}", h, c.hidden_size)
    return ops.scale_add(h, c.residual_scale, x)


def _attention(
    ops: Ops, c: ModelConfig, name: str, layer: int, angles: Value, x: Value, residual: Value | None
) -> Value:
    q_size, kv_size = c.heads * c.head_dim, c.kv_heads * c.head_dim
    sizes = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
    stored = {"qkv_proj": sum(sizes.values())} if c.fused_qkv else sizes
    window = c.windows[layer] if c.windows[layer] < c.max_positions else 0

    def turned(heads: Value, norm: str) -> Value:
        if c.qk_norm:
            heads = _norm(ops, c, f"{name}.{norm}", heads, c.head_dim)
        return ops.rope(heads, angles, c.rope_interleaved)

    q, k, v = _project(ops, name, stored, x, c.qkv_bias).split(*sizes.values())
    ops.store_kv(turned(k, "k_norm"), v, layer)
    h = ops.attention(turned(q, "q_norm"), layer, c.attention_scale, window)
    return _project(ops, name, {"o_proj": c.hidden_size}, h, c.output_bias, residual)


def _mlp(ops: Ops, c: ModelConfig, name: str, x: Value, residual: Value | None) -> Value:
    size = c.intermediate_size
    stored = {"gate_up_proj": 2 * size} if c.fused_gate_up else {"gate_proj": size, "up_proj": size}
    gated = ops.gelu_mul if c.activation == "gelu" else ops.silu_mul
    h = gated(*_project(ops, name, stored, x, c.mlp_bias).split(size, size))
    return _project(ops, name, {"down_proj": c.hidden_size}, h, c.mlp_bias, residual)


def _experts(ops: Ops, mixture: Mixture, x: Value, residual: Value | None) -> Value:
    # A small error in the router changes which experts run.
    router = Matrix(((mixture.router, len(mixture.down.matrices)),), x.width, exact=True)
    routes = ops.route(ops.linear(x, router), mixture.active, mixture.normalize)
    h = ops.experts(x, routes, mixture.gate_up, mixture.down)
    return ops.scale_add(h, 1, residual) if residual else h


def _scaled(ops: Ops, x: Value, factor: float) -> Value:
    return x if factor == 1 else ops.scale_add(x, factor)


def _norm(ops: Ops, c: ModelConfig, name: str, x: Value, size: int) -> Value:
    return ops.rms_norm(x, Vector(((f"{name}.weight", size),), c.norm_offset), c.norm_eps)


def _project(
    ops: Ops, name: str, sizes: dict[str, int], x: Value, bias: bool, residual: Value | None = None
) -> Value:
    """Several projections of one input, as one linear."""
    weight = Matrix(tuple((f"{name}.{key}.weight", n) for key, n in sizes.items()), x.width)
    biases = Vector(tuple((f"{name}.{key}.bias", n) for key, n in sizes.items()))
    return ops.linear(x, weight, biases if bias else None, residual)


def _vocabulary(c: ModelConfig, name: str) -> Matrix:
    return Matrix(((f"{c.prefix}{name}.weight", c.vocab_size),), c.hidden_size, sensitive=True)
